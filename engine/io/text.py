"""Decoding a user's text file."""

from engine.errors import InputError


def decode_text(data: bytes | memoryview, file_name: str) -> str:
    """Decode `data` as UTF-8 with an optional BOM. Any other encoding is an error."""
    try:
        return str(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        if error.reason == "unexpected end of data":
            raise InputError(f"{file_name} is truncated: line {line_number} ends inside a UTF-8 character.") from error
        byte = error.object[error.start]
        raise InputError(
            f"{file_name} is not UTF-8 text: line {line_number} has the invalid byte 0x{byte:02x}. "
            'If it is GBK or UTF-16, save it as UTF-8 (in Excel, "CSV UTF-8"), or convert it with '
            "`iconv -f GBK -t UTF-8`."
        ) from error

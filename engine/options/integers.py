"""The syntax of typed offsets and indexes."""

import re

# A separator must delimit thousands, so that "1,5" and "10 20" are not read as 15 and 1020.
_DECIMAL = r"[0-9]{1,20}|[0-9]{1,3}([,_ ][0-9]{3}){1,6}"
_HEXADECIMAL = r"0[xX][0-9a-fA-F]{1,16}(_[0-9a-fA-F]{4}){0,3}"


def parse_unsigned(text: str) -> int | None:
    """Parse "4096", "4,096" or "0x1000". Return None for any other syntax."""
    text = text.strip()
    if re.fullmatch(_HEXADECIMAL, text):
        return int(text, 16)
    return int(re.sub("[,_ ]", "", text)) if re.fullmatch(_DECIMAL, text) else None

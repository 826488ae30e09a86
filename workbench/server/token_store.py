"""The server's token, stored per user so that links and cookies stay valid after a restart."""

import os
import re
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from engine.errors import OptionError

_TOKEN_PATTERN = re.compile(r"[\w-]{16,}", re.ASCII)


def generate_token() -> str:
    return secrets.token_urlsafe(24)


def get_token() -> str:
    """Return STAGESCOPE_TOKEN, or the stored token, or with a warning a token for this process only."""
    if token := os.environ.get("STAGESCOPE_TOKEN"):
        if not _TOKEN_PATTERN.fullmatch(token):
            raise OptionError("STAGESCOPE_TOKEN needs at least 16 letters, digits, - or _.")
        return token
    try:
        return _load_token(_get_token_path())
    except (OSError, ValueError, RuntimeError) as error:  # Path.home raises RuntimeError for a user without a home
        print(f"stagescope: Cannot use the token file ({error}). This token expires on exit.", file=sys.stderr)
        return generate_token()


def _get_token_path() -> Path:
    # The XDG Base Directory Specification says to ignore a relative path.
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state_home if state_home.is_absolute() else Path.home() / ".local/state") / "stagescope/token"


def _load_token(path: Path) -> str:
    if not path.exists():
        _create_token_file(path)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise ValueError(f"{path} is accessible to other users; delete it to generate a new token")
        token = file.read().decode("ascii", "replace").strip()
    if not _TOKEN_PATTERN.fullmatch(token):
        raise ValueError(f"{path} does not contain a valid token; delete it to generate a new token")
    return token


def _create_token_file(path: Path) -> None:
    """Publish a complete file with link(2), which fails if it exists: concurrent servers all read the first token."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, encoding="ascii") as file:
        print(generate_token(), file=file, flush=True)
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)

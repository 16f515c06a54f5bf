"""Writes files durably, locks them, and reads the text and TOML that people wrote."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import sys
import unicodedata
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import BadInput, Code
from . import scratch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BLOCK = 1 << 20
MAX_TOML = 1 << 20
MAX_DEPTH = 100
UTF_16 = b"\xff\xfe", b"\xfe\xff"  # its byte-order marks
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def default_home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.environ.get("BENCHFLEET_HOME") or f"{data}/benchfleet").expanduser().absolute()


def new_id() -> str:
    return secrets.token_hex(8)


def read_range(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while start < end and (data := file.read(min(BLOCK, end - start))):
            start += len(data)
            yield data


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    for data in read_range(path, 0, sys.maxsize):
        digest.update(data)
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Gives a file to write, which takes the place of `path` only once it is whole and durable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch.file(path.parent, mode) as (temporary, descriptor):
        with open(descriptor, "wb", closefd=False) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync(path.parent)


def write_private(path: Path, text: str) -> None:
    """Writes a file that only its owner can read."""
    with replacing(path, 0o600) as file:
        file.write(text.encode())


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, or UTF-16 as PowerShell writes it. The text has no byte-order mark, and plain line ends."""
    text = data.decode("utf-16" if data[:2] in UTF_16 else "utf-8-sig", errors)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")  # a terminal doubles the CR


def _code_of(error: Exception) -> Code:
    return "not_found" if isinstance(error, FileNotFoundError) else "invalid_file"


def read_secret(path: Path) -> str:
    """Reads a file that holds a secret. An error never shows any of its content."""
    try:
        return decode_text(path.read_bytes()).strip()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', 'not text')}", _code_of(error)) from None


def try_lock(path: Path) -> IO[bytes] | None:
    """Locks `path` until the returned file is closed in every process that has it. Returns None if it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = _open_lock(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise OSError(error.errno, f"cannot be locked ({error.strerror}); use a local disk", str(path)) from None
    _locks.add(file := open(descriptor, "rb"))  # noqa: SIM115
    return file


def _close_locks() -> None:
    """Closes a forked child's copies of the locks. A notebook's process pool would otherwise hold them for good."""
    for file in list(_locks):
        file.close()


_locks: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_locks)


def _open_lock(path: Path) -> int:
    """Opens a lock file, for writing where that is allowed, since NFS locks no other file."""
    try:
        return os.open(path, os.O_RDWR)  # without O_CREAT, which is refused on another user's file in /tmp
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, 0o644)
        return descriptor
    except OSError:
        return os.open(path, os.O_RDONLY)


def parse_toml(text: str) -> dict[str, Any]:
    try:
        if _DEEP_KEY.search(text):  # the library's time and memory grow with the square of a key's parts
            raise ValueError("a key is nested too deeply")
        table = tomllib.loads(text)
        _refuse_extremes(table)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"not valid TOML: {error}{_hint(text, str(error))}", "invalid_file") from None
    return table


def _refuse_extremes(value: object, depth: int = 0) -> None:
    """Refuses depths and numbers that the TOML library takes, but that would overflow in the code that uses them."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError("a number is too large")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_extremes(item, depth + 1)


def _hint(text: str, error: str) -> str:
    """Returns a hint on a TOML error whose cause an editor hides, or a newcomer does not expect.

    It never shows the line, which may hold a secret.
    """
    at = re.search(r"line (\d+), column (\d+)\)$", error)
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    character = line[int(at[2]) - 1 :][:1] if at else ""
    if "\0" in text:
        return "; save it as UTF-8"
    if not character.isascii():
        advice = "put that name or text in plain quotes" if character.isalpha() else "type it again, in ASCII"
        return f"; there is a {unicodedata.name(character, ascii(character))} there, so {advice}"
    if error.startswith(("Invalid value", "Expected newline")) and character.isalpha():
        return '; text needs quotes, as in "2s"'
    if error.startswith(("Unescaped", "Invalid hex")):
        return "; write a path or a pattern that has a \\ in single quotes"
    return ""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML + 1)
        if len(data) > MAX_TOML:
            raise BadInput("larger than the limit of 1 MiB", "too_large")
        return parse_toml(decode_text(data))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}", _code_of(error)) from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: not UTF-8 text; save it as UTF-8", "invalid_file") from None
    except BadInput as error:
        raise error.within(path) from None

"""Reads the little that is needed of a GGUF file's header."""

import struct
from pathlib import Path
from typing import IO, Any

from benchfleet_protocol.errors import BadInput

from . import model_kinds
from .text import refuse_lfs_pointer

_NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by GGUF's type
_STRING, _ARRAY = 8, 9


def context_length(path: Path) -> int | None:
    """Returns the most tokens that the model was trained on, if it says so before its vocabulary."""
    refuse_lfs_pointer(path)
    model_kinds.refuse_others(path, model_kinds.GGUF)
    try:
        with path.open("rb") as file:
            magic, version, _, count = struct.unpack("<4sIQQ", file.read(24))
            if magic != b"GGUF" or version not in (2, 3):
                raise ValueError
            for _ in range(count):
                key = _value(file, _STRING)
                if key.startswith(b"tokenizer."):  # whose lists are long
                    break
                if key.endswith(b".context_length"):
                    return int(_value(file, _number(file, "I")))
                _value(file, _number(file, "I"))
    except (struct.error, ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"{path} is truncated or is not a GGUF model; copy it again", "invalid_file") from None
    return None


def _number(file: IO[bytes], code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _value(file: IO[bytes], kind: int) -> Any:
    if kind == _STRING:
        return file.read(min(_number(file, "Q"), 1 << 24))
    if kind == _ARRAY:
        inner = _number(file, "I")
        return [_value(file, inner) for _ in range(min(_number(file, "Q"), 1 << 20))]
    return _number(file, _NUMBERS[kind])

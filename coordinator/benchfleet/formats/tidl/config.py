"""TIDL's configuration file, and the files that it names.

TI's parser takes `5x` for 5 and stops quietly at a line that it does not know. Here those are errors.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from benchfleet_protocol.errors import BadInput, Code
from benchfleet_protocol.util.suggest import suggest

from ..text import decode

MAX_CONFIG = 1 << 20
MAX_PATH = 4096
QUANTISATION = ["quantHistoryParam1", "quantHistoryParam2", "quantMargin"]
SIZES = ["inNumChannels", "inHeight", "inWidth"]
NUMBERS = [*SIZES, "numFrames", "preProcType", *QUANTISATION]
PATHS = ["netBinFile", "paramsBinFile", "inData", "outData"]
CONVERSIONS = [side + what for side in ("in", "out") for what in ("ConvType", "IsSigned", "ScaleF2Q", "IsNCHW")]
GROUPS = "layerIndex2LayerGroupId"
KEYS = [*NUMBERS, *PATHS, *CONVERSIONS, GROUPS, "enableTrace"]


@dataclass(frozen=True)
class Config:
    """A configuration's values by key, and the line that each is on."""

    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, key: str, cause: str, code: Code = "invalid_file") -> BadInput:
        """Returns an error about a key, which names its file and line."""
        return BadInput(f"{self.path}, line {self.lines[key]}: {key} {cause}", code)

    def find(self, key: str) -> Path:
        """Returns the file that a key names."""
        written = self.values[key]
        for candidate in _candidates(PurePosixPath(written.replace("\\", "/")), self.path.absolute().parent):
            if os.path.isfile(candidate):  # `Path.is_file` would raise for a name that is too long
                return candidate.resolve()
        raise self.error(
            key,
            f"names {written}, which is not beside this file, in a folder above it or in the working folder",
            "not_found",
        )


def read(path: Path) -> Config:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG + 1)
    text = decode(data)
    if len(data) > MAX_CONFIG or "\0" in text:
        raise BadInput(
            f"{path} is not a TIDL configuration, which is a short text of KEY = VALUE lines", "invalid_file"
        )
    config = Config(path)
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        if not equals:
            raise BadInput(f"{path}, line {number}: expected KEY = VALUE, got {line.strip()[:60]!r}", "invalid_file")
        if key not in KEYS:
            raise BadInput(f"{path}, line {number}: unknown key {key[:60]}; {suggest(key, KEYS)}", "unknown_name")
        config.lines[key] = number
        try:
            config.values[key] = _value(key, value)
        except ValueError as error:
            raise config.error(key, f"must be {error}, not {value[:60]!r}") from None
    for key in "netBinFile", "paramsBinFile":
        if key not in config.values:
            raise BadInput(f"{path} has no {key}, which a TIDL configuration needs", "invalid_file")
    return config


def _value(key: str, text: str) -> Any:
    """Parses a key's value. Raises ValueError, whose message is what was expected."""
    if key in PATHS:
        match = len(text) <= MAX_PATH and re.fullmatch(r'"([^"]+)"\s*(?:#.*)?|([^"#][^"]*?)(?:(?<=\S)\s+#.*)?', text)
        if not match:
            raise ValueError("a file's name")
        return match[1] or match[2]
    text = text.partition("#")[0].strip()
    if key in NUMBERS:
        if not re.fullmatch(r"\+?[0-9]{1,10}", text) or int(text) >= 2**31:
            raise ValueError("a whole number, 0 or more")
        return int(text)
    if key in CONVERSIONS:
        if not re.fullmatch(r"([-+]?[0-9.]+([eE][-+]?\d+)?(\s+|$))+", text):
            raise ValueError("numbers with spaces between them")
        return text
    if key == GROUPS:
        pair = r"\{([0-9]{1,9}),([0-9]{1,9})\}"
        tight = re.sub(r" ?([{},]) ?", r"\1", " ".join(text.split()))
        if not re.fullmatch(rf"\{{{pair}(,{pair})*\}}", tight):
            raise ValueError("pairs of a layer and a group, as in { {12, 2}, {13, 2} }")
        return {int(layer): int(group) for layer, group in reversed(re.findall(pair, tight))}  # the first wins
    if text.lower() not in ("true", "false"):
        raise ValueError("true or false")
    return text.lower() == "true"


def _candidates(written: PurePosixPath, folder: Path) -> Iterator[Path]:
    """Yields the places where a file may be. TI's paths start at some example program's folder, or are a board's."""
    bases = [folder, Path.cwd(), *folder.parents]
    yield from (base / written for base in bases)
    parts = [part for part in written.parts if part not in ("/", "..")]
    for start in range(len(parts) - 1):
        yield from (base.joinpath(*parts[start:]) for base in bases)
    yield from (base / written.name for base in bases[:2])  # a bare name counts only nearby

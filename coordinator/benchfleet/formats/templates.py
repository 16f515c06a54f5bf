"""Expands placeholders in text. Those that only an agent can fill become holes, each with its rules of quoting."""

import bisect
import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ..results import RunWarning
from .cntk import script

_NAME = r"[A-Za-z_][\w.-]*"
PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_STRING = re.compile(r""" "(?:[^"\\\n]|\\.)*"? | '[^'\n]*'? """, re.VERBOSE)  # one left open ends with its line
CONTROL = r"[\x00-\x1f\x7f]"


@dataclass(frozen=True)
class Quoting:
    """How a value is written into one format.

    It is refused if `refuse` is found in it. Else its characters are replaced by `escape`, and `quote` is put round it.
    """

    format: str
    refuse: str = CONTROL
    escape: dict[str, str] = field(default_factory=dict)
    quote: str = ""

    def apply(self, text: str) -> str:
        if match := re.search(self.refuse, text):
            raise ValueError(f"{self.format} cannot hold the {match[0]!r} in {text!r}")
        return self.quote + "".join(self.escape.get(character, character) for character in text) + self.quote


_BACKSLASHES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\r": "\\r"}
_OTHER_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
ARGUMENT = Quoting("an argument", r"\x00")
TEXT = Quoting("a line of text")
BRAINSCRIPT = Quoting("BrainScript", rf'{CONTROL}|"|(?:^| )#|\$')
IN_DOUBLE_QUOTES = Quoting("a quoted string", _OTHER_CONTROL, _BACKSLASHES)
IN_SINGLE_QUOTES = Quoting("a string in single quotes", rf"{CONTROL}|['\\]")
AS_STRING = Quoting("a string", _OTHER_CONTROL, _BACKSLASHES, '"')
PLAIN_YAML = Quoting("YAML, outside quotes,", r"[^\w./+ -]|^[ -]\D| $")
XML = Quoting("XML", escape={"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&apos;"})


@dataclass(frozen=True)
class Late:
    """The value of a placeholder that only the agent knows."""

    is_number: bool = False


@dataclass(frozen=True)
class Hole:
    """A place in the text that the agent fills."""

    name: str
    quoting: Quoting


Pieces = list[str | Hole]
Lookup = Callable[[str], Any]  # a placeholder's value. It raises ValueError for one that does not exist


def _is_number(value: Any) -> bool:
    return value.is_number if isinstance(value, Late) else not isinstance(value, str)


def expand(text: str, lookup: Lookup, quoting: Callable[[int], Quoting] = lambda at: ARGUMENT) -> Pieces:
    """Replaces each `{name}` by its value, or by a hole. Raises ValueError.

    `{{name}}` is the text `{name}`. Other braces, those of `${name}` too, are left alone.
    """
    pieces: Pieces = []
    end = 0
    for match in PLACEHOLDER.finditer(text):
        pieces.append(text[end : match.start()] + (match[1] or ""))
        end = match.end()
        if name := match[2]:
            value = lookup(name)
            rules = TEXT if _is_number(value) else quoting(match.start())
            if isinstance(value, Late):
                pieces.append(Hole(name, rules))
            else:
                pieces.append(rules.apply(value if isinstance(value, str) else json.dumps(value)))
    return [piece for piece in [*pieces, text[end:]] if piece]


def expand_file(name: str, text: str, lookup: Lookup) -> Pieces:
    """Expands a file's text, quoting each value as the file's suffix and the value's place in it require."""
    suffix = PurePath(name).suffix.lower()
    strings = list(_STRING.finditer(text))

    def quoting(at: int) -> Quoting:
        if suffix not in (".json", ".toml", ".yaml", ".yml", ".prototxt", ".pbtxt"):
            return XML if suffix == ".xml" else TEXT
        before = bisect.bisect(strings, at, key=lambda string: string.start())
        if before and at < strings[before - 1].end():
            return IN_DOUBLE_QUOTES if text[strings[before - 1].start()] == '"' else IN_SINGLE_QUOTES
        return PLAIN_YAML if suffix in (".yaml", ".yml") else AS_STRING

    return expand(text, lookup, quoting)


def edit_brainscript(text: str, values: Mapping[str, Any], lookup: Lookup) -> tuple[Pieces, list[RunWarning]]:
    """Sets keys of a BrainScript file, and warns of each that an inner block sets too. Raises ValueError."""
    assignments = script.assignments(text)
    shadowed = []
    edits: dict[script.Assignment, tuple[str, Pieces]] = {}
    for key, value in values.items():
        try:
            targets, deeper = script.find(key, assignments)
        except ValueError as error:
            raise ValueError(f"the key {key} {error}") from None
        if targets[0] in edits:
            raise ValueError(f"the keys {edits[targets[0]][0]} and {key} both set {targets[0].key}; drop one")
        try:
            edits |= dict.fromkeys(targets, (key, list(_brainscript_value(value, lookup))))
        except ValueError as error:
            raise ValueError(f"the key {key}: {error}") from None
        shadowed += [(key, other) for other in deeper]

    pieces: Pieces = []
    end = 0
    for assignment in sorted(edits, key=lambda assignment: assignment.start):
        pieces += [text[end : assignment.start], *edits[assignment][1]]
        end = assignment.end
    edited = {assignment.key for assignment in edits}
    return [*pieces, text[end:]], [
        RunWarning("key_shadowed", f"{key} was set, but {other} has a value of its own, which wins in its block.")
        for key, other in shadowed
        if other not in edited
    ]


def _brainscript_value(value: Any, lookup: Lookup) -> Iterator[str | Hole]:
    if isinstance(value, list):
        words = [item if isinstance(item, str) else json.dumps(item) for item in value]
        if not words or not all(re.fullmatch(r"[\w.*+-]+", word) for word in words):
            raise ValueError("a list becomes A:B:C, so it must hold numbers or plain words")
        yield ":".join(words)
    elif not isinstance(value, str):
        yield json.dumps(value)
    else:
        pieces = expand(value, lookup, lambda at: BRAINSCRIPT)
        whole = PLACEHOLDER.fullmatch(value)
        # What the spec wrote may refer to a $Variable$, though what a placeholder gives may not.
        Quoting("BrainScript", rf'{CONTROL}|"| #').apply(show(pieces))
        quote = "" if whole and whole[2] and _is_number(lookup(whole[2])) else '"'
        yield from [quote, *pieces, quote]


def show(pieces: Pieces) -> str:
    """Returns the text, with each hole written as its placeholder."""
    return "".join(piece if isinstance(piece, str) else f"{{{piece.name}}}" for piece in pieces)


def diff(name: str, before: str, pieces: Pieces) -> str:
    """Returns a unified diff from a file's text to its expanded form."""
    lines = difflib.unified_diff(before.splitlines(), show(pieces).splitlines(), name, name, n=1, lineterm="")
    return "\n".join(lines).encode(errors="replace").decode()

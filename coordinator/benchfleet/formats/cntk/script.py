"""Finds the assignments in a BrainScript file, so that a value can be replaced and every other byte left alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

CLOSERS = {"(": ")", "[": "]", "{": "}"}
MAX_DEPTH = 100
_COMMENT = re.compile(r"(?:^|(?<=[ \t\r\ufeff]))#[^\r\n]*", re.MULTILINE)  # to CNTK, even within quotes
_TOKEN = re.compile(r'"[^"\r\n]*"|["()\[\]{};\r\n]')
_NAME = re.compile(r"[\s\ufeff]*([A-Za-z_]\w*)[ \t]*=(?![=>])(?:\s*(?=[\[{])|[ \t]*)")


@dataclass(frozen=True)
class Assignment:
    """A `NAME = VALUE` statement. `start` and `end` enclose the value.

    `path` has the names of the blocks around it, then its own. The records of a list are numbered in it, from 1.
    """

    path: tuple[str, ...]
    start: int
    end: int
    is_block: bool

    @property
    def key(self) -> str:
        return ".".join(self.path)


@dataclass
class _Group:
    """A pair of brackets, with the pairs within it and the places where its statements end."""

    start: int
    end: int = 0
    inner: "list[_Group]" = field(default_factory=list)
    breaks: list[int] = field(default_factory=list)


def assignments(text: str) -> list[Assignment]:
    """Returns every assignment, those within blocks too. Raises ValueError for unmatched brackets or quotes."""
    code = _COMMENT.sub(lambda comment: " " * len(comment[0]), text)
    return list(_block_assignments(code, _groups(code), ()))


def _groups(code: str) -> _Group:
    """Returns the tree of brackets, whose root is the whole file."""

    def fault(at: int, what: str) -> ValueError:
        return ValueError(f"the {code[at]} on line {code.count(chr(10), 0, at) + 1} {what}")

    stack = [_Group(-1, len(code))]
    for token in _TOKEN.finditer(code):
        mark, at = token[0], token.start()
        if mark == '"':
            raise fault(at, "is not closed; a # after a space starts a comment, even within quotes")
        if mark in CLOSERS:
            if len(stack) > MAX_DEPTH:
                raise fault(at, "is nested too deeply")
            stack[-1].inner.append(_Group(at))
            stack.append(stack[-1].inner[-1])
        elif mark in CLOSERS.values():
            if len(stack) == 1 or CLOSERS[code[stack[-1].start]] != mark:
                raise fault(at, "closes nothing")
            stack.pop().end = at
        elif len(mark) == 1:
            stack[-1].breaks.append(at)
    if stack[1:]:
        raise fault(stack[-1].start, "is not closed")
    return stack[0]


def _block_assignments(code: str, block: _Group, path: tuple[str, ...]) -> Iterator[Assignment]:
    start, name = block.start + 1, None
    groups = block.inner[::-1]
    for end in [*block.breaks, block.end]:
        if not name and code[start:end].strip():
            name = _NAME.match(code, start, block.end)
        if name and name.end() > end:  # its bracket is on a later line
            continue
        value_groups = []
        while groups and groups[-1].start < end:
            value_groups.append(groups.pop())
        if name:
            records = list(_records(code, value_groups, name.end()))
            value = code[name.end() : end].rstrip()
            yield Assignment((*path, name[1]), name.end(), name.end() + len(value), bool(records))
            for number, record in enumerate(records, 1):
                position = (str(number),) if len(records) > 1 else ()
                yield from _block_assignments(code, record, (*path, name[1], *position))
        start, name = end + 1, None


def _records(code: str, groups: list[_Group], start: int) -> Iterator[_Group]:
    """Yields the records of a value `{...}` or `({...}:{...})`.

    Brackets after a name, as in `Input {10}`, are a call.
    """
    for group in groups:
        if code[start : group.start].strip() in ("", ":"):
            if code[group.start] == "(":
                yield from _records(code, group.inner, group.start + 1)
            else:
                yield group
        start = group.end + 1


def _fits(wanted: list[str], path: tuple[str, ...]) -> bool:
    """Tells whether a key's parts end in the path's name, and name some of its blocks in their order."""
    blocks = iter(part.lower() for part in path[:-1])
    return wanted[-1] == path[-1].lower() and all(part in blocks for part in wanted[:-1])


def find(key: str, candidates: list[Assignment]) -> tuple[list[Assignment], list[str]]:
    """Returns the assignments of one key, and the keys in deeper blocks that it also fits. Raises ValueError.

    A key may leave blocks out, as long as only one assignment fits, or one fits with none left out.
    """
    wanted = [part.strip() for part in key.lower().split(".")]
    fitting = [assignment for assignment in candidates if _fits(wanted, assignment.path)]
    matches = [assignment for assignment in fitting if len(assignment.path) == len(wanted)] or fitting
    if not matches:
        values = [assignment for assignment in candidates if not assignment.is_block]
        names = get_close_matches(wanted[-1], {assignment.path[-1].lower() for assignment in values}, 2, 0.7)
        near = [assignment for name in names for assignment in values if assignment.path[-1].lower() == name]
        raise ValueError(
            f"matches nothing; {'the nearest are' if near else 'there are'}: {_listed_keys(near or values)}"
        )
    if len({assignment.key.lower() for assignment in matches}) > 1:
        raise ValueError(f"is ambiguous; name one of: {_listed_keys(matches)}")
    if any(assignment.is_block for assignment in matches):
        inside = [
            assignment
            for assignment in candidates
            if matches[0].start < assignment.start < matches[0].end and not assignment.is_block
        ]
        raise ValueError(f"is a block; name one of its values: {_listed_keys(inside)}")
    return matches, [assignment.key for assignment in fitting if assignment.key.lower() != matches[0].key.lower()]


def _listed_keys(listed: list[Assignment]) -> str:
    keys = list(dict.fromkeys(assignment.key for assignment in listed))
    return ", ".join(keys[:12]) + (", ..." if keys[12:] else "") or "none"

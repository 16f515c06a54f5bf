"""The two sides of a comparison or an explanation, A and B, as their user names them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import Plan, Point

from .. import engines
from ..analysis import ports
from ..engines import same_inputs
from ..engines.sources import FileResolver, locate
from ..spec.document import Source, Spec
from ..transport.connection import Connection
from . import submission


def _is_stored(source: Source) -> bool:
    """An id or alias has no folder and no suffix of a model or spec."""
    if not isinstance(source, str):
        return False
    is_file = "/" in source or (os.path.exists(source) and not os.path.isdir(source)) or source.endswith(".toml")
    return not (is_file or any(engines.load(each).recognises(Path(source)) for each in engines.NAMES))


def are_stored(a: Source, b: Source | None) -> bool:
    """Whether they are ids, rather than models or specs."""
    stored = _is_stored(a)
    if b is not None and _is_stored(b) != stored:
        known, other = (b, a) if stored else (a, b)
        raise BadInput(
            f"{other}: no such file; and {known} is a model or spec, which cannot be paired with a stored job"
        )
    return stored


@contextlib.contextmanager
def prepared(connection: Connection, a: Spec, b: Spec) -> Iterator[tuple[Plan, Plan, FileResolver]]:
    """What B's spec says of an input by A's name for it holds for B's input too."""
    with contextlib.ExitStack() as stack:
        first, sources = stack.enter_context(submission.prepared(connection, a))
        try:
            second, more = stack.enter_context(submission.prepared(connection, b))
        except BadInput as error:
            if "has no such input" not in str(error) or not all("model" in each.table for each in (a, b)):
                raise
            second, more = stack.enter_context(submission.prepared(connection, _renamed(a, b)))
        sources.paths.update(more.paths)
        yield first, second, sources


def with_same_inputs(a: Point, b: Point, sources: FileResolver) -> tuple[Point, Point]:
    first, second = same_inputs.share(a.task, b.task, sources)
    return replace(a, task=first), replace(b, task=second)


def _renamed(a: Spec, b: Spec) -> Spec:
    names, given = ports.pair(_inputs(a), _inputs(b)), b.table.get("inputs", {})
    inputs = {names.get(name, name): each for name, each in given.items()}
    return replace(b, table={**b.table, "inputs": inputs | {name: given[name] for name in inputs if name in given}})


def _inputs(spec: Spec) -> dict[str, ports.Port]:
    model = spec.table["model"]
    declared = engines.load(spec.table.get("engine") or engines.for_model(model)).inspect(locate(model, spec.base)[0])
    return {
        each["name"]: (each["dtype"], [size if isinstance(size, int) else None for size in each["shape"] or []])
        for each in declared["inputs"]
    }

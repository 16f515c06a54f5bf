"""Reads and prepares the two sides, A and B, of a comparison or an explanation."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import Plan, Point

from ..analysis import tensor_pairing
from ..engines import registry, same_inputs
from ..engines.sources import FileResolver
from ..spec import document
from ..spec.document import JOB_KEYS, Source, Spec, Table
from ..transport.connection import Connection
from . import submission
from .arguments import Sweep, Values
from .inspection import inspect_model


def is_stored(source: Source, generates: bool) -> bool:
    """Tells an id or alias from a file. It has no folder, and no suffix of a model or spec.

    A folder may share its name with an alias, and is a model only for a workload that `generates` tokens.
    """
    if not isinstance(source, str):
        return False
    is_file = (
        "/" in source
        or (os.path.exists(source) and (generates or not os.path.isdir(source)))
        or source.endswith(".toml")
    )
    return not (is_file or registry.built_in_for(Path(source)))


def are_stored(a: Source, b: Source | None, generates: bool = False) -> bool:
    """Tells whether both sides are ids, rather than models or specs. One of each is refused."""
    stored = is_stored(a, generates)
    if b is not None and is_stored(b, generates) != stored:
        file, id = (b, a) if stored else (a, b)
        message = f"{id}: no such file; and {file} is a model or spec, which cannot be paired with a stored job"
        raise BadInput(message, "not_found")
    return stored


def read_sides(
    a: Source,
    b: Source | None,
    values: Values | None,
    set_a: Values | None,
    set_b: Values | None,
    sweep: Sweep | None = None,
) -> tuple[Spec, Spec]:
    """Returns the spec of each side. Without `b`, B is A with its own settings."""
    if b is None and not (set_a or set_b):
        raise BadInput("name a second model or run, or say how B differs with `set_b`", "missing_argument")
    return (
        document.read(a, {**(values or {}), **(set_a or {})}, sweep),
        document.read(b or a, {**(values or {}), **(set_b or {})}, sweep),
    )


@contextlib.contextmanager
def prepared(connection: Connection, a: Spec, b: Spec) -> Iterator[tuple[Plan, Plan, FileResolver]]:
    """Yields both plans, and the files of both. B's spec may call an input by A's name for it."""
    with contextlib.ExitStack() as stack:
        plan_a, files = stack.enter_context(submission.prepared(connection, a))
        try:
            plan_b, files_b = stack.enter_context(submission.prepared(connection, b))
        except BadInput as error:
            if error.code != "unknown_name" or not (renamed := _with_own_input_names(a, b)):
                raise
            plan_b, files_b = stack.enter_context(submission.prepared(connection, renamed))
        files.paths.update(files_b.paths)
        yield plan_a, plan_b, files


def only_point(spec: Spec, command: str, advice: str = "Set the swept keys with `values`.") -> Table:
    """Returns the table of a spec's one point, for a command that takes no more."""
    (_, _, table), *others = spec.points()
    if others:
        count = f"{len(others) + 1} cases or sweep points"
        raise BadInput(f"{spec.origin or 'the spec'} has {count}, and {command} takes one\n{advice}", "ambiguous")
    return table


@contextlib.contextmanager
def as_one_job(connection: Connection, command: str, a: Spec, b: Spec) -> Iterator[tuple[Plan, FileResolver]]:
    """Yields one plan of two specs of one point each. They are its cases A and B, and have the same inputs."""
    with prepared(connection, a, b) as (plan_a, plan_b, files):
        plans = {"A": plan_a, "B": plan_b}
        names = " vs ".join(dict.fromkeys([plan_a.name, plan_b.name]))
        name = plan_a.name if "name" in a.table else f"{command} {names}"[:200]
        shared = {key: value for key, value in plan_a.spec.items() if key in JOB_KEYS}
        cases = [
            {**{key: value for key, value in plan.spec.items() if key not in JOB_KEYS}, "case": case}
            for case, plan in plans.items()
        ]
        points = with_same_inputs(replace(plan_a.points[0], case="A"), replace(plan_b.points[0], case="B"), files)
        spec = {**shared, "name": name, "case": cases}
        yield Plan(name, list(points), spec, plan_a.tags | plan_b.tags, plan_a.priority), files


def with_same_inputs(a: Point, b: Point, files: FileResolver) -> tuple[Point, Point]:
    task_a, task_b = same_inputs.share(a.task, b.task, files)
    return replace(a, task=task_a), replace(b, task=task_b)


def _with_own_input_names(a: Spec, b: Spec) -> Spec | None:
    """Returns B's spec with A's names of inputs replaced by B's; or None, if the models do not tell theirs."""
    if not (given := b.table.get("inputs")) or not all("model" in spec.table for spec in (a, b)):
        return None
    try:
        names = tensor_pairing.pair(_declared_inputs(a), _declared_inputs(b))
    except BadInput:
        return None
    inputs = {names.get(name, name): settings for name, settings in given.items()}
    return replace(b, table={**b.table, "inputs": inputs | {name: given[name] for name in inputs if name in given}})


def _declared_inputs(spec: Spec) -> dict[str, tensor_pairing.TypeAndShape]:
    model = inspect_model(spec.table["model"], spec.table.get("engine"), spec.base)
    return {tensor.name: (tensor.dtype, tensor.known_sizes()) for tensor in model.inputs}

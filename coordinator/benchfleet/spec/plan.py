"""From a spec to a plan: every point checked and prepared by its engine, before anything is dispatched."""

import json
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import MAX_MESSAGE, Task
from benchfleet_protocol.requests import MAX_RUNS, Plan, Point
from benchfleet_protocol.util.suggest import suggest

from .. import engines
from ..engines.base import Prepared
from ..engines.sources import FileResolver
from ..results import RunWarning
from .checks import JobKeys, PointKeys, check
from .document import JOB_KEYS, Spec
from .expect import budgets
from .keys import join_key

BUILD_TIMEOUT_S, SPARE_TIME_S = 1800.0, 600.0


def make_plan(spec: Spec, sources: FileResolver) -> Plan:
    try:
        return _plan(spec, sources)
    except (BadInput, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        raise BadInput(f"{spec.origin}: {cause}" if spec.origin else str(cause)) from None


def _plan(spec: Spec, sources: FileResolver) -> Plan:
    job = check(JobKeys, {key: spec.table[key] for key in JOB_KEYS if key in spec.table})
    points, models, runs = [], [], 0
    dims_set: set[str] = set()
    dims_declared: set[str] = set()
    for case, params, table in spec.points():
        try:
            keys = check(PointKeys, table)
            point, prepared = _point(case, params, keys, sources)
            # A case may inherit a dimension that is meant for another, but a swept one must change something.
            _refuse_unknown_dims({dim for dim in keys.dims if join_key(("dims", dim)) in params}, set(prepared.dims))
        except BadInput as error:
            raise BadInput(f"case {case}: {error}" if case else str(error)) from None
        points.append(point)
        models.append(keys.model or prepared.programs[0])
        dims_set.update(keys.dims)
        dims_declared.update(prepared.dims)
        if (runs := runs + keys.repeats) > MAX_RUNS:
            raise BadInput(f"the sweep and its repeats are past the limit of {MAX_RUNS:,} runs in a job; split it")
    _refuse_unknown_dims(dims_set, dims_declared)
    name = job.name or _default_name(spec.origin or models[0])
    return Plan(name, points, {"name": name, **spec.resolved(sources.pinned)}, job.tags, job.priority)


def _default_name(reference: str) -> str:
    return reference.split("/")[3].partition("@")[0] if reference.startswith("hf://") else PurePath(reference).stem


def _refuse_unknown_dims(given: set[str], declared: set[str]) -> None:
    for dim in sorted(given - declared):
        raise BadInput(f"dims.{dim}: the model has no such symbolic dimension; {suggest(dim, sorted(declared))}")


def _point(case: str | None, params: dict[str, Any], keys: PointKeys, sources: FileResolver) -> tuple[Point, Prepared]:
    if keys.model:
        sources.locate(keys.model)
    elif not (keys.engine and hasattr(engines.load(keys.engine), "MODEL_IS_OPTIONAL")):
        raise BadInput("the key model is missing")
    name = keys.engine or engines.for_model(keys.model)
    engine = engines.load(name)
    prepared = engine.prepare(keys, check(engine.Options, keys.options, ("options",)), sources)

    for dim in sorted(keys.dims.keys() - set(prepared.dims)):
        message = (
            f"dims.{dim} had no effect, since {keys.model or name} has no such dimension. See `benchfleet inspect`."
        )
        prepared.warnings.append(RunWarning("dim_ignored", message))

    if keys.data and any(each.code == "speed_only" for each in prepared.warnings):
        raise BadInput("[data] would have no meaning with made-up int8 scales")
    if keys.data:
        from ..engines import data

        data.add(keys.data, prepared, sources)
    timing, loop = keys.timing, keys.timing.effective()
    loop = loop if prepared.loops else dict.fromkeys(loop, 0)
    settings: dict[str, Any] = {
        **prepared.settings,
        "seed": keys.seed,
        "timing": loop,
        "profile": keys.collect.profile,
        "keep_inputs": keys.collect.inputs or bool(keys.collect.layers),
        "batch": prepared.batch,
        "expect": budgets(keys.expect, prepared.metrics),
        "unstable_above": timing.unstable_above,
        "warnings": serde.dump(prepared.warnings),
        "conditions": {**prepared.conditions, "seed": keys.seed, **({"timing": loop} if prepared.loops else {})},
    }
    if tolerance := keys.tolerance.model_dump(exclude_none=True):
        settings["conditions"]["tolerance"] = tolerance
    pause_s = 1 / timing.rate if timing.rate else loop["idle_s"]
    planned_s = 2 * loop["warmup_s"] + loop["duration_s"] + loop["iterations"] * pause_s
    timeout_s = timing.timeout or planned_s + SPARE_TIME_S
    build_timeout_s = timing.build_timeout or timing.timeout or BUILD_TIMEOUT_S
    # Nobody knows how long so many iterations take, so a limit that the user did not set only catches a hang.
    task = Task(name, settings, prepared.files, timeout_s, build_timeout_s, keys.environment, timing.timeout is None)
    task = replace(task, programs=prepared.programs, datasets=prepared.datasets, features=prepared.features)
    if timing.cool_to is not None:
        task = replace(task, cool_to_c=timing.cool_to, cool_timeout_s=timing.cool_timeout)
        settings["conditions"]["cool_to_c"] = timing.cool_to
    if len(json.dumps(serde.dump(task))) > MAX_MESSAGE // 2:
        raise BadInput(
            f"{keys.model or name} has so many inputs or files that a run's description is past the limit of 512 KiB"
        )
    kinds = prepared.kinds
    point = Point(task, keys.on or [], kinds[0], keys.pick, keys.wait, keys.repeats, case, params, kinds, prepared.edit)
    return replace(point, strict=bool(settings["expect"])), prepared  # a pass on some devices would read as one on all

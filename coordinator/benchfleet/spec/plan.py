"""Turns a spec into a plan. Every point is checked and prepared by its engine before anything is dispatched."""

import json
import os
from pathlib import PurePath
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import MAX_MESSAGE, Task
from benchfleet_protocol.requests import MAX_RUNS, Plan, Point
from benchfleet_protocol.util.suggest import suggest

from ..engines import DUMP_KEYS, PROFILE_KEYS, Engine, SpecModel, registry
from ..engines.prepared import METRICS, Prepared
from ..engines.sources import FileResolver
from ..journal.settings import AnalysisSettings, CollectSettings, TaskSettings, TimingSettings
from ..results import RunWarning
from .checks import JobKeys, PointKeys, check
from .document import Spec
from .expect import budgets
from .keys import join_key

BUILD_TIMEOUT_S = 1800.0
SPARE_TIME_S = 600.0  # added to a run's planned time, to give its default timeout
_NOT_FOR_GENERATING = {
    *("data", "timing.rate", "collect.profile", "collect.layers"),
    *("tolerance.atol", "tolerance.rtol", "tolerance.cosine", "tolerance.samples"),
}


def make_plan(spec: Spec, sources: FileResolver) -> Plan:
    """Checks every point of a spec and builds its task. An error starts with the name of the spec's file."""
    try:
        return _plan(spec, sources)
    except BadInput as error:
        refusal = error
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        refusal = BadInput(cause, "not_found" if isinstance(error, FileNotFoundError) else None)
    raise (refusal.within(spec.origin) if spec.origin else refusal) from None


def _plan(spec: Spec, sources: FileResolver) -> Plan:
    job = check(JobKeys, spec.job_keys())
    points, models = [], []
    runs = 0
    dims_set: set[str] = set()
    dims_declared: set[str] = set()
    for case, params, table in spec.points():
        try:
            keys = check(PointKeys, table)
            point, prepared = _point(case, params, keys, sources)
            # A case may inherit a dimension that is meant for another, but a swept one must change something.
            _refuse_unknown_dims({dim for dim in keys.dims if join_key(("dims", dim)) in params}, set(prepared.dims))
        except BadInput as error:
            raise (error.within(f"case {case}") if case else error) from None
        points.append(point)
        models.append(keys.model or prepared.programs[0])
        dims_set.update(keys.dims)
        dims_declared.update(prepared.dims)
        if (runs := runs + keys.repeats) > MAX_RUNS:
            raise BadInput(
                f"the sweep and its repeats are past the limit of {MAX_RUNS:,} runs in a job; split it", "too_large"
            )
    _refuse_unknown_dims(dims_set, dims_declared)
    name = job.name or _default_name(spec.origin or models[0])
    resolved = {"name": name, **spec.resolved(sources.pinned)}
    return Plan(name, points, spec=resolved, tags=job.tags, priority=job.priority)


def _default_name(reference: str) -> str:
    return (
        reference.split("/")[3].partition("@")[0]
        if reference.startswith("hf://")
        else PurePath(os.path.abspath(reference)).stem
    )


def _refuse_unknown_dims(given: set[str], declared: set[str]) -> None:
    if unknown := given - declared:
        dim = min(unknown)
        hint = suggest(dim, sorted(declared))
        raise BadInput(f"dims.{dim}: the model has no such symbolic dimension; {hint}", "unknown_name")


def _point(case: str | None, params: dict[str, Any], keys: PointKeys, sources: FileResolver) -> tuple[Point, Prepared]:
    name, engine = _engine(keys, sources)
    _refuse_undeclared(name, engine, keys)
    _check_workload(keys)
    options = check(engine.options_type, keys.options, ("options",))
    prepared = _prepare(name, engine, options, keys, sources)
    settings = _settings(engine, keys, prepared)
    spec_keys = _runner_keys(options, keys) if engine.runner_lists_keys else []
    point = Point(
        task=_task(name, keys, prepared, settings, spec_keys),
        on=keys.on or [],
        kind=prepared.kinds[0],
        pick=keys.pick,
        wait_s=keys.wait,
        repeats=keys.repeats,
        case=case,
        params=params,
        kinds=prepared.kinds,
        edit=prepared.template_diff,
        strict=bool(settings.analysis.budgets),  # or a pass on some devices would read as a pass on all
        open_length=prepared.has_timing_loop and keys.timing.leaves_length_open() and not settings.analysis.budgets,
    )
    return point, prepared


def _engine(keys: PointKeys, sources: FileResolver) -> tuple[str, Engine]:
    """Returns the engine that the spec names, or else the model's default one. Raises if the model is missing."""
    if keys.model:
        return registry.choose(keys.engine, sources.locate_model(keys.model), keys.model, bool(keys.generate))
    if not keys.engine or registry.load(keys.engine).needs_model:
        raise BadInput("the key model is missing", "missing_argument")
    return keys.engine, registry.load(keys.engine)


def _refuse_undeclared(name: str, engine: Engine, keys: PointKeys) -> None:
    for key in keys.asked_keys():
        if key not in engine.spec_keys:
            table = key.partition(".")[0]
            default = "use onnxruntime or openvino" if key == "generate" else "remove it"
            hint = engine.hints.get(key) or engine.hints.get(table) or default
            if table in ("collect", "generate"):
                raise BadInput(f"`{key}` is not supported by the {name} engine; {hint}", "unsupported")
            raise BadInput(f"{key} would have no effect on the {name} engine; {hint}", "no_effect")


def _check_workload(keys: PointKeys) -> None:
    """Refuses the keys that belong to the other workload."""
    asked = {*keys.asked_keys(), *(f"tolerance.{key}" for key in keys.tolerance.model_fields_set)}
    if keys.generate and (unsupported := sorted(asked & _NOT_FOR_GENERATING)):
        raise BadInput(f"`{unsupported[0]}` does not go with [generate]; remove one of them", "unsupported")
    if not keys.generate and (ineffective := sorted(asked & {"collect.logits", "tolerance.kl"})):
        raise BadInput(f"{ineffective[0]} would have no effect without [generate]", "no_effect")


def _runner_keys(options: SpecModel, keys: PointKeys) -> list[str]:
    """Returns the keys that the engine's runner side must understand, or it would measure something else."""
    passes = [key for key in keys.asked_keys() if key in PROFILE_KEYS | DUMP_KEYS | {"generate"}]
    return passes + [f"options.{key}" for key in sorted(options.model_fields_set)]


def _prepare(name: str, engine: Engine, options: SpecModel, keys: PointKeys, sources: FileResolver) -> Prepared:
    """Has the engine prepare the point, and adds the samples of `[data]`."""
    prepared = engine.prepare(keys, options, sources)
    for dim in sorted(keys.dims.keys() - set(prepared.dims)):
        message = (
            f"dims.{dim} had no effect, since {keys.model or name} has no such dimension. See `benchfleet inspect`."
        )
        prepared.warnings.append(RunWarning("dim_ignored", message))
    if keys.data:
        if any(warning.code == "speed_only" for warning in prepared.warnings):
            raise BadInput("[data] would have no meaning with made-up int8 scales", "conflict")
        from ..engines import data

        data.add(keys.data, prepared, sources)
    return prepared


def _settings(engine: Engine, keys: PointKeys, prepared: Prepared) -> TaskSettings:
    conditions = {**prepared.conditions, "seed": keys.seed}
    timing = TimingSettings()
    if prepared.has_timing_loop:
        conditions["timing"] = keys.timing.effective()
        timing = TimingSettings(**conditions["timing"])
    if tolerance := keys.tolerance.model_dump(exclude_none=True):
        conditions["tolerance"] = tolerance
    if keys.isolation != "host":  # even with no neighbour, a GPU's run then has fewer cores
        conditions["isolation"] = keys.isolation
    if keys.timing.cool_to is not None:
        conditions["cool_to_c"] = keys.timing.cool_to
    collect = CollectSettings(
        profile=keys.collect.profile, keep_inputs=keys.collect.inputs or bool(keys.collect.layers)
    )
    metrics = [*prepared.metrics, *engine.metrics]
    analysis = AnalysisSettings(
        batch=prepared.batch,
        budgets=budgets(keys.expect, metrics, engine.warnings),
        unstable_above=keys.timing.unstable_above,
        warnings=prepared.warnings,
        conditions=conditions,
        metrics=None if metrics == METRICS else metrics,
        primary_metric=prepared.primary_metric,
    )
    return TaskSettings(seed=keys.seed, timing=timing, collect=collect, analysis=analysis, engine=prepared.settings)


def _task(engine: str, keys: PointKeys, prepared: Prepared, settings: TaskSettings, spec_keys: list[str]) -> Task:
    timing, loop = keys.timing, settings.timing
    pause_s = 1 / loop.rate if loop.rate else loop.idle_s
    planned_s = 2 * loop.warmup_s + loop.duration_s + loop.iterations * pause_s
    task = Task(
        engine=engine,
        settings=settings.to_wire(),
        files=prepared.files,
        timeout_s=timing.timeout or planned_s + SPARE_TIME_S,
        build_timeout_s=timing.build_timeout or timing.timeout or BUILD_TIMEOUT_S,
        environment=keys.environment,
        # Nobody knows how long so many iterations take, so a limit that the user did not set only catches a hang.
        progress_renews=timing.timeout is None,
        programs=prepared.programs,
        datasets=prepared.datasets,
        cool_to_c=timing.cool_to,
        cool_timeout_s=0.0 if timing.cool_to is None else timing.cool_timeout,
        features=prepared.features,
        spec_keys=spec_keys,
        plugins=prepared.plugins,
        shares_host=keys.isolation == "device",
    )
    if len(json.dumps(serde.dump(task))) > MAX_MESSAGE // 2:
        raise BadInput(
            f"{keys.model or engine} has so many inputs or files that a run's description is past the limit of 512 KiB",
            "too_large",
        )
    return task

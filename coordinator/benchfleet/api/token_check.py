"""Checks the tokens of one run against another's, by teacher forcing.

That needs each side's logits for A's tokens, which are too large to keep with every run. So each run is repeated
once, untimed, on its device and from the coordinator's own files. Those jobs' ids follow from the runs, so whoever
looks at the verdict later finds them.
"""

import contextlib
import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput, LabError, Unreachable
from benchfleet_protocol.messages import Task
from benchfleet_protocol.requests import Plan, Point, Retry
from benchfleet_protocol.util import scratch

from ..analysis import conditions, diff_values, token_agreement
from ..engines.generation import tokens_input
from ..engines.sources import FileResolver
from ..journal.settings import TaskSettings, TimingSettings
from ..results import OPEN_STATES, Job, Run
from ..results.diff import TokenAgreement
from ..transport.connection import SLOW_S, Connection, Need
from . import jobs, submission
from .jobs import Waiter
from .tensors import Side, load_side

WAIT_S = 60.0  # for a device that is offline or held


class NoLogits(Exception):
    """A run's logits cannot be had. The message says why."""


def generates(a: Side, b: Side) -> bool:
    if bool(a.run.generation) != bool(b.run.generation):
        raise BadInput(f"only {'A' if a.run.generation else 'B'} generated tokens", "not_comparable")
    return bool(a.run.generation)


def check(connection: Connection, waiter: Waiter | None, a: Side, b: Side) -> TokenAgreement:
    """Returns how B's tokens agree with A's. Without a `waiter` it runs nothing, and uses what was run before."""
    if not ("tokens" in a.outputs and "tokens" in b.outputs):
        raise BadInput("llama-bench gives no tokens to check", "not_comparable")
    tokens_a, tokens_b = a.outputs["tokens"], b.outputs["tokens"]
    if tokens_a.shape != tokens_b.shape or not _same_inputs(a, b):
        raise BadInput("the runs differ in their prompts, inputs, batch or new tokens", "not_comparable")
    try:
        logits_a = _with_logits(connection, waiter, a, tokens_a, "A")
        logits_b = _with_logits(connection, waiter, b, tokens_a, "B")
    except NoLogits as reason:
        if parting := token_agreement.first_diverging(tokens_a, tokens_b):
            why = f"the tokens part at token {parting[0]}, which may be a near tie, and {reason}"
            return TokenAgreement(None, why, first_diverging=parting[0])
        return TokenAgreement(None, f"the tokens are the same, but {reason}")
    names = [f"logits.{step}" for step in range(tokens_a.shape[1])]
    given = {**a.run.conditions.get("tolerance", {}), **b.run.conditions.get("tolerance", {})}
    logits = ((logits_a.layers[name], logits_b.layers[name]) for name in names)
    found = token_agreement.judge(logits, tokens_a, tokens_b, _precision(a, b), given.get("kl"), given.get("top1"))
    if not (found.ok and b.run.conditions.get("quantised") == "weights"):
        return found
    layers = logits_b.layers
    both_ways = ((layers[f"uncached_{name}"], layers[name]) for name in names if f"uncached_{name}" in layers)
    return token_agreement.with_cache_check(found, both_ways)


def _precision(a: Side, b: Side) -> str:
    """Returns the coarser of the two runs' precisions."""

    def coarsest(*precisions: str) -> str:
        return max(precisions, key=token_agreement.KL_SHARES.__getitem__)

    def of(run: Run) -> str:
        if "4" in run.conditions["model_precision"]:
            return "int4"
        if (precision := diff_values.precision(run)) != "int8" or run.conditions.get("quantised") != "weights":
            return precision
        floats = run.conditions["model_precision"].replace("int8", "")
        computed = diff_values.precision(replace(run, conditions={**run.conditions, "model_precision": floats}))
        return coarsest("int8 weights", computed)

    return coarsest(of(a.run), of(b.run))


def _same_inputs(a: Side, b: Side) -> bool:
    """Tells whether two runs had the same prompt and features. Features may have been rounded to float16."""
    if a.run.conditions["inputs_sha256"] == b.run.conditions["inputs_sha256"]:
        return True
    return (
        bool(a.inputs)
        and a.inputs.keys() == b.inputs.keys()
        and all(
            a.inputs[name].shape == b.inputs[name].shape and np.allclose(a.inputs[name], b.inputs[name], 0, 0.01)
            for name in a.inputs
        )
    )


def _with_logits(connection: Connection, waiter: Waiter | None, side: Side, forced: Any, label: str) -> Side:
    """Returns the run, or a repeat of it, that has its logits for the forced tokens."""
    is_free = "forced" not in side.journal.attempt.settings["generate"]
    if side.layers and is_free and np.array_equal(side.outputs["tokens"], forced):
        return side
    id, job = _newest_repeat(connection, side, forced)
    if waiter and job and job.state == "succeeded":
        with contextlib.suppress(NoLogits):  # as when they were collected, which another repeat mends
            return _logits_of(connection, side, job, label)
        id, job = _next_id(id), None
    if waiter:
        try:
            job = _repeat(waiter, id, side, forced, job)
        except Unreachable:
            raise
        except LabError as error:
            raise NoLogits(f"{label} cannot be run again for its logits: {str(error).splitlines()[0]}") from None
    return _logits_of(connection, side, job, label)


def _next_id(before: str) -> str:
    return hashlib.sha256(before.encode()).hexdigest()[:16]


def _newest_repeat(connection: Connection, side: Side, forced: Any) -> tuple[str, Job | None]:
    """Returns the id and job of the run's last repeat with these tokens; or the id for its first, and None."""
    id, job = _next_id(side.run.id + forced.tobytes().hex()), None
    with contextlib.suppress(BadInput):
        job = jobs.get_job(connection, id)
        while True:
            job = jobs.get_job(connection, _next_id(job.id))
    return job.id if job else id, job


def _logits_of(connection: Connection, side: Side, job: Job | None, label: str) -> Side:
    if not job or job.state in OPEN_STATES:
        raise NoLogits("the logits have not been compared yet; `benchfleet compare` or `diff` does that")
    (run,) = job.runs
    if run.state != "succeeded":
        raise NoLogits(
            f"the run for {label}'s logits {f'failed: {run.error.message}' if run.error else 'was cancelled'}"
        )
    # After an upgrade, A's device would give B's logits, and the two would agree whatever had changed.
    differences = conditions.run_differences(side.run, run)
    if changed := [each.key for each in differences if _is_setup(each.key)]:
        raise NoLogits(f"{label}'s {changed[0]} has changed since it ran; keep its logits with collect.logits")
    if not (repeat := load_side(connection, run)).layers:
        raise NoLogits(f"{label}'s logits were deleted by `store gc`")
    return repeat


def _is_setup(key: str) -> bool:
    is_setting = conditions.lookup(key).kind == "setting"
    return is_setting and key not in conditions.WARNINGS_AS_CONDITIONS and not key.startswith(("timing.", "cool"))


def _repeat(waiter: Waiter, id: str, side: Side, forced: Any, earlier: Job | None) -> Job:
    connection = waiter.connection
    if earlier:
        connection.call(Retry(id, resume=earlier.state != "failed"), Need.MEASURE, SLOW_S)
        return waiter.wait_or_cancel(id)
    task = serde.load(Task, side.journal.headers("attempt")[0]["task"])
    settings = TaskSettings.from_wire(task.settings)
    with scratch.folder() as folder:
        files = FileResolver(folder, folder, folder)
        described, blob = tokens_input(forced.tolist(), files)
        analysis = settings.analysis
        settings = replace(
            settings,
            timing=TimingSettings(iterations=1),
            analysis=replace(analysis, budgets=[], conditions=_without_cooling(analysis.conditions)),
            engine={
                **settings.engine,
                "generate": {**settings.engine["generate"], "logits": True, "forced": described},
            },
        )
        task = replace(task, settings=settings.to_wire(), files={**task.files, described["file"]: blob}, cool_to_c=None)
        point = Point(task, [str(side.run.device)], "cpu", wait_s=WAIT_S)
        plan = Plan(f"logits of run {side.run.id[:8]}", [point], {}, {"logits_of": side.run.id})
        submission.send(connection, id, plan, files)
    return waiter.wait_or_cancel(id)


def _without_cooling(planned: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in planned.items() if key != "cool_to_c"}

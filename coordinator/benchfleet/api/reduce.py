"""Cuts a failing model down to the fewest nodes that fail in the same way."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput, RunFailed
from benchfleet_protocol.messages import Task
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.util import scratch

from ..analysis.reduce import Reduced, find_cause, reduce
from ..engines import same_inputs
from ..engines.onnx_files import MODEL
from ..engines.sources import FileResolver
from ..formats.exports import require_empty
from ..formats.onnx_parts import SplittableModel
from ..results.reduction import Reduction
from ..spec import document
from ..spec.document import Source, Spec, Table
from ..transport.connection import Connection
from . import outputs, pairing, reproducer, submission
from .arguments import Values
from .files import writing
from .jobs import Waiter
from .parts import PartChecker, Trial, wrong_outputs
from .reruns import Feed, Reruns, collecting, untimed
from .search import searching


def reduce_model(
    waiter: Waiter, source: Source, values: Values, set_a: Values, set_b: Values, folder: Path
) -> Reduction:
    with writing(folder):
        require_empty(folder)
    parent = next(filter(Path.exists, [folder, *folder.absolute().parents]))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise BadInput(f"cannot write {folder}: {parent} is no folder, or is read-only", "cannot_write")
    if shared := sorted(
        {key.partition(".")[0] for key in [*set_a, *set_b]} & {"model", "inputs", "dims", "seed", "data"}
    ):
        raise BadInput(
            f"both sides must have the same {shared[0]}; for two models, see `benchfleet explain`", "conflict"
        )
    sides = {"A": set_a, "B": set_b} if set_a or set_b else {"B": set_b}
    specs = [_one_inference(document.read(source, {**values, **own})) for own in sides.values()]
    with (
        searching(waiter, "reduce", specs) as search,
        scratch.folder() as temporary,
        _prepared(waiter.connection, specs) as (plan, files),
    ):
        reruns, task = Reruns(search, temporary), plan.points[-1].task
        model = _model_of(task, files)
        whole = Trial.of(waiter.connection, search.run("the whole model", plan, files))
        result = _reduce(reruns, model, whole, same_inputs.input_values(task, files), folder)
        search.save(result)
        return result


def _one_inference(spec: Spec) -> Spec:
    """Returns the spec as one untimed run. It keeps a number of iterations and a profile, either of which may fail."""
    given = pairing.only_point(spec, "reduce")
    table = untimed(collecting(given, profile=given.get("collect", {}).get("profile", False)))
    table["timing"]["iterations"] = given.get("timing", {}).get("iterations", 1)
    return spec.with_point(table)


@contextlib.contextmanager
def _prepared(connection: Connection, specs: list[Spec]) -> Iterator[tuple[Plan, FileResolver]]:
    if specs[1:]:
        with pairing.as_one_job(connection, "reduce", specs[0], specs[1]) as prepared:
            yield prepared
    else:
        with submission.prepared(connection, specs[0]) as (plan, files):
            yield replace(plan, name=plan.name if "name" in specs[0].table else f"reduce {plan.name}"[:200]), files


def _model_of(task: Task, files: FileResolver) -> SplittableModel:
    if "generate" in task.settings:
        raise BadInput("reduce runs one step of a model, so leave out [generate]", "unsupported")
    if MODEL not in task.files:
        raise BadInput(f"reduce cuts ONNX models, and this is another kind, for {task.engine}", "unsupported")
    model = SplittableModel(files.paths[task.files[MODEL]], lambda name: files.paths[task.files[f"model/{name}"]])
    if others := [name for name, tensor in model.inputs.items() if not tensor.type.HasField("tensor_type")]:
        raise BadInput(f"reduce takes models whose inputs are tensors, and {others[0]} is none", "unsupported")
    if not model.nodes:
        raise BadInput("the model has no nodes to cut", "unsupported")
    return model


def _reduce(reruns: Reruns, model: SplittableModel, whole: Trial, feed: Feed, folder: Path) -> Reduction:
    run_b = whole.runs["B"]
    nothing = Reduction(
        reruns.search.id, [], 1, None, len(model.nodes), run_b.device, versions=reproducer.versions_of(run_b)
    )
    if "A" in whole.faults and "B" not in whole.faults:
        raise RunFailed(f"A fails and B does not; give the failing settings in `set_b`. A: {whole.faults['A']}")
    tables = {side: reruns.spec_of(run) for side, run in whole.runs.items() if side == "B" or side not in whole.faults}
    if not whole.faults and (reason := _why_no_failure(whole)):
        return replace(nothing, reason=reason)
    if tables["B"].get("data"):
        whole, feed = _on_one_sample(reruns, whole, tables, feed)
    checker = PartChecker(reruns, model, tables, feed, whole)
    if (wrong := checker.judge(whole)) is None:
        return replace(nothing, reason="the outputs differ over the samples, but not on the worst one alone")
    nothing = replace(nothing, failure=_failure(checker, whole))
    if "B" in whole.faults and checker.judge(checker.run("none of the nodes", checker.write_trivial())) is not None:
        reason = "one Identity node fails alike, so the cause is a setting, or the model's IR or opset version"
        return replace(nothing, checks=checker.checks, reason=reason)

    if errors := {} if "B" in whole.faults else checker.output_errors(whole):
        reduced = find_cause(model.parents, errors, checker.check, checker.errors_of)
    else:
        reduced = reduce(model.parents, wrong, checker.check)
    part = checker.write(reduced.nodes, standalone=True)
    trial = checker.run("confirming the result", part, a_twice="B" not in whole.faults)
    if reason := _why_unconfirmed(checker, trial):
        return replace(nothing, checks=checker.checks, reason=reason)
    nodes = sorted(part.nodes)
    result = replace(
        nothing,
        nodes=[model.names[node] for node in nodes],
        types=[model.nodes[node].op_type for node in nodes],
        checks=checker.checks,
        folder=str(folder),
        failure=_failure(checker, trial),
        notes=_notes(reduced),
    )
    reproducer.write(folder, result, part, {side: checker.table_of(side, part) for side in tables}, trial)
    return result


def _notes(reduced: Reduced) -> list[str]:
    notes = {
        "The search stopped early. Reduce this folder's spec to go on.": not reduced.is_minimal,
        "The model stays wrong when these nodes give A's values, so they are not its only fault.": (
            not reduced.is_the_cause
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _why_no_failure(whole: Trial) -> str | None:
    """Says why there is nothing to reduce in runs that all succeeded. Returns None if their outputs differ."""
    if "A" not in whole.sides:
        return "the model runs without an error; to look for wrong values, give the settings of a second side"
    a, b = whole.sides["A"], whole.sides["B"]
    agreements = outputs.check(a, b, {}, outputs.rules_for(a, b, {})).conclude()
    if any(output.ok is False for output in agreements):
        return None
    if blank := next((output for output in agreements if output.ok is None), None):
        return f"the model runs on both sides, and there is nothing to compare in {blank.name}: {blank.reason}"
    hint = "" if a.has_samples or a.has_real_inputs else "; the inputs were generated, and real ones may show more"
    return f"the model runs on both sides, and their outputs agree{hint}"


def _on_one_sample(reruns: Reruns, whole: Trial, tables: dict[str, Table], feed: Feed) -> tuple[Trial, Feed]:
    """Runs the model again without [data]: on the worst sample, or if B failed, on the inputs that it was timed on."""
    title = "the whole model without [data]"
    if not whole.faults:
        a, b = whole.sides["A"], whole.sides["B"]
        (name,) = outputs.check(a, b, {}, outputs.rules_for(a, b, {})).worst_samples(1)
        feed, title = {**feed, **reruns.samples_of(b, [name])[name]}, f"the whole model on {name}"
    cases = {side: reruns.with_inputs(table, feed) for side, table in tables.items()}
    again = Trial.of(reruns.connection, reruns.attempt(f"reduce: {title}", cases))
    if ("B" in again.faults) != ("B" in whole.faults) or "A" in again.faults:
        fault = whole.faults.get("B") or next(iter(again.faults.values()))
        raise BadInput(f"give the sample that fails with `inputs`, in place of [data]: {fault}", "ambiguous")
    return again, feed


def _why_unconfirmed(checker: PartChecker, trial: Trial) -> str | None:
    if checker.judge(trial) is None:
        return "the nodes that were left did not fail when they were run afresh, so the failure comes and goes"
    if (again := trial.sides.get("A again")) and wrong_outputs(trial.sides["A"], again, checker.rules):
        return "A's own outputs differ from one run to the next, as a random operator's do, so B is not shown wrong"
    return None


def _failure(checker: PartChecker, trial: Trial) -> str:
    if "B" in trial.faults:
        return trial.faults["B"]
    wrong = wrong_outputs(trial.sides["A"], trial.sides["B"], checker.rules)
    name = max(wrong, key=lambda name: wrong[name].error)
    return f"the output {name} differs from A's: {wrong[name].reason}"

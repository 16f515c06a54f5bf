"""Finds the layers that cause B's error: gets a dump of B, ranks the layers, and stores the result."""

import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch

from ..analysis.agreement import Rules
from ..engines import registry
from ..engines.onnx_files import ORT_MODEL
from ..formats import onnx_quantised
from ..journal.readers import Tensors
from ..results.explanation import Explanation
from ..spec.document import Source, Spec, Table
from ..transport.connection import Connection
from . import outputs, pairing, repair
from .arguments import Values
from .attribution import DumpAnalysis, Reference, combined
from .jobs import Waiter, get_job, get_search, model_of
from .journals import run_with_journal
from .reruns import Feed, Reruns, collecting, untimed
from .search import searching
from .tensors import Matches, Side

NOTED_ERROR = 1e-3  # a relative error that is worth a note in any precision


@dataclass(frozen=True)
class Options:
    matches: Matches = field(default_factory=dict)
    worst: int = 3  # samples to dump
    any_inputs: bool = False
    repair: Path | None = None


def explain(
    waiter: Waiter,
    a: Source,
    b: Source | None,
    values: Values | None,
    set_a: Values | None,
    set_b: Values | None,
    options: Options,
) -> Explanation:
    """Explains two models or specs, which it runs first, or two stored runs."""
    connection = waiter.connection
    if not pairing.are_stored(a, b):
        return _explain_specs(waiter, *pairing.read_sides(a, b, values, set_a, set_b), options)
    if values or set_a or set_b:
        message = f"{a} is no file, so it is taken for a stored run, and settings would have no effect"
        raise BadInput(message, "no_effect")
    if b is None:
        if not options.repair and isinstance(stored := get_search(connection, str(a)), Explanation):
            return stored
        raise BadInput("name a second model or run", "missing_argument")
    side_a, side_b = (Side(*run_with_journal(connection, str(id))[1:]) for id in (a, b))
    with searching(waiter, "explain", side_a.run.id, side_b.run.id, options) as search, scratch.folder() as folder:
        return _explain(Reruns(search, folder), side_a, side_b, options, None)


def _explain_specs(waiter: Waiter, a: Spec, b: Spec, options: Options) -> Explanation:
    advice = "Set the swept keys with `values`, or `run` it with `collect.layers` and explain two of its runs."
    first, second = (pairing.only_point(spec, "explain", advice) for spec in (a, b))
    if bool(first.get("data")) != bool(second.get("data")):
        raise BadInput(f"only {'A' if first.get('data') else 'B'} has [data]; give both the same", "not_comparable")
    layers = {} if second.get("data") else {"layers": second.get("collect", {}).get("layers") or True}
    specs = a.with_point(untimed(collecting(first, inputs=True))), b.with_point(untimed(collecting(second, **layers)))
    with searching(waiter, "explain", a, b, options) as search, scratch.folder() as folder:
        with pairing.as_one_job(waiter.connection, "explain", *specs) as (plan, files):
            job = search.run(None, plan, files)
        reruns = Reruns(search, folder)
        side_a, side_b = reruns.sides(job)
        return _explain(reruns, side_a, side_b, options, second.get("timing"))


def _explain(reruns: Reruns, a: Side, b: Side, options: Options, timing: Table | None) -> Explanation:
    if a.run.generation or b.run.generation:
        raise BadInput("explain takes one step of a model; for generated tokens, see `benchfleet diff`", "unsupported")
    connection, rules = reruns.connection, outputs.rules_for(a, b, {})
    if not (b.layers or b.has_samples or Tensors(b.journal, ("dump_output",))) or b.journal.find("trimmed"):
        raise BadInput(_without_dumps(connection, a, b), "no_result")
    if (a_model := reruns.fetch_model(a)) is None:
        kind = "in ORT format" if a.settings.get("model") == ORT_MODEL else f"one for {a.run.engine}"
        raise BadInput(
            f"A must be an ONNX model, whose layers are run here as the reference, and it is {kind}\n"
            "Give the ONNX file as A; or run both with `collect.layers` and use `benchfleet diff`.",
            "unsupported",
        )
    b_model = _to_repair(reruns, a, b, options.repair) if options.repair else None
    check = outputs.check(a, b, options.matches, rules, options.any_inputs)
    agreements = sorted(
        outputs.conclude(check, rules, b.has_samples), key=lambda output: [False, None, True].index(output.ok)
    )
    samples = check.worst_samples(options.worst) if b.has_samples else []

    reference, analyses = Reference(a_model), []
    dumps = _dump_samples(reruns, a, b, samples, options) if samples else [(b, a.inputs or b.inputs)]
    for number, (dumped, feed) in enumerate(dumps):
        progress = _progress(connection.notify, number, len(dumps))
        analyses.append(reference.examine(dumped, feed, options.matches, rules, progress))
    explanation = Explanation(
        id=reruns.search.id,
        outputs_agree=agreements[0].ok,
        output_error=combined([check.errors[name] for name in samples or [""]]),
        layers=[layer for layer in reference.layers(analyses) if layer.impact],
        a=a.run.id,
        b=b.run.id,
        device=b.run.device,
        reason=agreements[0].reason and f"{agreements[0].name}: {agreements[0].reason}",
        samples=samples,
    )
    explanation = _with_caveats(explanation, analyses, rules, bool(samples) or b.has_real_inputs)
    explanation = replace(explanation, notes=[*_saturation_notes(reruns, b), *explanation.notes])
    reruns.search.save(explanation, b.run.job)  # now, since a repair takes long and may be interrupted
    if options.repair and b_model:
        repairer = repair.Repairer(reruns, reference, a, b, dumps[0][0], analyses[0], samples, options.matches, rules)
        try:
            if explanation.ok is not False:
                raise repair.NoRepair("the outputs do not differ")
            explanation = replace(explanation, repair=repairer.run(explanation.layers, b_model, timing, options.repair))
        except repair.NoRepair as error:
            explanation = replace(explanation, notes=[*explanation.notes, f"No repaired model was written: {error}."])
        reruns.search.save(explanation, b.run.job)
    return explanation


def _without_dumps(connection: Connection, a: Side, b: Side) -> str:
    models = [model_of(get_job(connection, side.run.id), side.run) or "MODEL" for side in (a, b)]
    lacks = "lost its layer dumps to `store gc`" if b.journal.find("trimmed") else "has no layer dumps"
    return (
        f"run {b.run.id[:8]} {lacks}\n"
        "Run it again with `collect.layers`, or let this do so, with the settings that the runs had: "
        + shlex.join(["benchfleet", "explain", *models])
    )


def _to_repair(reruns: Reruns, a: Side, b: Side, path: Path) -> Path:
    """Returns B's model, after checking all that would stop a repair."""
    if path.suffix.lower() != ".onnx" or path.is_dir() or not path.parent.is_dir():
        raise BadInput(
            f"cannot write {path}: the repaired model needs a name that ends in .onnx, in a folder that exists",
            "cannot_write",
        )
    given = [Path(model_of(get_job(reruns.connection, side.run.id), side.run)) for side in (a, b)]
    if path.exists() and any(model.exists() and path.samefile(model) for model in given):
        raise BadInput(f"{path} is one of the two models; give the repaired one another name", "conflict")
    model = reruns.fetch_model(b)
    if model is None or a.run.conditions.get("model_sha256") == b.run.conditions.get("model_sha256"):
        raise BadInput(
            "a repair rewrites B's ONNX file, so B must be a quantised or fp16 ONNX model of its own\n"
            "Where the engine chooses the precision, explain without a repair, and keep the first layers in fp32 "
            "there.",
            "unsupported",
        )
    return model


def _dump_samples(
    reruns: Reruns, a: Side, b: Side, samples: Sequence[str], options: Options
) -> list[tuple[Side, Feed]]:
    """Runs B with a dump for each sample, and returns each run with A's inputs for that sample."""
    table, feeds = reruns.spec_of(b.run), reruns.samples_of(b, samples)
    table = untimed(collecting(table, layers=table.get("collect", {}).get("layers") or True))
    if model := reruns.fetch_model(b):  # the file that the spec names may have changed since
        table |= {"model": str(model), "engine": b.run.engine}
    tables = {name: reruns.with_inputs(table, feeds[name]) for name in samples}
    feeds = reruns.samples_of(a, samples) if options.any_inputs else feeds
    return [(side, feeds[name]) for side, name in zip(reruns.run("dumps to explain", tables), samples, strict=True)]


def _progress(notify: Callable[[str], None], done: int, total: int) -> Callable[[float], None]:
    notified_at = time.monotonic()

    def show(share: float) -> None:
        nonlocal notified_at
        if time.monotonic() - notified_at > 5:
            notified_at = time.monotonic()
            notify(f"Finding each layer's impact: {(done + share) / total:.0%}")

    return show


def _with_caveats(
    explanation: Explanation, analyses: Sequence[DumpAnalysis], rules: Rules, has_real_inputs: bool
) -> Explanation:
    """Adds notes on where the dumps do not show what was timed, and where else the ranking could mislead."""
    timed, notes = combined([dump.timed_error for dump in analyses]), []
    dumped = None if analyses[0].dumped_error is None else combined([dump.dumped_error or 0 for dump in analyses])
    least = min(rules.tolerance.atol * 10, NOTED_ERROR)
    is_better = dumped is not None and dumped < timed / 2
    fusion = explanation.ok is False and is_better and all(dump.right_when_dumped for dump in analyses)
    if dumped is None:
        notes.append("B kept no outputs while it dumped, so a fault in a fusion would be put down to the last layer.")
    elif not fusion and max(dumped, timed) > max(2 * min(dumped, timed), least):
        more = "smaller" if is_better else "larger"
        notes.append(
            f"A dump undoes fusions, and B's error is much {more} without them. The layers are those of the dump."
        )
    if max(explanation.output_error, timed) > max(2 * min(explanation.output_error, timed), least):
        notes.append("A's own run differs from its model on this machine's CPU. The layers are held against the model.")
    if rescaled := set().union(*(dump.rescaled for dump in analyses)):
        notes.append(
            f"B scales {len(rescaled)} tensors and undoes that later, so those count with the layers that read them."
        )
    implausible = [
        layer for layer in explanation.layers if layer.own_error > 0.5 and layer.impact > 2 * max(timed, dumped or 0)
    ]
    if len(implausible) > 1:
        notes.append(
            f"Do not trust this ranking: {len(implausible)} layers would each do far more harm than B shows, "
            f"so tensors such as {implausible[0].tensor} may hold other values in B. "
            "Explain B against the file that it was made from, or use --map."
        )
    if not has_real_inputs:
        notes.append("The inputs were generated, and noise can mislead. Give real ones with --input or [data].")
    return replace(explanation, fusion=fusion, dumped_error=dumped, notes=notes)


def _saturation_notes(reruns: Reruns, b: Side) -> list[str]:
    conditions, precision = b.run.conditions, str(b.run.conditions.get("model_precision"))
    exposed = "int8" in precision and registry.built_in(b.run.engine).can_saturate(conditions)
    if not (exposed and (model := reruns.fetch_model(b)) and onnx_quantised.can_saturate(model)):
        return []
    return [
        "Saturation is a likely cause of some of B's error: it has full-range signed 8-bit weights, and ran on a CPU "
        "without VNNI, where the engine sums their products in 16 bits. Quantise with reduce_range=True, or with "
        "unsigned weights (weight_type=QUInt8)."
    ]

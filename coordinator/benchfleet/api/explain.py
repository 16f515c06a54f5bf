"""Which layers cause B's error: gets a dump of B, ranks the layers, and stores the result."""

import json
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchfleet_protocol import requests, serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.requests import Plan
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import new_id

from ..analysis.agreement import Rules
from ..engines.onnx_source import ORT_MODEL
from ..engines.onnxruntime.providers import CPU
from ..formats import onnx_quantised
from ..journal.readers import Tensors
from ..results import Progress
from ..results.explanation import Explanation
from ..spec.document import Spec, Table
from ..transport.connection import Need
from . import outputs, pairing, repair
from .attribution import Finding, Reference, combined
from .client import Client
from .importing import model_of, one_run
from .reruns import Feed, Reruns, collecting, untimed
from .tensors import Matches, Side


@dataclass(frozen=True)
class Options:
    matches: Matches = field(default_factory=dict)
    worst: int = 3  # samples to dump
    any_inputs: bool = False
    repair: Path | None = None
    on_progress: Callable[[Progress], None] | None = None


def of_specs(client: Client, a: Spec, b: Spec, options: Options) -> Explanation:
    with scratch.folder() as folder:
        reruns, (first, second) = Reruns(client, folder, options.on_progress), map(_only_point, (a, b))
        if bool(first.get("data")) != bool(second.get("data")):
            raise BadInput(f"only {'A' if first.get('data') else 'B'} has [data]; give both the same")
        layers = {} if second.get("data") else {"layers": second.get("collect", {}).get("layers") or True}
        tables = untimed(collecting(first, inputs=True)), untimed(collecting(second, **layers))
        specs = [replace(spec, table={**_job_keys(spec), **table}) for spec, table in zip((a, b), tables, strict=True)]
        with pairing.prepared(client._connection, *specs) as (plan_a, plan_b, sources):
            plan = _joined(plan_a, plan_b, named="name" in a.table)
            points = pairing.with_same_inputs(plan.points[0], plan.points[1], sources)
            job = reruns.finish(replace(plan, points=list(points)), sources)
        side_a, side_b = reruns.sides(job)
        return _explain(reruns, side_a, side_b, options, second.get("timing"))


def of_runs(client: Client, a: str, b: str, options: Options) -> Explanation:
    with scratch.folder() as folder:
        first, second = (Side(*one_run(client, id)[1:]) for id in (a, b))
        return _explain(Reruns(client, folder, options.on_progress), first, second, options, None)


def _job_keys(spec: Spec) -> Table:
    return {key: spec.table[key] for key in ("spec_version", "name", "tags", "priority") if key in spec.table}


def _only_point(spec: Spec) -> Table:
    (_, _, table), *others = spec.points()
    if others:
        raise BadInput(
            f"{spec.origin or 'the spec'} has {len(others) + 1} cases or sweep points, and explain takes one\n"
            "Set the swept keys with --set, or `run` it with --dump-layers and explain two of its runs."
        )
    return table


def _joined(a: Plan, b: Plan, named: bool) -> Plan:
    """One job with the cases A and B."""
    plans = {"A": a, "B": b}
    name = a.name if named else f"explain {' vs '.join(dict.fromkeys([a.name, b.name]))}"[:200]
    shared = {**_job_keys(Spec(a.spec, Path())), "name": name}
    cases = [
        {
            **{key: each for key, each in plan.spec.items() if key not in _job_keys(Spec(plan.spec, Path()))},
            "case": case,
        }
        for case, plan in plans.items()
    ]
    points = [replace(plan.points[0], case=case) for case, plan in plans.items()]
    return Plan(name, points, {**shared, "case": cases}, a.tags | b.tags, a.priority)


def _explain(reruns: Reruns, a: Side, b: Side, options: Options, timing: Table | None) -> Explanation:
    connection, rules = reruns.client._connection, outputs.rules_for(a, b, {})
    if not (b.layers or b.has_samples or Tensors(b.journal, ("dump_output",))) or b.journal.find("trimmed"):
        raise BadInput(_without_dumps(reruns.client, a, b))
    if (a_model := reruns.model_of(a)) is None:
        kind = "in ORT format" if a.settings.get("model") == ORT_MODEL else f"one for {a.run.engine}"
        raise BadInput(
            f"A must be an ONNX model, whose layers are run here as the reference, and it is {kind}\n"
            "Give the ONNX file as A; or run both with --dump-layers and use `benchfleet diff`."
        )
    b_model = _to_repair(reruns, a, b, options.repair) if options.repair else None
    check = outputs.check(a, b, options.matches, rules, options.any_inputs)
    judged = sorted(outputs.conclude(check, rules, b.has_samples), key=lambda each: [False, None, True].index(each.ok))
    samples = check.worst_samples(options.worst) if b.has_samples else []

    reference, findings = Reference(a_model), []
    dumps = _dump_samples(reruns, a, b, samples, options) if samples else [(b, a.inputs or b.inputs)]
    for number, (dumped, feed) in enumerate(dumps):
        progress = _progress(connection.notify, number, len(dumps))
        findings.append(reference.examine(dumped, feed, options.matches, rules, progress))
    found = Explanation(
        id=new_id(),
        outputs_agree=judged[0].ok,
        output_error=combined([check.errors[name] for name in samples or [""]]),
        layers=[each for each in reference.layers(findings) if each.impact],
        a=a.run.id,
        b=b.run.id,
        device=b.run.device,
        reason=judged[0].reason and f"{judged[0].name}: {judged[0].reason}",
        samples=samples,
    )
    found = _with_doubts(found, findings, rules, bool(samples) or b.has_real_inputs)
    found = replace(found, notes=[*_saturation(reruns, b), *found.notes])
    _store(reruns.client, found, b.run.job)  # now, since a repair takes long and may be interrupted
    if options.repair and b_model:
        search = repair.Search(reruns, reference, a, b, dumps[0][0], findings[0], samples, options.matches, rules)
        try:
            if found.ok is not False:
                raise repair.NoRepair("the outputs do not differ")
            found = replace(found, repair=search.run(found.layers, b_model, timing, options.repair))
        except repair.NoRepair as error:
            found = replace(found, notes=[*found.notes, f"No repaired model was written: {error}."])
        _store(reruns.client, found, b.run.job)
    return found


def _without_dumps(client: Client, a: Side, b: Side) -> str:
    models = [model_of(client.job(side.run.id), side.run) or "MODEL" for side in (a, b)]
    lacks = "lost its layer dumps to `store gc`" if b.journal.find("trimmed") else "has no layer dumps"
    return (
        f"run {b.run.id[:8]} {lacks}\n"
        "Run it again with --dump-layers, or let this do so, with the flags that the runs had: "
        + shlex.join(["benchfleet", "explain", *models])
    )


def _to_repair(reruns: Reruns, a: Side, b: Side, path: Path) -> Path:
    """B's model, once all that would stop a repair has been ruled out."""
    if path.suffix.lower() != ".onnx" or path.is_dir() or not path.parent.is_dir():
        raise BadInput(
            f"cannot write {path}: the repaired model needs a name that ends in .onnx, in a folder that exists"
        )
    given = [Path(model_of(reruns.client.job(side.run.id), side.run)) for side in (a, b)]
    if path.exists() and any(each.exists() and path.samefile(each) for each in given):
        raise BadInput(f"{path} is one of the two models; give the repaired one another name")
    model = reruns.model_of(b)
    if model is None or a.run.conditions.get("model_sha256") == b.run.conditions.get("model_sha256"):
        raise BadInput(
            "a repair rewrites B's ONNX file, so B must be a quantised or fp16 ONNX model of its own\n"
            "Where the engine chooses the precision, explain without a repair, and keep the first layers in fp32 there."
        )
    return model


def _dump_samples(
    reruns: Reruns, a: Side, b: Side, samples: Sequence[str], options: Options
) -> list[tuple[Side, Feed]]:
    """A run of B for each sample, with A's inputs for it."""
    table, feeds = reruns.table_of(b), reruns.samples_of(b, samples)
    table = untimed(collecting(table, layers=table.get("collect", {}).get("layers") or True))
    if model := reruns.model_of(b):  # the file that the spec names may have changed since
        table |= {"model": str(model), "engine": b.run.engine}
    tables = {name: reruns.with_inputs(table, feeds[name]) for name in samples}
    feeds = reruns.samples_of(a, samples) if options.any_inputs else feeds
    return [(side, feeds[name]) for side, name in zip(reruns.run("dumps to explain", tables), samples, strict=True)]


def _progress(notify: Callable[[str], None], done: int, total: int) -> Callable[[float], None]:
    told = time.monotonic()

    def show(share: float) -> None:
        nonlocal told
        if time.monotonic() - told > 5:
            told = time.monotonic()
            notify(f"Finding each layer's impact: {(done + share) / total:.0%}")

    return show


def _with_doubts(found: Explanation, findings: Sequence[Finding], rules: Rules, has_real_inputs: bool) -> Explanation:
    """Says where the dumps do not show what was timed, and where else the ranking could mislead."""
    timed, notes = combined([each.timed_error for each in findings]), []
    dumped = None if findings[0].dumped_error is None else combined([each.dumped_error or 0 for each in findings])
    is_better = dumped is not None and dumped < timed / 2
    fusion = found.ok is False and is_better and all(each.right_when_dumped for each in findings)
    if dumped is None:
        notes.append("B kept no outputs while it dumped, so a fault in a fusion would be put down to the last layer.")
    elif not fusion and max(dumped, timed) > max(2 * min(dumped, timed), rules.tolerance.atol * 10):
        more = "smaller" if is_better else "larger"
        notes.append(
            f"A dump undoes fusions, and B's error is much {more} without them. The layers are those of the dump."
        )
    if max(found.output_error, timed) > max(2 * min(found.output_error, timed), rules.tolerance.atol * 10):
        notes.append("A's own run differs from its model on this machine's CPU. The layers are held against the model.")
    if rescaled := set().union(*(each.rescaled for each in findings)):
        notes.append(
            f"B scales {len(rescaled)} tensors and undoes that later, so those count with the layers that read them."
        )
    unlike = [each for each in found.layers if each.own_error > 0.5 and each.impact > 2 * max(timed, dumped or 0)]
    if len(unlike) > 1:
        notes.append(
            f"Do not trust this ranking: {len(unlike)} layers would each do far more harm than B shows, so tensors "
            f"such as {unlike[0].tensor} may hold other values in B. Explain B against the file that it was made from, "
            "or use --map."
        )
    if not has_real_inputs:
        notes.append("The inputs were generated, and noise can mislead. Give real ones with --input or [data].")
    return replace(found, fusion=fusion, dumped_error=dumped, notes=notes)


def _saturation(reruns: Reruns, b: Side) -> list[str]:
    known, precision = b.run.conditions, str(b.run.conditions.get("model_precision"))
    exposed = known.get("provider") == CPU and known.get("vnni") == "false" and "int8" in precision
    if not (exposed and (model := reruns.model_of(b)) and onnx_quantised.can_saturate(model)):
        return []
    return [
        "Saturation is a likely cause of some of B's error: it has full-range signed 8-bit weights, and ran on a CPU "
        "without VNNI, where ONNX Runtime sums their products in 16 bits. Quantise with reduce_range=True, or with "
        "unsigned weights (weight_type=QUInt8)."
    ]


def _store(client: Client, found: Explanation, job: str) -> None:
    connection = client._connection
    blob = connection.upload_bytes([json.dumps(serde.dump(found), allow_nan=False).encode()])
    connection.call(requests.SaveExplanation(found.id, job, blob), Need.MEASURE)
    connection.home.remember(found.id, connection.runs_locally)

"""Lists jobs, devices, keys, logs, models, dry runs and health checks on the terminal."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from benchfleet_protocol.util.units import format_shape

from ..results import Device, Job
from ..results.fleet import AuditEntry
from . import text as t
from .text import Lines

if TYPE_CHECKING:
    from ..results.details import RunLog
    from ..results.doctor import HealthReport
    from ..results.engines import EngineInfo
    from ..results.fleet import Key
    from ..results.jobs import DryRun
import json

from ..results.models import ModelInfo

EDITS_SHOWN = 3
LEVEL_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "failure": "red"}


def owner_text(job: Job) -> str:
    return f"{job.owner}, from {job.imported_from.host}" if job.imported_from else job.owner


def jobs_view(jobs: list[Job], is_filtered: bool) -> Lines:
    def row(job: Job) -> list[object]:
        name = job.name + "".join(f" [{alias}]" for alias in job.aliases)
        runs = f"{job.counts.get('succeeded', 0)}/{sum(job.counts.values())}"
        return [job.id[:8], name, t.state(job.outcome or job.state), runs, owner_text(job), t.timestamp(job.created_at)]

    headings = ["job", "name", "outcome", ">succeeded", "owner", ">created (UTC)"]
    if jobs:
        yield t.table(headings, map(row, jobs))
    else:
        yield "No job matches." if is_filtered else "No jobs yet. Try `benchfleet demo`."


def devices_view(devices: list[Device]) -> Lines:
    """Shows the table of devices, and under it their holds and problems."""

    def row(device: Device) -> list[object]:
        engines = [
            f"{engine} {version}" + ("" if environment == "default" else f" in {environment}")
            for engine, environments in device.engines.items()
            for environment, version in environments.items()
        ]
        engines += [f"program {name}" for name in device.programs]
        engines += [f"dataset {name}" for name in device.datasets]
        return [device.name, t.state(device.state), ", ".join(engines) or "none", t.labels(device.labels)]

    if not devices:
        yield "No agent has joined yet. `benchfleet invite --role agent` makes a token for one."
        return
    yield t.table(["device", "state", "engines", "labels"], map(row, devices))
    told = set()
    for device in devices:
        if hold := device.hold:
            details = (f" until {hold.until}" if hold.until else "") + (f": {hold.reason}" if hold.reason else "")
            yield t.text(f"{device.name} is {device.state} by {hold.by}{details}", "yellow")
        agent = device.name.partition("/")[0]
        for problem in device.problems:
            if (agent, problem) not in told:  # all of a host's devices have the same
                told.add((agent, problem))
                yield t.text(f"{device.name}: {problem}", "yellow" if problem.startswith("power: ") else "dim")


def keys_view(keys: list[Key]) -> Lines:
    def validity(key: Key) -> str:
        return f"since {key.created_at}" if key.uses is None else f"{t.count(key.uses, 'use')} until {key.expires_at}"

    if keys:
        yield t.table(["name", "role", "state", ""], [(key.name, key.role, key.state, validity(key)) for key in keys])
    else:
        yield "No keys yet. `benchfleet invite` makes an invitation."


def audit_view(entries: list[AuditEntry]) -> Lines:
    rows = [(t.timestamp(entry.at), entry.by, entry.action, entry.subject, entry.detail) for entry in entries]
    yield t.table(["UTC", "by", "action", "subject", ""], rows) if rows else "There is no such entry."


def logs_text(logs: list[RunLog]) -> str:
    lines = []
    for log in logs:
        lines += [f"== run {log.run[:8]} on {log.device}: {log.state}", log.output.rstrip() or "(no output)"]
        lines += [f"attempt {attempt}" for attempt in log.lost_attempts]
        if log.error:
            lines.append(f"{log.error.fault} fault: {log.error.message}")
    return "\n".join(lines)


def engines_view(engines: list[EngineInfo]) -> Lines:
    for engine in engines:
        yield t.text(f"{engine.name} ({engine.package})", "bold")
        if engine.problem:
            yield t.text(engine.problem, "red")
        else:
            can = {"collect.profile": "profile", "collect.layers": "layer dumps", "data": "[data]"}
            passes = ", ".join(name for key, name in can.items() if key in engine.spec_keys)
            parts = {"devices": ", ".join(engine.kinds), "files": " ".join(engine.suffixes), "passes": passes}
            yield t.text("; ".join(f"{what}: {values}" for what, values in parts.items() if values))
        if engine.options:
            rows = [(key, option["type"], _default_text(option["default"])) for key, option in engine.options.items()]
            yield t.table(["option", "type", "default"], rows)
        yield ""


def _default_text(value: object) -> str:
    return "" if value in (None, [], {}) else json.dumps(value).strip('"')


def model_view(model: ModelInfo) -> Lines:
    """Shows a model's inputs and outputs, and then its layers."""
    tensors = [
        (
            role,
            tensor.name,
            tensor.dtype if tensor.container == "tensor" else tensor.container,
            _shape_text(tensor.shape),
            tensor.scale and f"{tensor.scale:.6g}",
            tensor.zero_point,
        )
        for role, specs in (("input", model.inputs), ("output", model.outputs))
        for tensor in specs
    ]
    yield t.table(["", "name", "type", "shape", ">scale", ">zero point"], tensors)
    yield ""
    # A TIDL layer is named by its index, and has a row for each of its outputs.
    is_indexed = any(layer.group is not None for layer in model.layers)
    count = len({layer.name for layer in model.layers}) if is_indexed else len(model.layers)
    layers = [
        (
            layer.name if is_indexed else "",
            layer.output,
            layer.type,
            _shape_text(layer.shape) if layer.output else "",
            layer.dtype,
            layer.group,
            layer.scale and f"{layer.scale:.6g}",
            layer.zero_point,
        )
        for layer in model.layers
    ]
    title = f"{t.count(count, 'layer')}, by output"
    yield t.table([">index", title, "type", "shape", "values", ">group", ">scale", ">zero point"], layers)


def _shape_text(shape: list[Any] | None) -> str:
    """Formats a shape. If a dimension has a name, spaces keep the names apart."""
    if shape and any(isinstance(size, str) for size in shape):
        return " x ".join("?" if size is None else str(size) for size in shape)
    return format_shape(shape)


def dry_run_view(plan: DryRun) -> Lines:
    """Shows the runs that a spec would make, their edits to a program's template, and the time that they need."""

    def where(devices: list[str]) -> str:
        return devices[0] if len(devices) == 1 else f"any of {', '.join(devices[:6])}{', ...' if devices[6:] else ''}"

    counts = Counter((t.point(run.case, run.params), run.engine, where(run.devices)) for run in plan.runs)
    yield t.table(["point", "engine", "device", ">runs"], [(*row, count) for row, count in counts.items()])
    edits = {t.point(run.case, run.params): run.edit for run in plan.runs if run.edit}
    for point, edit in list(edits.items())[:EDITS_SHOWN]:
        yield ""
        if point:
            yield t.text(point, "bold")
        for line in edit.split("\n"):
            yield t.text(line.expandtabs(4), {"+": "green", "-": "red"}.get(line[:1], ""))
    if len(edits) > EDITS_SHOWN:
        yield f"... and the edits of {t.count(len(edits) - EDITS_SHOWN, 'more point')}, which --json has."
    devices = {device for run in plan.runs for device in run.devices}
    yield ""
    yield (
        f"{t.count(len(plan.runs), 'run')} on {t.count(len(devices), 'device')}: "
        f"about {t.duration(plan.estimate_s)}, plus transfers, loading, programs and any queue. Nothing was run."
    )


def doctor_view(health: HealthReport) -> Lines:
    for device in health.devices:
        yield t.text(device.name, "bold")
        rows = [
            (
                t.text(f"  {finding.level}", LEVEL_STYLES.get(finding.level, "")),
                finding.check,
                t.join(". ", finding.message, finding.remedy),
            )
            for finding in device.findings
        ]
        yield t.table(["", "", ""], rows)

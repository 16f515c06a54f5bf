"""Jobs, devices, keys, models and plans as terminal tables."""

from collections import Counter
from typing import Any

from benchfleet_protocol.util.units import format_shape

from ..results import Device, Job
from ..results.doctor import Finding
from . import text as t
from .text import Lines

EDITS_SHOWN = 3
LEVEL_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "failure": "red"}


def jobs_view(jobs: list[Job]) -> Lines:
    def row(job: Job) -> list[object]:
        name = job.name + "".join(f" [{alias}]" for alias in job.aliases)
        runs = f"{job.counts.get('succeeded', 0)}/{sum(job.counts.values())}"
        return [job.id[:8], name, t.state(job.state), runs, job.owner, job.created_at[:16].replace("T", " ")]

    headings = ["job", "name", "state", ">succeeded", "owner", ">created (UTC)"]
    yield t.table(headings, map(row, jobs)) if jobs else "No jobs yet. Try `benchfleet demo`."


def devices_view(devices: list[Device]) -> Lines:
    def row(device: Device) -> list[object]:
        engines = [
            f"{engine} {version}" + ("" if environment == "default" else f" in {environment}")
            for engine, environments in device.engines.items()
            for environment, version in environments.items()
        ]
        engines += [f"{what} {name}" for what in ("program", "dataset") for name in getattr(device, f"{what}s")]
        labels = " ".join(f"{key}={value}" for key, value in device.labels.items())
        return [device.name, t.state(device.state), ", ".join(engines) or "none", labels]

    if not devices:
        yield "No agent has joined yet. `benchfleet invite --role agent` makes a token for one."
        return
    yield t.table(["device", "state", "engines", "labels"], map(row, devices))
    for device in devices:
        if hold := device.hold:
            details = (f" until {hold.until}" if hold.until else "") + (f": {hold.reason}" if hold.reason else "")
            yield t.text(f"{device.name} is {device.state} by {hold.by}{details}", "yellow")
        for problem in device.problems:
            yield t.text(f"{device.name}: {problem}", "dim")


def keys_view(keys: list[dict[str, Any]]) -> Lines:
    def when(key: dict[str, Any]) -> str:
        return (
            f"{t.count(key['uses'], 'use')} until {key['expires_at']}"
            if "uses" in key
            else f"since {key['created_at']}"
        )

    rows = [(key["name"], key["role"], key["state"], when(key)) for key in keys]
    yield (
        t.table(["name", "role", "state", ""], rows)
        if keys
        else "No keys yet. `benchfleet invite` makes an invitation."
    )


def model_view(model: dict[str, list[dict[str, Any]]]) -> Lines:
    rows = [
        (
            role[:-1],
            port["name"],
            port["dtype"] if port["container"] == "tensor" else port["container"],
            _shape(port["shape"]),
        )
        for role in ("inputs", "outputs")
        for port in model[role]
    ]
    yield t.table(["", "name", "type", "shape"], rows)
    yield ""
    layers = [
        (
            layer["name"] * ("group" in layer),
            layer["output"],
            layer["type"],
            _shape(layer["shape"]) if layer["output"] else "",
            layer.get("dtype"),
            layer.get("group"),
        )
        for layer in model["layers"]
    ]
    count = len({row[0] for row in layers}) if layers and layers[0][0] else len(layers)  # one may have several outputs
    yield t.table([">index", f"{t.count(count, 'layer')}, by output", "type", "shape", "values", ">group"], layers)


def _shape(shape: list[Any] | None) -> str:
    symbolic = shape and any(isinstance(size, str) for size in shape)
    return " x ".join("?" if size is None else str(size) for size in shape or []) if symbolic else format_shape(shape)


def dry_run_view(plan: dict[str, Any]) -> Lines:
    def where(devices: list[str]) -> str:
        return devices[0] if len(devices) == 1 else f"any of {', '.join(devices[:6])}{', ...' if devices[6:] else ''}"

    rows = Counter((t.point(run["case"], run["params"]), run["engine"], where(run["devices"])) for run in plan["runs"])
    yield t.table(["point", "engine", "device", ">runs"], [(*row, runs) for row, runs in rows.items()])
    edits = {t.point(run["case"], run["params"]): run["edit"] for run in plan["runs"] if run["edit"]}
    for point, edit in list(edits.items())[:EDITS_SHOWN]:
        yield ""
        yield from [t.text(point, "bold")] if point else []
        for line in edit.split("\n"):
            yield t.text(line.expandtabs(4), {"+": "green", "-": "red"}.get(line[:1], ""))
    if len(edits) > EDITS_SHOWN:
        yield f"... and the edits of {t.count(len(edits) - EDITS_SHOWN, 'more point')}, which --json has."
    devices = {device for run in plan["runs"] for device in run["devices"]}
    yield ""
    yield (
        f"{t.count(len(plan['runs']), 'run')} on {t.count(len(devices), 'device')}: "
        f"about {t.duration(plan['estimate_s'])}, plus transfers, loading, programs and any queue. Nothing was run."
    )


def doctor_view(examined: dict[str, list[Finding]]) -> Lines:
    for device, findings in examined.items():
        yield t.text(device, "bold")
        rows = [
            (
                t.text(f"  {each.level}", LEVEL_STYLES[each.level]),
                each.check,
                ". ".join(filter(None, [each.message, each.remedy])),
            )
            for each in findings
        ]
        yield t.table(["", "", ""], rows)


def garbage_view(garbage: dict[str, Any]) -> Lines:
    what = {"dumps": "its layer dumps", "job": "the whole job"}
    rows = [(job["id"][:8], job["name"], what[job["what"]], t.size(job["bytes"])) for job in garbage["jobs"]]
    if rows:
        yield t.table(["job", "name", "what goes", ">size"], rows)
    size, files = t.size(garbage["bytes"]), t.count(garbage["blobs"], "file")
    if rows or garbage["blobs"]:
        total = f"{size} in all, with {files} that no job needs" + " (--json names them)" * bool(garbage["blobs"])
        yield f"Freed {total}." if garbage["deleted"] else f"Would delete {total}. Add --yes to do it."
    elif not garbage.get("problems"):
        yield "Nothing is old enough to collect."
    yield from map(t.text, garbage.get("problems", []))
    if unknown := garbage.get("unknown_journals"):
        yield (
            f"The index does not know {unknown:,} of the files in journals/. They are kept, and so are the models "
            "that they may need. `benchfleet store rebuild` brings their runs back."
        )


def rebuild_view(rebuilt: dict[str, Any]) -> Lines:
    if rebuilt["damaged_index"]:
        yield t.text(f"The damaged index is now {rebuilt['damaged_index']}.")
    if jobs := rebuilt["jobs"]:
        yield t.table(["job", "name", ">runs"], [(job["id"][:8], job["name"], f"{job['runs']:,}") for job in jobs])
    yield from map(t.text, rebuilt["problems"])
    if not rebuilt["journals"]:
        yield "There is no journal to add to the index."
        return
    yield (
        f"Added {t.count(rebuilt['journals'], 'journal')} to the index. Pins, keys, explanations and the runs whose "
        "journals are under 32 KiB live in store.db alone: if it was lost, only a backup has them."
    )

"""Writes the folder that `reduce` leaves: a small model, its inputs and outputs, its specs, and a bug report."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from benchfleet_protocol.messages import DeviceId

from ..analysis import conditions
from ..formats import input_files
from ..formats.exports import filling, write_arrays
from ..journal.dtypes import is_extended
from ..report.reductions import bug_report
from ..report.text import value
from ..results import Run
from ..results.reduction import Reduction
from ..spec.document import Table
from .files import writing
from .parts import MODEL_FILE, Part, Trial
from .reruns import Feed

SPECS = {"A": "reference.toml", "B": "spec.toml"}
OUTPUTS = {"A": "expected.npz", "B": "actual.npz"}
# The conditions that say nothing of a failure, or only of the whole model.
_NOT_VERSIONS = "timing", "shapes", "seed", "model_sha256", "inputs_sha256", "environment", "call", "data"


def write(folder: Path, result: Reduction, part: Part, tables: Mapping[str, Table], trial: Trial) -> None:
    """Fills a new or empty folder, wholly or not at all. `trial` is the run that confirmed the part."""
    with writing(folder), filling(folder) as draft:
        shutil.copytree(part.path.parent, draft, dirs_exist_ok=True)
        inputs = _write_inputs(part.feed, draft)
        for side, table in tables.items():
            (draft / SPECS[side]).write_text(tomli_w.dumps(_portable(table) | {"inputs": inputs}), "utf-8")
            if side in trial.sides:
                write_arrays(trial.sides[side].outputs.items(), draft / OUTPUTS[side])
        reference = versions_of(trial.runs["A"]) if "A" in tables else result.versions
        files = sorted(path.name for path in draft.iterdir())
        (draft / "report.txt").write_text(bug_report(result, reference, files), "utf-8")


def _write_inputs(feed: Feed, folder: Path) -> Table:
    """Writes the inputs, and returns the spec's table of them. A type that numpy cannot name gets a file of its own."""
    write_arrays(feed.items(), archive := folder / "inputs.npz")
    paths = {
        name: input_files.write(folder / f"input_{number}", name, values) if is_extended(values.dtype.name) else archive
        for number, (name, values) in enumerate(feed.items())
    }
    return {name: {"file": path.name} for name, path in paths.items()}


def _portable(table: Table) -> Table:
    """Returns the spec for any host. Of its device it keeps the kind, unless that is a CPU."""
    kind = DeviceId.parse(table["on"][0]).kind
    kept = {key: item for key, item in table.items() if key != "on" and item != {"profile": False}}
    return {**kept, "model": MODEL_FILE, **({} if kind == "cpu" else {"on": f"kind={kind}"})}


def versions_of(run: Run) -> dict[str, str]:
    """Returns a run's software, hardware and options, without the names and serials that tell one host from another."""
    return {
        key: value(item)
        for key, item in conditions.flat_conditions(run).items()
        if conditions.lookup(key).kind == "setting" and key.partition(".")[0] not in _NOT_VERSIONS and item != {}
    }

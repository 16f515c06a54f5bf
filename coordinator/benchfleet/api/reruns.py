"""Runs a stored run's spec again with changes, on the same device, and fetches what it ran with."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.errors import BadInput, LabError, RunFailed
from benchfleet_protocol.messages import Get
from benchfleet_protocol.requests import Plan

from ..engines import data
from ..engines.onnx_files import MODEL
from ..engines.setup import Data
from ..formats import input_files
from ..journal.readers import Tensors
from ..journal.settings import TaskSettings
from ..results import Job, Run
from ..spec import document
from ..spec.document import Table
from . import submission
from .jobs import get_job, spec_of
from .search import Search
from .tensors import Side, load_side

Feed = Mapping[str, NDArray[Any]]

_FOR_TIMING = "warmup", "duration", "iterations", "idle", "rate", "deadline", "cool_to", "cool_timeout"


def untimed(table: Table) -> Table:
    """Returns the spec of one point as one run of one inference, with no budget."""
    timing = {key: value for key, value in table.get("timing", {}).items() if key not in _FOR_TIMING}
    kept = {key: value for key, value in table.items() if key not in ("expect", "repeats")}
    return {**kept, "pick": "any", "timing": {**timing, "warmup": "0", "iterations": 1}}


def collecting(table: Table, **collect: Any) -> Table:
    return {**table, "collect": collect}


class Reruns:
    """Runs specs as the rounds of a search. Their files go in `scratch`."""

    def __init__(self, search: Search, scratch: Path) -> None:
        self.search = search
        self.connection = search.connection
        self.scratch = scratch

    def spec_of(self, run: Run) -> Table:
        """Returns the spec of the run's own sweep point, on its device."""
        job = get_job(self.connection, run.id)
        if "imported" in job.spec:
            raise BadInput(
                f"run {run.id[:8]} was imported, so it cannot be run again; give its model instead", "unsupported"
            )
        spec = document.Spec(spec_of(job, run), Path.cwd())
        swept = {key: value for key, value in run.params.items() if not (job.gate and key == "side")}
        table = next(table for case, params, table in spec.points() if (case, params) == (run.case, swept))
        return {**table, "on": [run.device]}

    def with_inputs(self, table: Table, feed: Feed) -> Table:
        """Returns the spec with these values as its inputs, and without samples."""
        folder, inputs = Path(tempfile.mkdtemp(dir=self.scratch)), {}
        for number, (name, values) in enumerate(feed.items()):
            inputs[name] = {"file": str(input_files.write(folder / str(number), name, values))}
        return {**{key: value for key, value in table.items() if key != "data"}, "inputs": inputs}

    def run(
        self, name: str, tables: Mapping[str, Table], adjust: Callable[[Plan], Plan] = lambda plan: plan
    ) -> list[Side]:
        """Runs the specs as the cases of one job. Every run must succeed."""
        return self.sides(self.attempt(name, tables, adjust))

    def attempt(
        self, name: str, tables: Mapping[str, Table], adjust: Callable[[Plan], Plan] = lambda plan: plan
    ) -> Job:
        """Runs the specs as the cases of one job, whose runs may fail."""
        spec = document.read({"name": name[:200], "case": [{**table, "case": case} for case, table in tables.items()]})
        with submission.prepared(self.connection, spec) as (plan, files):
            return self.search.run(name, adjust(plan), files)

    def sides(self, job: Job) -> list[Side]:
        for run in job.runs:
            _require_success(run)
        return [load_side(self.connection, run) for run in job.runs]

    def fetch_model(self, side: Side) -> Path | None:
        """Fetches the run's ONNX model with its weights. Returns None if it ran another kind of model."""
        attempt, folder = side.journal.attempt, self.scratch / side.run.id
        if MODEL not in attempt.files:
            return None
        for name, blob in attempt.files.items():
            if name.startswith("model/") and not (path := folder / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                get = Get("blob", blob.sha256, 0, blob.size, attempt.id)
                with path.open("wb") as file:
                    file.writelines(self.connection.download(get))
        return folder / MODEL

    def samples_of(self, side: Side, names: Sequence[str]) -> dict[str, Feed]:
        """Returns the named samples, each as a whole query with the sample in every row of the batch."""
        table, data_settings = self.spec_of(side.run), side.settings["data"]
        if data_settings["files"]:
            samples = self._from_dataset(table, names)
        else:
            ports = data_settings["ports"] or {}
            samples = data.read_samples(Data.model_validate(table["data"]), ports, names, self.scratch)
        if missing := sorted(set(names) - samples.keys()):
            raise BadInput(
                f"the sample {missing[0]} is no longer in data.files, or its agent is too old to send it", "not_found"
            )
        rows = None if data_settings["whole"] else TaskSettings.from_wire(side.settings).analysis.batch
        return {
            name: {key: np.stack([array] * rows) if rows else array for key, array in samples[name].items()}
            for name in names
        }

    def _from_dataset(self, table: Table, names: Sequence[str]) -> dict[str, dict[str, NDArray[Any]]]:
        def keeping(plan: Plan) -> Plan:
            (point,) = plan.points
            settings = {**point.task.settings, "data": {**point.task.settings["data"], "keep": list(names)}}
            return replace(plan, points=[replace(point, task=replace(point.task, settings=settings))])

        unlabelled = {key: value for key, value in table["data"].items() if key not in ("labels", "output")}
        (side,) = self.run(
            "samples to explain", {"samples": untimed(collecting({**table, "data": unlabelled}))}, keeping
        )
        samples: dict[str, dict[str, NDArray[Any]]] = {}
        for key, values in Tensors(side.journal, ("sample",)).items():
            sample, name = json.loads(key)
            samples.setdefault(sample, {})[name] = values
        return samples


def _require_success(run: Run) -> None:
    if run.state != "succeeded":
        error, which = run.error, f"the run of {run.case} ({run.id[:8]})"
        if not error:
            raise LabError(f"{which} was {run.state}")
        kind = BadInput if error.bad_input else RunFailed if error.fault == "job" else LabError
        raise kind(f"{which} failed: {error.message}")

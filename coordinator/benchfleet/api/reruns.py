"""Runs a stored run's spec again with changes, on the same device, and fetches what it ran with."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError
from benchfleet_protocol.messages import Get
from benchfleet_protocol.requests import Plan

from ..engines import data
from ..engines.onnx_source import MODEL
from ..engines.setup import Data
from ..engines.sources import FileResolver
from ..journal.readers import Tensors
from ..results import Job, Progress, Run
from ..spec import document
from ..spec.document import Table
from . import submission
from .client import Client
from .tensors import Side

Feed = Mapping[str, NDArray[Any]]

_FOR_TIMING = "warmup", "duration", "iterations", "idle", "rate", "deadline", "cool_to", "cool_timeout"


class RunFailed(BenchfleetError):
    """A run that an operation needs has failed by the job's fault."""

    exit_status = 1


def untimed(table: Table) -> Table:
    """The spec of one point as one launch of one inference, with no budget."""
    timing = {key: each for key, each in table.get("timing", {}).items() if key not in _FOR_TIMING}
    kept = {key: each for key, each in table.items() if key not in ("expect", "repeats")}
    return {**kept, "pick": "any", "timing": {**timing, "warmup": "0", "iterations": 1}}


def collecting(table: Table, **collect: Any) -> Table:
    return {**table, "collect": collect}


class Reruns:
    def __init__(self, client: Client, scratch: Path, on_progress: Callable[[Progress], None] | None) -> None:
        self.client, self.scratch, self._on_progress = client, scratch, on_progress

    def table_of(self, side: Side) -> Table:
        """The run's own point of its job's spec, on its device."""
        job, run = self.client.job(side.run.id), side.run
        if "imported" in job.spec:
            raise BadInput(f"run {run.id[:8]} was imported, so it cannot be run again; give its model instead")
        spec = document.Spec(job.spec.get(str(run.params.get("side")).lower(), job.spec), Path.cwd())
        swept = {key: each for key, each in run.params.items() if not (job.gate and key == "side")}
        table = next(table for case, params, table in spec.points() if (case, params) == (run.case, swept))
        return {**table, "on": [run.device]}

    def with_inputs(self, table: Table, feed: Feed) -> Table:
        """It then runs on these values, and on no samples."""
        folder, inputs = Path(tempfile.mkdtemp(dir=self.scratch)), {}
        for at, (name, values) in enumerate(feed.items()):
            np.save(path := folder / f"{at}.npy", values.astype(str) if values.dtype.kind == "O" else values)
            inputs[name] = {"file": str(path)}
        return {**{key: each for key, each in table.items() if key != "data"}, "inputs": inputs}

    def run(
        self, name: str, tables: Mapping[str, Table], adjust: Callable[[Plan], Plan] = lambda plan: plan
    ) -> list[Side]:
        """As the cases of one job."""
        spec = document.read({"name": name[:200], "case": [{**each, "case": case} for case, each in tables.items()]})
        with submission.prepared(self.client._connection, spec) as (plan, sources):
            return self.sides(self.finish(adjust(plan), sources))

    def finish(self, plan: Plan, sources: FileResolver) -> Job:
        """Ctrl-C cancels the job."""
        id = submission.submit(self.client._connection, plan, sources)
        try:
            return self.client.wait(id, self._on_progress)
        except KeyboardInterrupt:
            self.client.cancel(id)
            raise

    def sides(self, job: Job) -> list[Side]:
        for run in job.runs:
            _require_success(run)
        return [Side(run, self.client._result(run.id)) for run in job.runs]

    def model_of(self, side: Side) -> Path | None:
        """The run's ONNX model with its weights, from the coordinator. None if it ran another kind."""
        attempt = side.journal.entries[0].header
        files, folder = attempt.get("task", {}).get("files", {}), self.scratch / side.run.id
        if MODEL not in files:
            return None
        for name, blob in files.items():
            if name.startswith("model/") and not (path := folder / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                get = Get("blob", blob["sha256"], 0, blob["size"], attempt["attempt"])
                with path.open("wb") as file:
                    file.writelines(self.client._connection.download(get))
        return folder / MODEL

    def samples_of(self, side: Side, names: Sequence[str]) -> dict[str, Feed]:
        """Each as a whole query, with the sample in every row of the batch."""
        table, described = self.table_of(side), side.settings["data"]
        if described["files"]:
            found = self._from_dataset(table, names)
        else:
            ports = described["ports"] or {}
            found = data.read_samples(Data.model_validate(table["data"]), ports, names, self.scratch)
        for name in set(names) - found.keys():
            raise BadInput(f"the sample {name} is no longer in data.files, or its agent is too old to send it")
        rows = None if described["whole"] else side.settings["batch"]
        return {
            name: {key: np.stack([each] * rows) if rows else each for key, each in found[name].items()}
            for name in names
        }

    def _from_dataset(self, table: Table, names: Sequence[str]) -> dict[str, dict[str, NDArray[Any]]]:
        def keeping(plan: Plan) -> Plan:
            (point,) = plan.points
            settings = {**point.task.settings, "data": {**point.task.settings["data"], "keep": list(names)}}
            return replace(plan, points=[replace(point, task=replace(point.task, settings=settings))])

        unlabelled = {key: each for key, each in table["data"].items() if key not in ("labels", "output")}
        (side,) = self.run(
            "samples to explain", {"samples": untimed(collecting({**table, "data": unlabelled}))}, keeping
        )
        found: dict[str, dict[str, NDArray[Any]]] = {}
        for key, values in Tensors(side.journal, ("sample",)).items():
            sample, name = json.loads(key)
            found.setdefault(sample, {})[name] = values
        return found


def _require_success(run: Run) -> None:
    if run.state != "succeeded":
        error, told = run.error, f"the run of {run.case} ({run.id[:8]})"
        if not error:
            raise LabError(f"{told} was {run.state}")
        kind = BadInput if error.bad_input else RunFailed if error.fault == "job" else LabError
        raise kind(f"{told} failed: {error.message}")

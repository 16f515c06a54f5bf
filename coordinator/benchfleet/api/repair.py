"""Searches for the repaired model, by running each candidate on B's device."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchfleet_protocol.errors import BadInput, RunFailed

from ..analysis import diff_times, repair
from ..analysis.agreement import Rules
from ..analysis.compare import FIRST_SAMPLE_SIZE
from ..formats.exports import destination
from ..formats.onnx_repair import LayerReplacer, TensorLink
from ..journal.tensors import numpy_type
from ..results import ComparisonConfig
from ..results.comparison import CellComparison
from ..results.explanation import LayerError, Repair
from ..spec import document
from ..spec.document import Table
from . import compare, outputs, verdicts
from .attribution import DumpAnalysis, Reference, combined
from .reruns import Reruns, collecting, untimed
from .tensors import Matches, Side

PROFILE = {"warmup": "100ms", "iterations": 20}
LATENCY = {"warmup": "100ms", "duration": "300ms"}  # unless the spec says how long to measure


class NoRepair(Exception):
    """No repaired model can be made. The message says why."""


@dataclass
class Repairer:
    """The search for a repair. `dumped` is a run of B with a dump, and `analysis` is what that dump showed."""

    reruns: Reruns
    reference: Reference
    a: Side
    b: Side
    dumped: Side
    analysis: DumpAnalysis
    samples: Sequence[str]
    matches: Matches
    rules: Rules

    def __post_init__(self) -> None:
        self._errors: dict[frozenset[str], float | None] = {}  # of each candidate whose outputs agree
        self._segments = {segment.tensor: segment for segment in self.analysis.segments}

    def run(self, layers: Sequence[LayerError], b_model: Path, timing: Table | None, path: Path) -> Repair:
        model, table = self.reference.model, self.reruns.spec_of(self.b.run)
        self._table = table if self.b.has_samples else self.reruns.with_inputs(table, self.b.inputs)
        self._surgery = LayerReplacer(model.path, b_model, self._links())
        self._draft = self.reruns.scratch / "repaired" / path.name
        self._draft.parent.mkdir()
        if (
            not layers
            or (tensors := repair.fewest(self._order(layers, b_model), layers[0].tensor, self._agrees)) is None
        ):
            raise NoRepair(
                "the outputs differ even with all of A's layers that have an impact, so the fault is elsewhere"
            )

        self._write(tensors)
        cell = self._latency(b_model, timing or table.get("timing", {}))
        files = sorted(self._draft.parent.iterdir(), reverse=True)  # the weights before the model that names them
        for file in files:
            with file.open("rb") as source, destination(path.with_name(file.name)) as copy:
                shutil.copyfileobj(source, copy)
        restored = [layer for layer in self.reference.layers([self.analysis]) if layer.tensor in tensors]
        return Repair(
            file=str(path),
            nodes=list(dict.fromkeys(node for layer in restored for node in layer.nodes)),
            output_error=self._errors[tensors] or 0.0,
            latency_ratio=cell.ratio,
            low=cell.low,
            high=cell.high,
            latency_ms=cell.b,
            layers=[layer.name for layer in restored],
            size_bytes=sum(file.stat().st_size for file in files),
        )

    def _links(self) -> dict[str, TensorLink]:
        b, types = self.dumped, self.reference.types
        names = {name: self.analysis.matches[name].name for name in self._segments}
        headers = {name: b.tensors.describe(other) for name, other in names.items()}
        headers |= {name: b.inputs.describe(other) for name, other in self.reference.input_names(b.inputs).items()}
        return {
            name: TensorLink(
                header["name"], numpy_type(header["dtype"]), types[name], b.links.scales.get(header["name"])
            )
            for name, header in headers.items()
        }

    def _order(self, layers: Sequence[LayerError], b_model: Path) -> list[str]:
        links, readers = self._links(), defaultdict(list)
        for segment in self._segments.values():
            for name in segment.inputs:
                readers[name].append(segment.tensor)
        added = self._added_ms(b_model)
        # A reader of a dequantised tensor cannot run in integers once that is gone.
        seen = set(self.dumped.links.seen_as.values())
        costs = {
            name: added[name] + sum(added[reader] for reader in readers[name] if links[name].name in seen)
            for name in added
        }
        narrow = {name: readers[name] for name, link in links.items() if link.dtype.itemsize < link.a_dtype.itemsize}
        return repair.ranked({layer.tensor: layer.impact for layer in layers}, costs, narrow)

    def _added_ms(self, b_model: Path) -> dict[str, float]:
        """Returns the time that each layer adds in float, from a profile of each model on B's device and engine.

        If A cannot run there, all layers cost the same.
        """
        model, table = self.reference.model, untimed(collecting(self.reruns.spec_of(self.b.run), profile=True))
        table["timing"] |= PROFILE
        feed = {name: self.dumped.inputs[key] for name, key in self.reference.input_names(self.dumped.inputs).items()}
        options = {key: value for key, value in table.get("options", {}).items() if key != "precision"}
        feed_a = {name: values.astype(self.reference.types[name]) for name, values in feed.items()}
        tables = {
            "A": self.reruns.with_inputs({**table, "model": str(model.path), "options": options, "dims": {}}, feed_a),
            "B": self.reruns.with_inputs({**table, "model": str(b_model)}, self.dumped.inputs),
        }
        rows = []
        with contextlib.suppress(RunFailed, BadInput):
            rows = diff_times.compare(*(side.run.profile or [] for side in self.reruns.run("times to repair", tables)))
        if not rows:
            self.reruns.connection.notify("A could not be profiled on B's device, so layers go by impact alone.")
        nodes = {name: [model.steps[index].name for index in segment.steps] for name, segment in self._segments.items()}
        return repair.added_ms(nodes, rows)

    def _write(self, tensors: frozenset[str]) -> None:
        self._surgery.write([segment for name, segment in self._segments.items() if name in tensors], self._draft)

    def _agrees(self, tensors: frozenset[str]) -> bool:
        if tensors not in self._errors:
            self._write(tensors)
            table = untimed(collecting({**self._table, "model": str(self._draft), "engine": self.b.run.engine}))
            try:
                (side,) = self.reruns.run(f"repair of {len(tensors)} layers", {"the repaired model": table})
            except RunFailed as error:
                raise NoRepair(str(error)) from None
            check = outputs.check(self.a, side, self.matches, self.rules, any_inputs=True)  # they are B's
            error_now = combined([check.errors[name] for name in self.samples or [""]])
            self._errors[tensors] = error_now if all(output.ok for output in check.conclude()) else None
        return self._errors[tensors] is not None

    def _latency(self, b_model: Path, timing: Table) -> CellComparison:
        """Compares the repaired model's latency with B's, in pairs."""
        is_users = timing.keys() & {"duration", "iterations"} and timing != untimed({"timing": timing})["timing"]
        timing = (
            timing if is_users else {**{key: value for key, value in timing.items() if key != "iterations"}, **LATENCY}
        )
        table = {**untimed(collecting(self._table)), "timing": timing, "engine": self.b.run.engine, "name": "repaired"}
        table = self.reruns.with_inputs(table, self.dumped.inputs)
        specs = [document.read({**table, "model": str(model)}) for model in (b_model, self._draft)]
        connection = self.reruns.connection
        with compare.prepared(connection, specs[0], specs[1], ComparisonConfig(pairs=FIRST_SAMPLE_SIZE)) as (
            plan,
            files,
        ):
            job = self.reruns.search.run("the repaired model's latency against B's", plan, files)
        return verdicts.paired_verdict(connection, job).cells[0]

"""Searches for the repaired model, by running each candidate on B's device."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from ..analysis import diff_times, repair
from ..analysis.agreement import Rules
from ..analysis.compare import FIRST_LOOK
from ..formats.exports import destination
from ..formats.onnx_repair import Link, Surgery
from ..journal.tensors import numpy_type
from ..results import ComparisonConfig
from ..results.comparison import CellComparison
from ..results.explanation import LayerError, Repair
from ..spec import document
from ..spec.document import Table
from . import compare, outputs
from .attribution import Finding, Reference, combined
from .reruns import Reruns, RunFailed, collecting, untimed
from .tensors import Matches, Side

PROFILE = {"warmup": "100ms", "iterations": 20}
LATENCY = {"warmup": "100ms", "duration": "300ms"}  # unless the spec says how long to measure


class NoRepair(Exception):
    """Its message says why."""


@dataclass
class Search:
    """`dumped` is a run of B with a dump, and `finding` what that showed. The errors are those of the `samples`."""

    reruns: Reruns
    reference: Reference
    a: Side
    b: Side
    dumped: Side
    finding: Finding
    samples: Sequence[str]
    matches: Matches
    rules: Rules

    def __post_init__(self) -> None:
        self._errors: dict[frozenset[str], float | None] = {}  # of each candidate whose outputs agree
        self._segments = {each.tensor: each for each in self.finding.segments}

    def run(self, layers: Sequence[LayerError], b_model: Path, timing: Table | None, path: Path) -> Repair:
        model, table = self.reference.model, self.reruns.table_of(self.b)
        self._table = table if self.b.has_samples else self.reruns.with_inputs(table, self.b.inputs)
        self._surgery = Surgery(model.path, b_model, self._links())
        self._draft = self.reruns.scratch / "repaired" / path.name
        self._draft.parent.mkdir()
        if (
            not layers
            or (chosen := repair.fewest(self._order(layers, b_model), layers[0].tensor, self._agrees)) is None
        ):
            raise NoRepair(
                "the outputs differ even with all of A's layers that have an impact, so the fault is elsewhere"
            )

        self._write(chosen)
        cell = self._latency(b_model, timing or table.get("timing", {}))
        files = sorted(self._draft.parent.iterdir(), reverse=True)  # the weights before the model that names them
        for file in files:
            with file.open("rb") as source, destination(path.with_name(file.name)) as copy:
                shutil.copyfileobj(source, copy)
        own = [each for each in self.reference.layers([self.finding]) if each.tensor in chosen]
        nodes = list(dict.fromkeys(node for each in own for node in each.nodes))
        times, size = (cell.ratio, cell.low, cell.high, cell.b), sum(file.stat().st_size for file in files)
        return Repair(str(path), nodes, self._errors[chosen] or 0.0, *times, [each.name for each in own], size)

    def _links(self) -> dict[str, Link]:
        b, types = self.dumped, self.reference.types
        names = {name: self.finding.matches[name].name for name in self._segments}
        found = {name: b.tensors.describe(other) for name, other in names.items()}
        found |= {name: b.inputs.describe(other) for name, other in self.reference.input_names(b.inputs).items()}
        return {
            name: Link(each["name"], numpy_type(each["dtype"]), types[name], b.links.scales.get(each["name"]))
            for name, each in found.items()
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
            name: added[name] + sum(added[each] for each in readers[name] if links[name].name in seen) for name in added
        }
        narrow = {name: readers[name] for name, link in links.items() if link.dtype.itemsize < link.a_dtype.itemsize}
        return repair.ranked({each.tensor: each.impact for each in layers}, costs, narrow)

    def _added_ms(self, b_model: Path) -> dict[str, float]:
        """From a profile of each model on B's device and engine. If A cannot run there, all layers cost the same."""
        model, table = self.reference.model, untimed(collecting(self.reruns.table_of(self.b), profile=True))
        table["timing"] |= PROFILE
        feed = {name: self.dumped.inputs[key] for name, key in self.reference.input_names(self.dumped.inputs).items()}
        options = {key: each for key, each in table.get("options", {}).items() if key != "precision"}
        own = {name: values.astype(self.reference.types[name]) for name, values in feed.items()}
        tables = {
            "A": self.reruns.with_inputs({**table, "model": str(model.path), "options": options, "dims": {}}, own),
            "B": self.reruns.with_inputs({**table, "model": str(b_model)}, self.dumped.inputs),
        }
        rows = []
        with contextlib.suppress(RunFailed, BadInput):
            rows = diff_times.compare(*(side.run.profile or [] for side in self.reruns.run("times to repair", tables)))
        if not rows:
            self.reruns.client._connection.notify(
                "A could not be profiled on B's device, so layers go by impact alone."
            )
        nodes = {name: [model.steps[at].name for at in each.steps] for name, each in self._segments.items()}
        return repair.added_ms(nodes, rows)

    def _write(self, chosen: frozenset[str]) -> None:
        self._surgery.write([each for name, each in self._segments.items() if name in chosen], self._draft)

    def _agrees(self, chosen: frozenset[str]) -> bool:
        if chosen not in self._errors:
            self._write(chosen)
            table = untimed(collecting({**self._table, "model": str(self._draft), "engine": self.b.run.engine}))
            try:
                (side,) = self.reruns.run(f"repair of {len(chosen)} layers", {"the repaired model": table})
            except RunFailed as error:
                raise NoRepair(str(error)) from None
            check = outputs.check(self.a, side, self.matches, self.rules, any_inputs=True)  # they are B's
            error_now = combined([check.errors[name] for name in self.samples or [""]])
            self._errors[chosen] = error_now if all(each.ok for each in check.conclude()) else None
        return self._errors[chosen] is not None

    def _latency(self, b_model: Path, timing: Table) -> CellComparison:
        """Against B, in pairs."""
        is_own = timing.keys() & {"duration", "iterations"} and timing != untimed({"timing": timing})["timing"]
        timing = timing if is_own else {**{key: each for key, each in timing.items() if key != "iterations"}, **LATENCY}
        table = {**untimed(collecting(self._table)), "timing": timing, "engine": self.b.run.engine, "name": "repaired"}
        table = self.reruns.with_inputs(table, self.dumped.inputs)
        specs = [document.read({**table, "model": str(each)}) for each in (b_model, self._draft)]
        client = self.reruns.client
        with compare.prepared(
            client._connection, specs[0], specs[1], ComparisonConfig(pairs=FIRST_LOOK), False, False
        ) as prepared:
            job = self.reruns.finish(*prepared)
        return compare.of_job(client, job).cells[0]

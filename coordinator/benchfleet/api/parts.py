"""Runs parts of a failing model, and tells whether each shows the same failure."""

import tempfile
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from benchfleet_protocol.util import scratch
from benchfleet_runner.wildcards import matching

from ..analysis import diff_values, reduce
from ..analysis.agreement import Rules
from ..analysis.reduce import Nodes
from ..formats.onnx_parts import SplittableModel
from ..report.text import count
from ..results import Job, Run
from ..spec.document import Table
from ..transport.connection import Connection
from . import outputs
from .reruns import Feed, Reruns
from .search import job_fault
from .tensors import Side, load_side

MODEL_FILE = "model.onnx"
# The options whose keys are names in the model.
_BY_INPUT = "min_shapes", "opt_shapes", "max_shapes", "calibration_shapes"
_BY_LAYER = "layer_precisions", "layer_output_types", "layer_devices"


@dataclass(frozen=True)
class Part:
    """Some of a model's nodes as a file, in a folder of its own, with the values of its inputs."""

    nodes: Nodes
    path: Path
    feed: Feed


@dataclass(frozen=True)
class Trial:
    """The runs of one model, by case. `sides` has those that succeeded, and `faults` the errors of the others."""

    runs: dict[str, Run]
    sides: dict[str, Side]
    faults: dict[str, str]

    @staticmethod
    def of(connection: Connection, job: Job) -> "Trial":
        runs = {run.case or "B": run for run in job.runs}
        faults = {case: fault for case, run in runs.items() if (fault := job_fault(run))}
        return Trial(runs, {case: load_side(connection, runs[case]) for case in runs if case not in faults}, faults)


@dataclass(frozen=True)
class WrongOutput:
    error: float  # relative L2
    reason: str


def wrong_outputs(a: Side, b: Side, rules: Rules) -> dict[str, WrongOutput]:
    """Returns the outputs that fail the output check. Both sides were given the same inputs."""
    first, second = outputs.paired(a, b, a.outputs, b.outputs, {})
    return {
        name: WrongOutput(diff_values.relative_error(first[name], second[name]), output.reason or "")
        for output in outputs.check(a, b, {}, rules, any_inputs=True).conclude()
        if output.ok is False and (name := output.name)
    }


class PartChecker:
    """Checks sets of a model's nodes against the failure of the `whole`.

    `tables` has the spec of B, and before it that of A if A works. The values at a cut are those that A computed on its
    device, or without A those that B computed before its failure.
    """

    def __init__(
        self, reruns: Reruns, model: SplittableModel, tables: Mapping[str, Table], feed: Feed, whole: Trial
    ) -> None:
        self._reruns, self.model, self.tables = reruns, model, tables
        self._source = next(iter(tables))
        self._values: ChainMap[str, Any] = ChainMap(dict(feed))
        self._learn(whole)
        self.checks = 1  # the whole model's
        self._names = model.given_names()
        self._words = reduce.words_of(whole.faults["B"], self._names) if "B" in whole.faults else None
        if self._words is None:
            self.rules = outputs.rules_for(whole.sides["A"], whole.sides["B"], {})
            wrong = wrong_outputs(whole.sides["A"], whole.sides["B"], self.rules)
            self._wrong = set(wrong)
            self._error = max((output.error for output in wrong.values()), default=0.0)

    def check(self, nodes: Nodes) -> Nodes | None:
        part = self.write(nodes)
        wrong = self.judge(self.run(f"{len(part.nodes)} of {count(len(self.model.nodes), 'node')}", part))
        scratch.remove(part.path.parent)
        self._reruns.connection.notify(f"  {'does not show' if wrong is None else 'shows'} the failure")
        return wrong

    def errors_of(self, nodes: Nodes) -> dict[int, float]:
        """Runs some nodes, and returns the errors of the whole model's outputs among them."""
        part = self.write(nodes)
        trial = self.run("the rest of the model", part)
        scratch.remove(part.path.parent)
        return {} if trial.faults else self.output_errors(trial)

    def output_errors(self, trial: Trial) -> dict[int, float]:
        """Returns the error of each node that gives a wrong output of the whole model."""
        wrong = wrong_outputs(trial.sides["A"], trial.sides["B"], self.rules)
        names = sorted(wrong.keys() & self._wrong & self.model.writers.keys(), key=lambda name: wrong[name].error)
        return {self.model.writers[name]: wrong[name].error for name in names}

    def judge(self, trial: Trial) -> Nodes | None:
        """Returns None if a trial does not show the failure, and else the nodes whose outputs are wrong."""
        if "A" in trial.faults:  # then the part is at fault, and not B
            return None
        fault = trial.faults.get("B")
        if self._words is not None:
            return frozenset() if fault and reduce.words_of(fault, self._names) <= self._words else None
        wrong = {} if fault else wrong_outputs(trial.sides["A"], trial.sides["B"], self.rules)
        names = reduce.alike_errors({name: output.error for name, output in wrong.items()}, self._error)
        return frozenset(self.model.writers[name] for name in names if name in self.model.writers) if names else None

    def write(self, nodes: Nodes, standalone: bool = False) -> Part:
        """Writes these nodes, with those that compute any tensor whose values cannot be had."""
        can_run = True  # the nodes before the cut
        while missing := self._missing(nodes := self.model.with_containers_inside(nodes)):
            can_run = can_run and self._fetch(frozenset(reduce.ancestors(self.model.parents, missing)), nodes)
            nodes |= self._missing(nodes)
        path = self._new_path()
        return Part(nodes, path, self.model.write(nodes, self._values, path, standalone))

    def _fetch(self, upstream: Nodes, nodes: Nodes) -> bool:
        """Runs the nodes before a cut, to learn the values there. Returns whether they ran."""
        path, wanted = self._new_path(), self.model.cut_tensors(nodes)
        part = Part(upstream, path, self.model.write(upstream, self._values, path, outputs=wanted))
        trial = self._run("the values at a cut", part, {self._source: self._source})
        scratch.remove(path.parent)
        return not trial.faults

    def write_trivial(self) -> Part:
        self.model.write_trivial(path := self._new_path())
        return Part(frozenset(), path, {})

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._reruns.scratch), MODEL_FILE)

    def _missing(self, nodes: Nodes) -> Nodes:
        """Returns the writers of the tensors that enter these nodes with unknown values."""
        return frozenset(self.model.writers[name] for name in self.model.cut_tensors(nodes) if name not in self._values)

    def run(self, title: str, part: Part, a_twice: bool = False) -> Trial:
        """Makes one check, by running a part on each side."""
        self.checks += 1
        return self._run(title, part, {side: side for side in self.tables} | ({"A again": "A"} if a_twice else {}))

    def _run(self, title: str, part: Part, sides: Mapping[str, str]) -> Trial:
        inputs = self._reruns.with_inputs({}, part.feed)["inputs"]
        cases = {case: self.table_of(side, part) | {"inputs": inputs} for case, side in sides.items()}
        self._learn(trial := Trial.of(self._reruns.connection, self._reruns.attempt(f"reduce: {title}", cases)))
        return trial

    def table_of(self, side: str, part: Part) -> Table:
        """Returns a side's spec for a part, without inputs, and without what names something that the part lacks."""
        table = {key: value for key, value in self.tables[side].items() if key not in ("dims", "data", "inputs")}
        options = dict(table.pop("options", {}))
        for keys, names in (_BY_INPUT, part.feed), (_BY_LAYER, [self.model.names[node] for node in part.nodes]):
            options |= {key: _naming(options[key], names) for key in options.keys() & keys}
        options = {key: value for key, value in options.items() if value != {}}
        return {**table, "model": str(part.path), **({"options": options} if options else {})}

    def _learn(self, trial: Trial) -> None:
        if source := trial.sides.get(self._source):
            self._values.maps.append(cast(Any, source.outputs))


def _naming(table: Table, names: Collection[str]) -> Table:
    return {pattern: value for pattern, value in table.items() if any(matching(name, [pattern]) for name in names)}

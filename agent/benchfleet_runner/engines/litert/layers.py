"""Turns the profiler's events into a time for each layer, under the model's own names."""

from __future__ import annotations

from typing import NamedTuple

from ...profiling import Layer
from .kernels import WITHOUT_XNNPACK, Group, Partition
from .placement import Placement
from .profiler import Event, cannot_profile


class _Row(NamedTuple):
    name: str
    type: str
    nodes: list[str]
    events: list[int]


class LayerReader:
    """Names the events of each inference. It raises unless they show the placement that was timed."""

    def __init__(self, placement: Placement, names: list[str | None]) -> None:
        """`names` has each operator's, or None for one that only unpacks weights."""
        self._placement, self._names = placement, names
        self._kinds: list[tuple[str, bool, int]] | None = None
        self._rows: list[_Row] = []

    def layers(self, events: list[Event]) -> list[Layer]:
        kinds = [(event.name, event.is_xnnpack, event.place) for event in events]
        if kinds != self._kinds:
            self._kinds, self._rows = kinds, self._match(events)
        return [Layer(row.name, sum(events[at].ns for at in row.events), row.type, row.nodes) for row in self._rows]

    def _match(self, events: list[Event]) -> list[_Row]:
        placement = self._placement
        own = {at: event.place for at, event in enumerate(events) if not event.is_xnnpack}
        runs: list[list[int]] = []  # the events of each partition, whose kernels count from 0
        for at, event in enumerate(events):
            if event.is_xnnpack:
                if not (runs and event.place):
                    runs.append([])
                runs[-1].append(at)
        ran = set(own.values())
        is_known = all(place < len(self._names) for place in ran)
        if not is_known or ran & placement.used != placement.builtin or len(runs) != len(placement.xnnpack):
            why = "LiteRT's profiler does not run the operators as its interpreter did"
            raise cannot_profile(why, WITHOUT_XNNPACK) if placement.xnnpack else cannot_profile(why)
        rows = [self._row(Group([place]), [at], events) for at, place in own.items() if self._names[place]]
        for operators, run in zip(placement.xnnpack, runs):
            groups = Partition(placement, operators, [events[at].name for at in run]).groups()
            rows += [self._row(group, [run[kernel] for kernel in group.kernels], events) for group in groups]
        return sorted(rows, key=lambda row: min(row.events))

    def _row(self, group: Group, places: list[int], events: list[Event]) -> _Row:
        if not group.operators:  # XNNPACK added these kernels
            kind = "+".join(dict.fromkeys(events[at].name.partition(" (")[0] for at in places))
            return _Row(f"XNNPACK's {kind}", kind, [], places)
        name = " + ".join(str(self._names[at]) for at in group.operators)
        kind = "+".join(dict.fromkeys(self._placement.operators[at].type for at in group.operators))
        return _Row(name, kind, [str(self._names[at]) for at in sorted(group.operators + group.fused)], places)

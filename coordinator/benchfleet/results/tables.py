"""The tidy tables of a job's runs. DataFrames, CSV and Parquet are all made of these rows."""

import json
from collections.abc import Callable, Iterator
from typing import Literal

from .base import Row
from .runs import Run, run_row

TableName = Literal["runs", "attributes", "metrics", "checks", "layers"]
Tags = dict[str, str]


def _runs(run: Run, tags: Tags) -> Iterator[Row]:
    yield run_row(run)


def _attributes(run: Run, tags: Tags) -> Iterator[Row]:
    for kind, table in ("param", run.params), ("label", run.labels), ("tag", tags), ("condition", run.conditions):
        for name, value in table.items():
            text = value if isinstance(value, str) else json.dumps(value)
            number = float(value) if type(value) in (int, float) else None
            yield {"run": run.id, "kind": kind, "name": name, "value": text, "number": number}


def _metrics(run: Run, tags: Tags) -> Iterator[Row]:
    for name, metric in run.metrics.items():
        yield {"run": run.id, "name": name, "value": metric.value, "unit": metric.unit, "better": metric.better}


def _checks(run: Run, tags: Tags) -> Iterator[Row]:
    for check in run.checks:
        budget = {"metric": check.metric, "bound": check.bound, "threshold": check.limit}
        yield {"run": run.id, **budget, "value": check.value, "ok": check.ok}


def _layers(run: Run, tags: Tags) -> Iterator[Row]:
    for position, layer in enumerate(run.profile or []):
        times = {"mean_ms": layer.mean_ms, "median_ms": layer.median_ms, "percent": layer.percent}
        yield {"run": run.id, "position": position, "name": layer.name, "type": layer.type, **times}


# Each gives the rows of one run, whose job has these tags.
TABLES: dict[TableName, Callable[[Run, Tags], Iterator[Row]]] = {
    "runs": _runs,
    "attributes": _attributes,
    "metrics": _metrics,
    "checks": _checks,
    "layers": _layers,
}


# For a table without rows. `runs` always has some.
COLUMNS: dict[TableName, tuple[str, ...]] = {
    "attributes": ("run", "kind", "name", "value", "number"),
    "metrics": ("run", "name", "value", "unit", "better"),
    "checks": ("run", "metric", "bound", "threshold", "value", "ok"),
    "layers": ("run", "position", "name", "type", "mean_ms", "median_ms", "percent"),
}

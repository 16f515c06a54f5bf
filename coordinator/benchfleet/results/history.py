"""How the jobs of one name have fared over time."""

from dataclasses import dataclass
from typing import Any

from .base import Result, Row, flat_rows, point_columns
from .conditions import Difference


@dataclass(frozen=True)
class HistoryEntry:
    """One job in a series. Its runs share that day's conditions, so together they give one value."""

    job: str
    created_at: str
    value: float
    runs: int
    tags: dict[str, str]


@dataclass(frozen=True)
class Step:
    """A change point. `job` is the first at the new level, and a `ratio` above 1 is worse."""

    job: str
    previous: str
    created_at: str
    ratio: float
    confirmed: bool  # each level has two jobs or more
    changes: list[Difference]


@dataclass(frozen=True)
class Series:
    """The time series of one class of device at one sweep point."""

    device_class: str
    case: str | None
    params: dict[str, Any]
    unit: str
    entries: list[HistoryEntry]
    steps: list[Step]


@dataclass(frozen=True, repr=False)
class History(Result):
    """Time series with their change points, with a row for each job of each. It gives no verdict, so it is ok."""

    name: str
    metric: str
    margin: float
    series: list[Series]

    _repr_fields = "name", "metric", "series"

    def _rows(self) -> list[Row]:
        rows = []
        for series in self.series:
            about = {"device_class": series.device_class, **point_columns(series.case, series.params)}
            steps = {step.job: step.ratio for step in series.steps}
            for row in flat_rows(series.entries):
                rows.append({**about, **row, "unit": series.unit, "step_ratio": steps.get(row["job"])})
        return rows

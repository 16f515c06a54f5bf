"""The types of a task's settings. On the wire and in a journal they are one flat map, which old runners read."""

from dataclasses import dataclass, field, fields
from typing import Any

from benchfleet_protocol import serde

from ..results import RunWarning

_OPTIONAL = serde.key(omit_none=True)


@dataclass(frozen=True)
class TimingSettings:
    """How long the timing loop runs. All are 0 for a program, which has no loop of ours."""

    warmup_s: float = 0
    duration_s: float = 0
    iterations: int = 0
    idle_s: float = 0
    rate: float | None = field(default=None, metadata=_OPTIONAL)  # queries a second, in a fixed-rate run
    deadline_s: float | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True)
class CollectSettings:
    """What the runner records besides times and outputs."""

    profile: bool = False
    keep_inputs: bool = False


@dataclass(frozen=True)
class AnalysisSettings:
    """What the coordinator needs to turn the journal into a result."""

    batch: int | None = None
    # Each has a `metric`, a `bound` (min or max) and a `limit`.
    budgets: list[dict[str, Any]] = field(default_factory=list, metadata=serde.key("expect"))
    unstable_above: float | None = None
    warnings: list[RunWarning] = field(default_factory=list)
    conditions: dict[str, Any] = field(default_factory=dict)
    # The values that a health check's outputs must have.
    known_outputs: dict[str, Any] | None = field(default=None, metadata=serde.key("expected", omit_none=True))
    # The names or patterns of its metrics, unless they are the usual ones; and for a program, the one to compare.
    metrics: list[str] | None = field(default=None, metadata=_OPTIONAL)
    primary_metric: str | None = field(default=None, metadata=serde.key("lead", omit_none=True))
    pilot: bool | None = field(default=None, metadata=_OPTIONAL)  # whether it only serves to choose a length


_CORE_KEYS = {"seed", "timing", *map(serde.key_of, fields(CollectSettings) + fields(AnalysisSettings))}


@dataclass(frozen=True)
class TaskSettings:
    """`Task.settings` in its parts. `engine` has all other keys: what the engine prepared for its runner."""

    seed: int
    timing: TimingSettings
    collect: CollectSettings
    analysis: AnalysisSettings
    engine: dict[str, Any]

    @staticmethod
    def from_wire(settings: dict[str, Any]) -> "TaskSettings":
        """Splits the flat map. A key that is missing takes its default."""
        return TaskSettings(
            seed=settings.get("seed", 0),
            timing=serde.load(TimingSettings, settings.get("timing", {})),
            collect=serde.load(CollectSettings, settings),
            analysis=serde.load(AnalysisSettings, settings),
            engine={key: value for key, value in settings.items() if key not in _CORE_KEYS},
        )

    def to_wire(self) -> dict[str, Any]:
        core = {"seed": self.seed, "timing": serde.dump(self.timing)}
        return {**self.engine, **core, **serde.dump(self.collect), **serde.dump(self.analysis)}

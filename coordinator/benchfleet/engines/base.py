"""What an engine is given and what it must provide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.units import parse_duration, parse_percent, parse_shape, parse_with_unit

from ..results import RunResult, RunWarning
from .sources import FileResolver

Seconds = Annotated[float, BeforeValidator(parse_duration)]
Count = Annotated[int, Field(ge=1, lt=2**53)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _as_name(value: object) -> object:
    """Older exporters number their tensors. A fraction is no name, since 1.10 would come back as 1.1."""
    return str(value) if type(value) is int else value


def _as_names(value: object) -> object:
    return [_as_name(each) for each in value] if isinstance(value, list) else _listed(_as_name(value))


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lowered)  # for a word from a fixed list
Text = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Name = Annotated[str, BeforeValidator(_as_name)]  # of a tensor
Names = Annotated[list[str], BeforeValidator(_as_names)]
Shape = Annotated[list[int], BeforeValidator(parse_shape)]
Threads = Annotated[int, Field(ge=1, le=1024)]
BackEnd = Annotated[Literal["cuda-bindings", "pycuda"], ANY_CASE]


METRICS = """
    load_s build_s peak_memory_mib peak_gpu_memory_mib context_memory_mib engine_size_mib power_w ddr_*_mb
    energy_per_inference_mj top1_percent top5_percent profile_latency_ms profile_unaccounted_ms ti_latency_ms
""".split()  # noqa: SIM905


class SpecModel(BaseModel):
    """A table in a spec. An unknown key is an error, and so is `true` for a number."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


def _rate(value: object) -> float:
    return parse_with_unit(value, "/s|hz|fps|qps", "queries a second, such as 30 or 30/s")


def _celsius(value: object) -> float:
    return parse_with_unit(value, "°? ?c", "degrees Celsius, such as 45")


Percent = Annotated[float, BeforeValidator(parse_percent), Field(le=100)]


class Timing(SpecModel):
    warmup: Seconds = 0.2
    duration: Annotated[Seconds, Field(gt=0)] | None = None
    iterations: Count | None = None
    idle: Seconds = 0.0
    rate: Annotated[float, BeforeValidator(_rate), Field(gt=0, le=1e6)] | None = None
    deadline: Annotated[Seconds, Field(gt=0)] | None = None
    cool_to: Annotated[float, BeforeValidator(_celsius), Field(le=150)] | None = None
    cool_timeout: Seconds = 600.0
    streams: Annotated[int, Field(ge=1, le=64)] = 1
    in_flight: Annotated[int, Field(ge=1, le=2)] = 2
    transfers: bool = True
    cuda_graph: bool = False
    spin_wait: bool = False
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    build_timeout: Annotated[Seconds, Field(gt=0)] | None = None
    unstable_above: Annotated[float, BeforeValidator(parse_percent)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Timing":
        if self.rate and (
            self.idle or self.streams > 1 or ("in_flight" in self.model_fields_set and self.in_flight > 1)
        ):
            raise ValueError("with a rate, a GPU takes one query at a time and there is no idle; drop one or the other")
        for key, needs in ("deadline", "rate"), ("cool_timeout", "cool_to"):
            if key in self.model_fields_set and getattr(self, needs) is None:
                raise ValueError(f"{key} would have no effect without timing.{needs}")
        return self

    def effective(self) -> dict[str, Any]:
        """`iterations` alone means exactly that many, `duration` alone that long, and both mean both."""
        unset = self.duration is None and self.iterations is None
        duration, iterations = (3.0, 10) if unset else (self.duration or 0.0, self.iterations or 1)
        paced = {"rate": self.rate, "deadline_s": self.deadline or 1 / self.rate} if self.rate else {}
        return {"warmup_s": self.warmup, "duration_s": duration, "iterations": iterations, "idle_s": self.idle, **paced}

    def cuda(self, driver: str | None = None) -> dict[str, Any]:
        if driver == "pycuda" and self.cuda_graph:
            raise BadInput("timing.cuda_graph needs options.driver = cuda-bindings: PyCUDA has no CUDA graphs")
        chosen = {key: getattr(self, key) for key in ("streams", "in_flight", "transfers", "cuda_graph", "spin_wait")}
        return {**chosen, "in_flight": 1} if self.rate else chosen

    def needs_cuda(self) -> list[str]:
        """The keys that are set, and that only the CUDA loop heeds."""
        return [key for key in self.cuda() if getattr(self, key) != Timing.model_fields[key].default]


class Input(SpecModel):
    shape: Shape | None = None
    file: str | None = None
    range: Annotated[list[int | FiniteFloat], Field(min_length=2, max_length=2)] | None = None


class Collect(SpecModel):
    profile: bool = False
    inputs: bool = False
    layers: Annotated[
        list[str],
        BeforeValidator(lambda value: _as_names({True: "*", False: []}[value] if isinstance(value, bool) else value)),
    ] = []


class ToleranceSpec(SpecModel):
    atol: Annotated[FiniteFloat, Field(ge=0)] | None = None
    rtol: Annotated[FiniteFloat, Field(ge=0)] | None = None
    cosine: Annotated[FiniteFloat, Field(ge=-1, le=1)] | None = None
    samples: Percent | None = None
    top1: Percent | None = None


class Data(SpecModel):
    files: Annotated[Texts, Field(min_length=1)]
    labels: str | None = None
    label_array: Name | None = None
    output: Name | None = None
    limit: Count | None = None
    whole: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "Data":
        if self.labels and self.label_array:
            raise ValueError("give labels or label_array, not both")
        if self.output and not (self.labels or self.label_array):
            raise ValueError("output would have no effect without labels")
        return self


class Setup(SpecModel):
    """The keys of a spec that say what to measure, at one point of its sweep."""

    model: str = ""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    timing: Timing = Field(default_factory=Timing)
    dims: dict[str, Annotated[int, Field(ge=0, lt=2**53)]] = Field(default_factory=dict)
    inputs: dict[str, Input] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    collect: Collect = Field(default_factory=Collect)
    tolerance: ToleranceSpec = Field(default_factory=ToleranceSpec)
    data: Annotated[Data | None, BeforeValidator(lambda value: None if value is False else value)] = None


@dataclass
class Prepared:
    """Files and plain settings for the runner, and what `interpret` will want to know."""

    files: dict[str, Blob]
    settings: dict[str, Any]
    conditions: dict[str, Any]
    kinds: list[str]  # of device that can run it. A selector that names none means the first
    batch: int | None = None
    warnings: list[RunWarning] = field(default_factory=list)
    dims: list[str] = field(default_factory=list)  # the symbolic dimensions that the model has
    ports: dict[str, Any] | None = None  # each input's `dtype`, `shape`, and the axes that samples are `free` to vary
    outputs: list[str] | None = None  # their names, where the model tells
    metrics: Sequence[str] = tuple(METRICS)  # the names, or patterns, that a budget may have
    loops: bool = True  # whether it has a timing loop
    programs: list[str] = field(default_factory=list)  # what an agent must have
    datasets: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    edit: str | None = None  # a diff, for a dry run


class Engine(Protocol):
    """One whose library dies with cryptic last words may add `explain(error, journal)`, to give a better error.

    One that needs no model says `MODEL_IS_OPTIONAL`, and has no health check.
    """

    Options: type[SpecModel]

    def recognises(self, model: PurePath) -> bool: ...

    def inspect(self, model: Path) -> dict[str, list[dict[str, Any]]]: ...

    def prepare(self, setup: Setup, options: Any, sources: FileResolver) -> Prepared: ...

    def interpret(self, journal: Journal) -> RunResult: ...

    def health_check(self, folder: Path, kind: str) -> tuple[dict[str, Any], dict[str, list[float]]]:
        """A short spec for a kind of device, with its files written to `folder`, and its outputs' right values."""

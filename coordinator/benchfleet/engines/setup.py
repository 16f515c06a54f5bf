"""The schema of what a spec asks to measure. It lies here, below `spec`, because the engines read it."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import parse_duration, parse_percent, parse_shape, parse_with_unit

Seconds = Annotated[float, BeforeValidator(parse_duration)]
LOCAL_PATH = "a path on the client"  # marks the type of an option
LocalPath = Annotated[str, LOCAL_PATH]
Count = Annotated[int, Field(ge=1, lt=2**53)]


def as_list(value: object) -> object:
    """Takes a lone string for a list of one."""
    return [value] if isinstance(value, str) else value


def as_text(value: object) -> object:
    """Takes a number for its text."""
    return str(value) if type(value) in (int, float) else value


def _as_name(value: object) -> object:
    """Takes an integer for a tensor's name, since older exporters number their tensors.

    A fraction is not taken, since 1.10 would come back as 1.1.
    """
    return str(value) if type(value) is int else value


def _as_names(value: object) -> object:
    return [_as_name(item) for item in value] if isinstance(value, list) else as_list(_as_name(value))


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lowered)  # for a word from a fixed list
Text = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[list[str], BeforeValidator(as_list)]
Name = Annotated[str, BeforeValidator(_as_name)]  # of a tensor
Names = Annotated[list[str], BeforeValidator(_as_names)]
Shape = Annotated[list[int], BeforeValidator(parse_shape)]
Threads = Annotated[int, Field(ge=1, le=1024)]
BackEnd = Annotated[Literal["cuda-bindings", "pycuda"], ANY_CASE]


class SpecModel(BaseModel):
    """A table in a spec. An unknown key is an error, and so is `true` for a number."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


def path_keys(table: type[SpecModel]) -> Iterator[tuple[str, ...]]:
    """Yields the keys of a table, and of those within it, whose type has `LocalPath` in it."""
    for name, field in table.model_fields.items():
        if _has_paths(field):
            yield (name,)
        for part in _parts(field.annotation):
            if SpecModel in getattr(part, "__mro__", ()):
                yield from ((name, *key) for key in path_keys(part))


def with_paths(value: Any, change: Callable[[str], str], is_path: bool = False) -> Any:
    """Returns a checked table in plain values, with `change` applied to each `LocalPath` at any depth."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {name: with_paths(getattr(value, name), change, _has_paths(field)) for name, field in fields.items()}
    if isinstance(value, dict):
        return {key: with_paths(item, change, is_path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_paths(item, change, is_path) for item in value]
    return change(value) if is_path and isinstance(value, str) else to_jsonable_python(value)


def _has_paths(field: FieldInfo) -> bool:
    return any(part is LOCAL_PATH for part in [*field.metadata, *_parts(field.annotation)])


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _rate(value: object) -> float:
    return parse_with_unit(value, "/s|hz|fps|qps", "queries a second, such as 30 or 30/s")


def _celsius(value: object) -> float:
    return parse_with_unit(value, "°? ?c", "degrees Celsius, such as 45")


Percent = Annotated[float, BeforeValidator(parse_percent), Field(le=100)]


_CUDA_TIMING = "streams", "in_flight", "transfers", "cuda_graph", "spin_wait"
CUDA_KEYS = frozenset(f"timing.{key}" for key in _CUDA_TIMING)  # the spec keys that only the CUDA loop reads


# The tables have no docstrings, since pydantic would copy them into the JSON Schema. docs/ describes their keys.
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
        """Returns the timing loop's settings, with their defaults.

        `iterations` alone means exactly that many, and `duration` alone that long. With both, both must be reached.
        """
        unset = self.duration is None and self.iterations is None
        duration, iterations = (3.0, 10) if unset else (self.duration or 0.0, self.iterations or 1)
        fixed_rate = {"rate": self.rate, "deadline_s": self.deadline or 1 / self.rate} if self.rate else {}
        return {
            "warmup_s": self.warmup,
            "duration_s": duration,
            "iterations": iterations,
            "idle_s": self.idle,
            **fixed_rate,
        }

    def leaves_length_open(self) -> bool:
        """Tells whether a comparison may shorten the timing pass. Queues and heat build up over a whole one."""
        return all(value is None for value in (self.duration, self.iterations, self.rate, self.cool_to))

    def cuda(self, driver: str | None = None) -> dict[str, Any]:
        """Returns the settings that only the CUDA loop reads."""
        if driver == "pycuda" and self.cuda_graph:
            raise BadInput(
                "timing.cuda_graph needs options.driver = cuda-bindings: PyCUDA has no CUDA graphs", "unsupported"
            )
        settings = {key: getattr(self, key) for key in _CUDA_TIMING}
        return {**settings, "in_flight": 1} if self.rate else settings

    def needs_cuda(self) -> list[str]:
        """Returns the keys that only the CUDA loop reads and that are not at their defaults."""
        return [key for key in self.cuda() if getattr(self, key) != Timing.model_fields[key].default]


class Input(SpecModel):
    shape: Shape | None = None
    file: str | None = None
    range: Annotated[list[int | FiniteFloat], Field(min_length=2, max_length=2)] | None = None


class Collect(SpecModel):
    profile: bool = False
    inputs: bool = False
    logits: bool = False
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
    kl: Annotated[FiniteFloat, Field(ge=0)] | None = None


def _prompt(value: object) -> object:
    if type(value) in (int, float):
        raise ValueError(f'write [{value}] for a token id, "{value}" for text, or set prompt_tokens for a length')
    if isinstance(value, list) and any(type(token) is not int for token in value):
        raise ValueError("expected text, or one list of token ids; several prompts are a sweep")
    if value in ("", []):
        raise ValueError("it is empty, and a prompt needs a token")
    return value


class Generate(SpecModel):
    prompt: Annotated[str | list[int], BeforeValidator(_prompt)] | None = None
    prompt_tokens: Annotated[int, Field(ge=1, le=10**7)] | None = None
    new_tokens: Annotated[int, Field(ge=1, le=100_000)] = 32
    batch: Annotated[int, Field(ge=1, le=65536)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Generate":
        if self.prompt and self.prompt_tokens:
            raise ValueError("give prompt or prompt_tokens, not both")
        return self


def _as_table(value: object) -> object:
    return {True: {}, False: None}[value] if isinstance(value, bool) else value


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
    generate: Annotated[Generate | None, BeforeValidator(_as_table)] = None

    def asked_keys(self) -> list[str]:
        """Returns the keys that ask something of an engine. A key of the CUDA loop at its default asks nothing."""
        timing = sorted(self.timing.model_fields_set.difference(_CUDA_TIMING)) + self.timing.needs_cuda()
        return [
            *(f"timing.{key}" for key in timing),
            *(f"collect.{key}" for key, value in self.collect if value),
            *sorted(self.model_fields_set & {"inputs", "tolerance"}),
            *(["data"] if self.data else []),
            *(["generate"] if self.generate else []),
        ]

"""The keys of a spec that no engine sees, and pydantic's errors in plain words."""

import typing
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

from ..engines.setup import ANY_CASE, Count, Seconds, Setup, SpecModel, Text, Texts, as_text
from .document import JOB_KEYS
from .keys import join_key

M = TypeVar("M", bound=BaseModel)


# These two have no docstrings, since pydantic would copy them into the JSON Schema.
class JobKeys(SpecModel):
    spec_version: Literal[1] = 1
    name: Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(as_text)] | None = None
    tags: dict[str, Text] = Field(default_factory=dict)
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0


def _pick(text: str) -> str:
    """Lowers the rule of `RULE:KEY`. The key keeps its case, since it is a label's name."""
    rule, colon, key = text.partition(":")
    return rule.strip().lower() + colon + key.strip()


class PointKeys(Setup):
    engine: Annotated[str, ANY_CASE] | None = None
    environment: Text | None = None
    on: Annotated[Texts, Field(min_length=1)] | None = None
    pick: Annotated[str, AfterValidator(_pick)] = "all"
    isolation: Annotated[Literal["host", "device"], ANY_CASE] = "host"
    wait: Seconds = 600.0
    repeats: Count = 1
    expect: dict[str, Any] = Field(default_factory=dict)


def check(kind: type[M], table: dict[str, Any], prefix: tuple[str, ...] = ()) -> M:
    """Returns the table as a `kind`, or raises for its first wrong key. `prefix` is the table's own key."""
    try:
        return kind.model_validate(table)
    except ValidationError as invalid:
        # A misspelt key is often why another is missing, so it is reported first.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path, value = [], table
    for part in error["loc"]:  # without the names that pydantic gives to the branches of a union
        if isinstance(value, dict) and part in value:
            path.append(str(part))
            value = value[str(part)]
    key = join_key((*prefix, *path))
    if error["type"] == "extra_forbidden":
        raise BadInput(f"unknown key {key}; {_hint(kind, path)}", "unknown_name")
    if error["type"] == "missing":
        raise BadInput(f"the key {join_key((*prefix, *error['loc']))} is missing", "missing_argument")
    if error["type"] == "value_error":
        raise BadInput(f"{key}: {error['ctx']['error']}", "invalid_value")
    expected = (
        "should be a table" if error["type"] in ("model_type", "dict_type") else error["msg"].removeprefix("Input ")
    )
    raise BadInput(f"{key}: {expected}, got {repr(error['input'])[:80]}", "invalid_value")


def _hint(kind: Any, path: list[str]) -> str:
    """Suggests the key that was meant, where the last one of `path` is unknown."""
    for part in path[:-1]:
        kind = typing.get_args(kind)[1] if typing.get_origin(kind) is dict else kind.model_fields[part].annotation
        kind = typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
    keys = list(kind.model_fields)
    if kind is PointKeys:
        for name, field in kind.model_fields.items():
            if path[-1] in getattr(field.annotation, "model_fields", ()):
                return f"did you mean {name}.{path[-1]}?"
        keys += [*JOB_KEYS, "sweep", "case"]
    return suggest(path[-1], keys)

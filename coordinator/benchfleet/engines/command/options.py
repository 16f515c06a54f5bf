"""The `command` engine's options, and what a spec may not ask of it."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..setup import ANY_CASE, LocalPath, SpecModel, Text, Texts, as_list

# What decides which code a process loads, where it finds its settings, or which GPU it sees.
_RESERVED = re.compile(
    r"(LD|DYLD|GLIBC|GCONV|MALLOC|BASH|ZSH|NODE|XDG|GIT|OPENSSL|DOTNET|COR|CORECLR|COMPLUS|JULIA|R|GEM|BENCHFLEET)_.*"
    r"|(PYTHON|PERL|RUBY|LUA|TCL|PHP|_?JAVA|JDK_|JRE_|OMPI_MCA_|CUDA_(VISIBLE|DEVICE_ORDER)).*"
    r"|.*(PRELOAD|PLUGIN|INJECTION|LIBRAR|_LIBS?$|LIB_?PATH|MODULE_?PATH|_ICD_|DRIVERS?_PATH|LAYER_PATH).*"
    r"|PATH|CLASSPATH|LOCPATH|NLSPATH|CDPATH|HOSTALIASES|HOME|TMPDIR|ENV|SHELL|SHELLOPTS|BASHOPTS|ZDOTDIR|IFS|PS4"
    r"|PAGER|EDITOR|VISUAL|BROWSER|VIRTUAL_ENV|__PYVENV_LAUNCHER__|ORT_DISABLE_TELEMETRY|OPENVINO_TELEMETRY_OPTOUT"
)


def _program(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(
            f"{name!r} is no name. A spec can start only what an agent lists under [programs] in agent.toml"
        )
    return name


def _variables(table: dict[str, str]) -> dict[str, str]:
    for name in table:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not the name of a variable")
        if _RESERVED.fullmatch(name.upper()):
            raise ValueError(
                f"{name} decides what a program loads or sees, so a spec cannot set it; "
                "put it in an environment in agent.toml"
            )
    return table


def _inside(path: str) -> str:
    """Checks that a path stays within the program's folder, and returns it without `.` parts."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or path.startswith(("/", "~")) or ".." in parts or re.search(r"[\x00-\x1f]", path):
        raise ValueError(f"{path!r} is not within the folder; give a relative path without ..")
    return "/".join(parts)


def _pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(f"it needs one group, in brackets, round the number; it has {groups}. (?:...) is no group")
    return pattern


Inside = Annotated[str, AfterValidator(_inside)]
Patterns = Annotated[list[Inside], BeforeValidator(as_list)]
MetricName = Annotated[str, Field(pattern=r"^[A-Za-z]\w{0,63}$")]


class Template(SpecModel):
    file: LocalPath
    set: dict[str, Any] = Field(default_factory=dict)


# An entry of `options.figures`: where to find one metric in a program's output or files.
class MetricRule(SpecModel):
    pattern: Annotated[str, Field(max_length=2000), AfterValidator(_pattern)] | None = None
    key: str | None = None
    file: Inside | None = None
    take: Annotated[Literal["first", "last", "min", "max", "mean", "median"], ANY_CASE] | None = None
    unit: str = ""
    better: Annotated[Literal["higher", "lower"], ANY_CASE]  # no default: a wrong guess would invert every verdict

    @model_validator(mode="after")
    def _one_way(self) -> "MetricRule":
        if (self.pattern is None) == (self.key is None):
            raise ValueError("give either a pattern, or the key of a JSON document")
        return self


class Reading(SpecModel):
    """The options that say how metrics are read from a program's output and files."""

    parser: Annotated[Literal["cntk", "trtexec", "tensorrt-time"], ANY_CASE] | None = None
    figures: dict[MetricName, MetricRule] = Field(default_factory=dict)
    fail_on: Texts = Field(default_factory=list)


class Options(Reading):
    program: Annotated[str, AfterValidator(_program)]
    args: list[Text] = Field(default_factory=list)
    env: Annotated[dict[str, Text], AfterValidator(_variables)] = Field(default_factory=dict)
    vars: dict[str, str | bool | int | float] = Field(default_factory=dict)
    files: Patterns = Field(default_factory=list)
    folder: LocalPath | None = None  # where `files` lie; by default beside the template, else beside the spec
    outputs: Patterns = Field(default_factory=list)
    template: Template | None = None

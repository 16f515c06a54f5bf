"""The flags that describe a run. Each is short for a key of a spec."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import splits


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


Engine = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="The engine. Default: by the model's type.", parser=str.lower),
]
On = Annotated[list[str] | None, option("SELECTOR", "The devices to run on. Repeat it for a union.")]
Pick = Annotated[str | None, option("RULE", "Of the matching devices: all, any, or one-per:KEY.")]
Name = Annotated[str | None, option("NAME", "The job's name.", "--name")]
Tag = Annotated[list[str] | None, option("KEY=VALUE", "A tag to keep with the job.")]
Dim = Annotated[list[str] | None, option("NAME=N", "The size of a symbolic dimension.")]
Shape = Annotated[list[str] | None, option("INPUT=1x3x224x224", "An input's shape.")]
Input = Annotated[list[str] | None, option("INPUT=FILE", "An input's values: .npy, .npz, .pb or raw.")]
Warmup = Annotated[str | None, option("TIME", "Default: 200ms.")]
Duration = Annotated[str | None, option("TIME", "Measure for this long. Default: 3s and 10 iterations.")]
Iterations = Annotated[int | None, option("N", "Measure this many iterations.")]
Repeats = Annotated[int | None, option("N", "Launches of each point on each device.")]
Profile = Annotated[bool, typer.Option("--profile", help="Time each layer, in a pass of its own.")]
DumpLayers = Annotated[bool, typer.Option("--dump-layers", help="Keep every layer's output.")]
Sets = Annotated[list[str] | None, option("KEY=VALUE", "Any key of a spec.", "--set")]
Sweep = Annotated[list[str] | None, option("KEY=V1,V2", "Run at each value of a key.")]
Side = Annotated[list[str] | None, option("KEY=VALUE", "A key of the spec, for this side alone.")]
Maps = Annotated[list[str] | None, option("A=B|FILE", "Match tensors whose names differ.", "--map")]
AnyInputs = Annotated[bool, typer.Option("--any-inputs", help="Take the inputs to be the same.")]
Markdown = Annotated[Path | None, option("PATH", "Write the result as Markdown too.")]
JUnit = Annotated[Path | None, option("PATH", "Write it as JUnit XML too.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the runs, their devices and the time.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id and leave it to the fleet.")]

# By the names of a command's parameters.
_KEYS = {
    **{name: name for name in ("engine", "on", "pick", "name", "repeats")},
    **{name: f"timing.{name}" for name in ("warmup", "duration", "iterations")},
    "profile": "collect.profile",
    "dump_layers": "collect.layers",
}


def pairs(flag: str, items: list[str] | None) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in items or []:
        unquoted = (each.start() for each in re.finditer(r"""=|"[^"]*"|'[^']*'""", item) if each[0] == "=")
        at = next(unquoted, item.find("="))  # in it's=o'clock, the quotes are no pair
        if at < 1:
            raise BadInput(f"{flag} {item}: expected NAME=VALUE")
        if item[:at] in seen:
            raise BadInput(f"{flag} gives {item[:at]} twice")
        seen.add(item[:at])
        yield item[:at], item[at + 1 :]


def settings(flag: str, items: list[str] | None) -> dict[str, Any]:
    from ..spec.keys import parse_value

    return {key: parse_value(value) for key, value in pairs(flag, items)}


def _by_name(flag: str, items: list[str] | None, is_value: Callable[[str], bool]) -> dict[str, str]:
    """Reads NAME=VALUE, where the name may hold anything: it ends at the first `=` before a value."""
    found = {}
    for item in items or []:
        if not (ways := splits(item, "=")):
            raise BadInput(f"{flag} {item}: expected NAME=VALUE")
        name, value = next((each for each in ways if is_value(each[1])), ways[0])
        if name in found:
            raise BadInput(f"{flag} gives {name} twice")
        found[name] = value
    return found


def dims(items: list[str] | None) -> dict[str, Any]:
    from ..spec.keys import parse_value

    return {name: parse_value(text) for name, text in _by_name("--dim", items, lambda text: "=" not in text).items()}


def shapes(items: list[str] | None) -> dict[str, str]:
    return _by_name("--shape", items, lambda text: "=" not in text)


def files(items: list[str] | None) -> dict[str, str]:
    return _by_name("--input", items, lambda text: text.startswith("hf://") or os.path.exists(os.path.expanduser(text)))


def read(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """From a command's parameters, the keys that are set and those that are swept."""
    from ..api.submission import within_host
    from ..spec.keys import join_key, parse_values

    if given.get("local") and any(within_host(each) != each.replace(" ", "") for each in given.get("on") or []):
        raise BadInput("--local means this machine, so --on can only choose among its devices, as in --on kind=cuda")
    values = {
        key: value
        for name, key in _KEYS.items()
        if (value := given.get(name)) is not False and value not in (None, (), [])
    }
    values |= {join_key(("tags", key)): value for key, value in pairs("--tag", given.get("tag"))}
    values |= {join_key(("dims", name)): size for name, size in dims(given.get("dim")).items()}
    values |= {join_key(("inputs", name, "shape")): text for name, text in shapes(given.get("shape")).items()}
    values |= {join_key(("inputs", name, "file")): text for name, text in files(given.get("input")).items()}
    values |= settings("--set", given.get("sets"))
    return values, {key: parse_values(value) for key, value in pairs("--sweep", given.get("sweep"))}

"""The flags that describe a run. Each is short for a key of a spec."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.units import splits


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def switch(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


Engine = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="The engine. Default: by the model's type.", parser=str.lower),
]
On = Annotated[list[str] | None, option("SELECTOR", "The devices to run on. Repeat it for a union.")]
Pick = Annotated[str | None, option("RULE", "Of the matching devices: all, any, or one-per:KEY.")]
Name = Annotated[str | None, option("NAME", "The job's name.", "--name")]
Tags = Annotated[list[str] | None, option("KEY=VALUE", "A tag to keep with the job.", "--tag")]
Dims = Annotated[list[str] | None, option("NAME=N", "The size of a symbolic dimension.", "--dim")]
Shapes = Annotated[list[str] | None, option("INPUT=1x3x224x224", "An input's shape.", "--shape")]
Inputs = Annotated[list[str] | None, option("INPUT=FILE", "An input's values: .npy, .npz, .pb or raw.", "--input")]
Warmup = Annotated[str | None, option("TIME", "Default: 200ms.")]
Duration = Annotated[str | None, option("TIME", "Measure for this long. Default: 3s and 10 iterations.")]
Iterations = Annotated[int | None, option("N", "Measure this many iterations.")]
Repeats = Annotated[int | None, option("N", "Runs of each point on each device.")]
Profile = Annotated[bool, typer.Option("--profile", help="Time each layer, in a pass of its own.")]
DumpLayers = Annotated[bool, typer.Option("--dump-layers", help="Keep every layer's output.")]
Values = Annotated[list[str] | None, option("KEY=VALUE", "Any key of a spec.", "--set")]
Sweep = Annotated[list[str] | None, option("KEY=V1,V2", "Run at each value of a key.")]
Side = Annotated[list[str] | None, option("KEY=VALUE", "A key of the spec, for this side alone.")]
Maps = Annotated[list[str] | None, option("A=B|FILE", "Match tensors whose names differ.", "--map")]
AnyInputs = Annotated[bool, typer.Option("--any-inputs", help="Take the inputs to be the same.")]
Metric = Annotated[
    str | None,
    option(
        "NAME",
        "median, p99, throughput, a summary's key or a metric. Default: median, or a program's first figure.",
        "--metric",
    ),
]
Margin = Annotated[str | None, option("5%", "The change that matters. Default: 5%.")]
Markdown = Annotated[Path | None, option("PATH", "Write the result as Markdown too.")]
JUnit = Annotated[Path | None, option("PATH", "Write it as JUnit XML too.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the runs, their devices and the time.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id and leave it to the fleet.")]


# The spec key of each parameter that is short for one.
_KEYS = {
    **{name: name for name in ("engine", "pick", "name", "repeats")},
    **{name: f"timing.{name}" for name in ("warmup", "duration", "iterations")},
    "profile": "collect.profile",
    "dump_layers": "collect.layers",
}
Items = Sequence[str] | None


def pairs(flag: str, items: Items) -> dict[str, str]:
    """Reads a repeated flag's NAME=VALUE items. The name ends at the first `=` outside quotes."""
    table: dict[str, str] = {}
    for item in items or []:
        unquoted = (match.start() for match in re.finditer(r"""=|"[^"]*"|'[^']*'""", item) if match[0] == "=")
        equals = next(unquoted, item.find("="))  # in it's=o'clock, the quotes are no pair
        _add(table, flag, item, (item[:equals], item[equals + 1 :]) if equals > 0 else None)
    return table


def _by_name(flag: str, items: Items, is_value: Callable[[str], bool]) -> dict[str, str]:
    """Reads NAME=VALUE items whose names may hold anything. A name ends at the first `=` before a value."""
    table: dict[str, str] = {}
    for item in items or []:
        ways = splits(item, "=")
        _add(table, flag, item, next(iter([way for way in ways if is_value(way[1])] or ways), None))
    return table


def _add(table: dict[str, str], flag: str, item: str, pair: tuple[str, str] | None) -> None:
    if pair is None:
        raise BadInput(f"{flag} {item}: expected NAME=VALUE", "invalid_value")
    if pair[0] in table:
        raise BadInput(f"{flag} gives {pair[0]} twice", "conflict")
    table[pair[0]] = pair[1]


def settings(flag: str, items: Items) -> dict[str, Any]:
    from ..api.spec_text import parse_value

    return {key: parse_value(text, key) for key, text in pairs(flag, items).items()}


def sweep(items: Items, flag: str = "--sweep") -> dict[str, list[Any]]:
    from ..api.spec_text import parse_values

    return {key: parse_values(text, key) for key, text in pairs(flag, items).items()}


def dims(items: Items) -> dict[str, Any]:
    from ..api.spec_text import parse_value

    return {name: parse_value(text) for name, text in _by_name("--dim", items, lambda text: "=" not in text).items()}


def shapes(items: Items) -> dict[str, str]:
    return _by_name("--shape", items, lambda text: "=" not in text)


def files(items: Items) -> dict[str, str]:
    return _by_name("--input", items, lambda text: text.startswith("hf://") or os.path.exists(os.path.expanduser(text)))


def spec_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the dotted spec keys that a command's options set. `options` is its context's `params`."""
    from ..api.spec_text import check_local_selectors, join_key

    values = {
        key: value for name, key in _KEYS.items() if (value := options.get(name)) is not None and value is not False
    }
    if selectors := list(options.get("on") or []):
        values["on"] = selectors
        if options.get("local"):
            check_local_selectors(selectors)
    values |= {join_key(("tags", key)): text for key, text in pairs("--tag", options.get("tags")).items()}
    values |= {join_key(("dims", name)): size for name, size in dims(options.get("dims")).items()}
    values |= {join_key(("inputs", name, "shape")): text for name, text in shapes(options.get("shapes")).items()}
    values |= {join_key(("inputs", name, "file")): text for name, text in files(options.get("inputs")).items()}
    return values | settings("--set", options.get("values"))

"""The command `explain`."""

from pathlib import Path
from typing import Annotated

import typer

from . import flags
from .common import Json, Local, connected, emit
from .flags import option

app = typer.Typer()


@app.command()
def explain(
    a: Annotated[str, typer.Argument(metavar="A", help="The reference: an ONNX model, a spec or a stored run.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="The same. Default: A, with --set-b.")] = None,
    set_a: flags.Side = None,
    set_b: flags.Side = None,
    repair: Annotated[
        Path | None, option("OUT.onnx", "Write B with the fewest layers back in float that make it agree.")
    ] = None,
    worst: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="With [data]: how many of the worst samples to dump.")
    ] = 3,
    maps: flags.Maps = None,
    any_inputs: flags.AnyInputs = False,
    everything: Annotated[bool, typer.Option("--all", help="Print every layer.")] = False,
    engine: flags.Engine = None,
    on: flags.On = None,
    local: Local = False,
    name: flags.Name = None,
    tag: flags.Tag = None,
    dim: flags.Dim = None,
    shape: flags.Shape = None,
    input: flags.Input = None,
    warmup: flags.Warmup = None,
    duration: flags.Duration = None,
    iterations: flags.Iterations = None,
    sets: flags.Sets = None,
    as_json: Json = False,
) -> int:
    """Which layers cause B's error? Exits 4 if the outputs differ, and 5 if there was nothing to compare."""
    values, _ = flags.read(locals())
    from ..report import progress
    from ..report.explanations import explanation_view

    sides = flags.settings("--set-a", set_a), flags.settings("--set-b", set_b)
    with connected(local, "last" if "last" in (a, b) else None) as (client, _), progress.display() as show:
        found = client.explain(
            a,
            b,
            values,
            set_a=sides[0],
            set_b=sides[1],
            repair=repair,
            worst=worst,
            maps=maps or (),
            any_inputs=any_inputs,
            on_progress=show,
        )
    emit(as_json, found, lambda: explanation_view(found, everything))
    return found.exit_status

"""Commands on models, engines and specs. They need no home, unlike a client."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ..api.commands import spec_schema
from ..api.engines import list_engines
from ..api.inspection import inspect_model
from ..report.listings import engines_view, model_view
from .common import Json, emit
from .flags import option

app = typer.Typer()


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model, or hf://OWNER/REPO/PATH.")],
    engine: Annotated[str | None, option("NAME", "Default: by the model's type.")] = None,
    as_json: Json = False,
) -> None:
    """List a model's inputs, outputs and layers."""
    info = inspect_model(model, engine, Path.cwd())
    emit(info, as_json, lambda: model_view(info))


@app.command()
def engines(as_json: Json = False) -> None:
    """List the engines that specs can name here, with their options. `devices` tells which agents have them."""
    listed = list_engines()
    emit(listed, as_json, lambda: engines_view(listed))


@app.command()
def schema() -> None:
    """Print a JSON Schema of specs, for an editor."""
    print(json.dumps(spec_schema(), indent=2))

"""The commands `import` and `export`."""

import sys
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from benchfleet_protocol.errors import BadInput

from ..api.arguments import ExportFormat
from ..api.job_bundles import is_bundle
from . import flags
from .common import Id, Json, Local, connected, emit, emit_measured
from .flags import option, switch

app = typer.Typer()

FORMATS = get_args(ExportFormat)


@app.command("import")
def import_results(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="What the runs wrote, in any order, or a folder of it.")
    ],
    warmup: Annotated[str | None, option("TIME", "Of trtexec's times. Default: the log's, else 200ms.")] = None,
    spec: Annotated[Path | None, option("SPEC", "Read the files by this spec's parser and figures.", "--spec")] = None,
    name: flags.Name = None,
    tags: flags.Tags = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Store as a job a bundle, or the results of trtexec, llama-bench, CNTK or Collective Knowledge."""
    with connected(local) as client:
        job = client.import_results(*files, warmup=warmup, spec=spec, name=name, tags=flags.pairs("--tag", tags))
        status = emit_measured(client, job, as_json)
    return 0 if any(map(is_bundle, files)) else status  # whatever became of a bundle's job, it was moved


@app.command()
def export(
    id: Id,
    format: Annotated[str, option("F", f"One of {', '.join(FORMATS)}.", "--format")],
    path: Annotated[Path | None, option("PATH", "Text can go to stdout.", "-o", "--output")] = None,
    inputs: Annotated[bool, switch("With npz or raw: the inputs, not the outputs and dumps.", "--inputs")] = False,
    models: Annotated[bool, switch("With bundle: the job's models and inputs too.", "--models")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Write results in another format."""
    path = None if path == Path("-") else path
    if as_json and path is None:
        raise BadInput(f"say where to write the {format} export, with `path=PATH`", "missing_argument")
    with connected(local) as client:
        written = client.export(id, cast(ExportFormat, format), path or sys.stdout, inputs=inputs, models=models)
    if path:
        emit(written, as_json, f"Wrote {path}")

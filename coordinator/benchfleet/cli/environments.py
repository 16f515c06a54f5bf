"""The commands under `benchfleet env`."""

from typing import Annotated

import typer

from ..report.environments import change_view, environments_view
from .common import Json, Local, connected, emit, progress_display
from .flags import option

app = typer.Typer()
env = typer.Typer(help="Create, list and remove the Python environments of agents.")
app.add_typer(env, name="env")

Name = Annotated[str, typer.Argument(metavar="NAME", help="What a spec's `environment` calls it.")]
Agents = Annotated[list[str] | None, option("SELECTOR", "The agents, by their devices. Repeat it for a union.")]


@env.command()
def create(
    name: Name,
    requirements: Annotated[
        list[str], typer.Argument(metavar="REQUIREMENT...", help="Such as onnxruntime==1.23.2 or 'numpy<2'.")
    ],
    on: Agents = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Build an environment from wheels. Each agent's allow_packages must name the packages."""
    with connected(local) as client, progress_display() as on_progress:
        change = client.env_create(name, requirements, on=on, on_progress=on_progress)
    return emit(change, as_json, lambda: change_view(change, removed=False))


@env.command("list")
def list_all(
    on: Annotated[str | None, option("SELECTOR", "Only these devices' agents.")] = None,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """List environments with their engines. --json has their packages too."""
    with connected(local) as client:
        environments = client.env_list(on)
    return emit(environments, as_json, lambda: environments_view(environments))


@env.command()
def remove(name: Name, on: Agents = None, local: Local = False, as_json: Json = False) -> int:
    """Delete an environment that `env create` made."""
    with connected(local) as client, progress_display() as on_progress:
        change = client.env_remove(name, on=on, on_progress=on_progress)
    return emit(change, as_json, lambda: change_view(change, removed=True))

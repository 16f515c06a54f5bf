"""The list of commands. A command's module is imported when it is chosen, so that `--help` is quick."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperGroup

# Each command's module, and its line in `benchfleet --help`.
COMMANDS = {
    "demo": ("measure", "Benchmark a built-in network."),
    "run": ("measure", "Benchmark a model, or run a spec."),
    "watch": ("measure", "Follow a job to its end."),
    "cancel": ("measure", "Stop a job."),
    "retry": ("measure", "Run a job's failed runs again."),
    "compare": ("compare", "Tell whether B is slower than A."),
    "outliers": ("compare", "Find the slow device among like ones."),
    "history": ("compare", "Show how the jobs of one name have fared."),
    "diff": ("compare", "Compare two runs' outputs, layers and layer times."),
    "explain": ("compare", "Find the layers that cause B's error."),
    "bisect": ("searches", "Find the version that made a model slower or wrong."),
    "reduce": ("searches", "Cut a failing model down to a small reproducer."),
    "graph": ("graph", "Split a graph, estimate its cost, and measure its parts."),
    "ceilings": ("graph", "Measure devices' peak bandwidth and compute rates."),
    "roofline": ("graph", "Find the layers that are furthest above their bound."),
    "trtexec": ("trtexec", "Take trtexec's flags and print its report."),
    "jobs": ("show", "List jobs, the newest first."),
    "show": ("show", "Show a job, a run or what a search found."),
    "logs": ("show", "Print a run's output."),
    "inspect": ("models", "List a model's inputs, outputs and layers."),
    "engines": ("models", "List the engines, with their options."),
    "schema": ("models", "Print a JSON Schema of specs, for an editor."),
    "import": ("export", "Store a bundle, or other tools' results, as a job."),
    "export": ("export", "Write results in another format."),
    "report": ("report", "Write a report as one HTML file."),
    "dashboard": ("dashboard", "Serve a read-only web page of the fleet."),
    "serve": ("serve", "Run the coordinator of a fleet."),
    "invite": ("fleet", "Print an invitation for an agent or a person."),
    "login": ("fleet", "Join a fleet as a person."),
    "keys": ("fleet", "List the enrolled keys and the open invitations."),
    "revoke": ("fleet", "Shut a key or an invitation out."),
    "devices": ("fleet", "List devices with their state, engines and labels."),
    "drain": ("fleet", "Give devices no new runs."),
    "resume": ("fleet", "Undo a drain."),
    "reserve": ("fleet", "Borrow devices for your own jobs."),
    "release": ("fleet", "End a reservation."),
    "doctor": ("fleet", "Check that devices can measure, and measure well."),
    "env": ("environments", "Create, list and remove agents' Python environments."),
    "power-cycle": ("fleet", "Run an agent's power command."),
    "pin": ("fleet", "Give a job an alias."),
    "audit": ("show", "List who pinned, cancelled, drained or revoked what."),
    "store": ("store", "Check, back up, clean and rebuild the store."),
}


class _LazyCommands(Mapping[str, Any]):
    """The commands by name. Each is built when it is asked for: typer takes a millisecond to read one."""

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)

    def __getitem__(self, name: str) -> Any:
        module: typer.Typer = importlib.import_module(f".{COMMANDS[name][0]}", __package__).app
        app = typer.Typer(rich_markup_mode=None)
        app.registered_groups = module.registered_groups
        app.registered_commands = [
            command
            for command in module.registered_commands
            if (command.name or getattr(command.callback, "__name__", "")) == name
        ]
        return typer.main.get_group(app).commands[name]


class LazyGroup(TyperGroup):
    """The group of all commands."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands: Any = _LazyCommands()

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

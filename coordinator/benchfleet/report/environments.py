"""Shows agents' environments on the terminal, and what became of creating or removing one."""

from ..results.fleet import AgentChange, Environment, EnvironmentChange
from . import text as t
from .text import Lines


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def environments_view(environments: list[Environment]) -> Lines:
    rows = [
        (found.agent, found.name, _versions(found.engines) or "none", " ".join(found.requirements or []))
        for found in environments
    ]
    yield t.table(["agent", "environment", "engines", "created from"], rows) if rows else "No environments yet."


def change_view(change: EnvironmentChange, removed: bool) -> Lines:
    for agent in change.agents:
        if agent.error:
            yield t.text(f"{agent.agent}: failed: {agent.error.message}", "red")
            yield t.text(f"  Its log: benchfleet logs {agent.run[:8]}")
        elif agent.state != "succeeded":
            yield t.text(f"{agent.agent}: {agent.state}", "yellow")
        elif removed:
            yield t.text(f"{agent.agent}: removed {change.name}", "green")
        else:
            yield from _created_view(change.name, agent)
    if change.ok and any(agent.engines for agent in change.agents):
        yield t.text(f"To use it: --set environment={change.name}")


def _created_view(name: str, agent: AgentChange) -> Lines:
    yield t.text(f"{agent.agent}: {'created' if agent.changed else 'already has'} {name}", "green")
    yield t.text(f"  {_versions(agent.packages)}")
    if not agent.engines:
        yield t.text("  It offers no engine; `benchfleet devices` says why.", "yellow")

"""Puts a reduction into plain words: for the terminal, the HTML report, and a vendor's bug tracker."""

from collections.abc import Mapping, Sequence

from benchfleet_protocol.util.text import escape_control_chars

from ..results.reduction import Reduction
from . import text as t
from .text import Lines

NODES_SHOWN = 20
FILES = {
    "model.onnx": "the model",
    "inputs.npz": "its inputs, by name, with the values that they have in the whole model",
    "expected.npz": "its outputs in the setup that works",
    "actual.npz": "its outputs in the setup that fails",
    "spec.toml": "the setup that fails, for benchfleet",
    "reference.toml": "the setup that works",
}


def headline(reduction: Reduction) -> str:
    if not reduction.folder:
        return f"nothing was written: {reduction.reason}"
    return f"reduced to {len(reduction.nodes)} of {t.count(reduction.total_nodes, 'node')}, in {reduction.folder}"


def node_rows(reduction: Reduction) -> list[tuple[str, str]]:
    return list(zip(reduction.nodes, reduction.types, strict=True))


def reduction_view(reduction: Reduction) -> Lines:
    """Shows the nodes that are left, and how they fail."""
    if rows := node_rows(reduction):
        yield t.table(["node", "type"], rows[:NODES_SHOWN])
        yield f"... and {len(rows) - NODES_SHOWN} more\n" if rows[NODES_SHOWN:] else ""
    yield t.text(headline(reduction), "bold green" if reduction.folder else "bold yellow")
    if reduction.failure:
        yield t.text(f"The failure: {reduction.failure}")
    if reduction.folder:
        yield "Its report.txt is for a bug tracker. The folder has these nodes' weights, and your inputs' values there."
    yield from (t.text(note, "yellow") for note in reduction.notes)
    yield t.text(f"reduction {reduction.id[:8]}, in {t.count(reduction.checks, 'check')} on {reduction.device}")


def bug_report(reduction: Reduction, reference: Mapping[str, str], files: Sequence[str]) -> str:
    """Returns the text of report.txt. `reference` has the versions of the setup that works."""
    versions, has_outputs = reduction.versions, "actual.npz" in files
    engine = t.join(" ", versions.get("engine"), versions.get("engine_version"))
    types = ", ".join(list(dict.fromkeys(reduction.types))[:5])
    command = "compare reference.toml spec.toml --check-outputs --pairs 2" if has_outputs else "run spec.toml"
    sections = {
        "What happens": [str(reduction.failure)],
        f"Nodes, cut from a model of {reduction.total_nodes}": [
            f"{name} ({type})" for name, type in node_rows(reduction)
        ],
        "The setup that fails": [f"{key}: {version}" for key, version in versions.items()],
        "The setup that works has instead": [
            f"{key}: {version}" for key, version in reference.items() if version != versions.get(key)
        ],
        "Files": [f"{name}: {meaning}" for name, meaning in FILES.items() if name in files],
        "To reproduce": [
            "Run model.onnx on the inputs. With benchfleet, in this folder:",
            f"benchfleet {command} --local",
        ],
    }
    lines = [f"{engine} {'gives wrong values for' if has_outputs else 'fails on'} {types}"]
    for title, items in sections.items():
        lines += ["", title, *(f"  {item}" for item in items)] if items else []
    return "".join(f"{escape_control_chars(line)}\n" for line in lines)

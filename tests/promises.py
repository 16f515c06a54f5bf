"""What a release promises: its public surface, and things that it stored and said, which later ones must read.

python tests/promises.py surface    rewrites surface.txt, after something was added on purpose
python tests/promises.py NAME       records released/NAME, once a format has changed. Never edit an older one
"""

import base64
import dataclasses
import functools
import inspect
import io
import json
import os
import re
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import typing
from pathlib import Path

import numpy as np
import typer

import benchfleet
import models
from benchfleet import engines, testing
from benchfleet.cli import export, make_app
from benchfleet.dashboard import app as dashboard
from benchfleet.server.scheduling.settings import Settings
from benchfleet.spec.schema import generate
from benchfleet.transport.home import Home
from benchfleet_agent.config import Config
from benchfleet_protocol import messages, requests, serde
from benchfleet_protocol.errors import Code
from benchfleet_runner import session
from helpers import BIN, QUICK, finish, start

HERE = Path(__file__).parent.absolute()
# The members of an engine's two classes that docs/engines.md promises to plug-ins.
CONTRACT = {
    *("options_type", "spec_keys", "hints", "kinds", "suffixes", "models", "takes_folders", "metrics", "warnings"),
    *("recognises", "inspect", "health_check", "start", "load", "bind", "outputs", "profile", "dump", "layers"),
}


def _fields(kind, prefix):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(
            kind, {**vars(sys.modules[kind.__module__]), "np": np, "NDArray": np.typing.NDArray}
        )
        for each in dataclasses.fields(kind):
            yield (key := f"{prefix}.{serde.key_of(each)}")
            yield from _fields(hints[each.name], key) if prefix.count(".") < 4 else []
    for inner in typing.get_args(kind):
        yield from _fields(inner, prefix)


def _commands(command, prefix):
    yield prefix
    for at, parameter in enumerate(command.params):
        yield from (f"{prefix} {flag}" if flag[0] == "-" else f"{prefix} argument {at + 1}" for flag in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{prefix} {name}")


def _keys(schema, prefix):
    for name, inner in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from _keys(inner, f"{prefix}.{name}")
    for inner in [*schema.get("anyOf", []), schema.get("additionalProperties")]:
        yield from _keys(inner, prefix) if isinstance(inner, dict) else []


def _public_names():
    yield from ((name, getattr(benchfleet, name)) for name in benchfleet.__all__)
    for module in engines, testing, session:  # what plug-ins import
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def _python():
    for name, value in _public_names():
        yield f"python {name}"
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else []:
            yield f"python {name}.{field.name}"
            if serde.key_of(field) != field.name:  # any other field's key is its name, which the line above holds
                yield f"json {name}.{serde.key_of(field)}"
        members = (
            {
                f"{name}.{key}": each
                for kind in value.__mro__
                if kind.__module__.startswith("benchfleet")
                for key, each in vars(kind).items()
                if not key.startswith(("_", "test_"))
            }
            if isinstance(value, type)
            else {name: value}
        )
        is_contract = isinstance(value, type) and issubclass(value, engines.Engine | session.Session)
        for key, member in members.items():
            if is_contract and key.rpartition(".")[2] not in CONTRACT:
                continue
            if is_contract or isinstance(member, property | functools.cached_property):
                yield f"python {key}"
            for at, each in enumerate(
                inspect.signature(member).parameters.values() if inspect.isfunction(member) else []
            ):
                yield f"python {key}({'*' if each.kind == each.KEYWORD_ONLY else at}: {each.name})"


def surface():
    """A line to each thing that a program may rely on. The JSON's keys are held by the recorded answers."""
    agent = subprocess.run([BIN / "benchfleet-agent", "--help"], capture_output=True, text=True, check=True).stdout
    with tempfile.TemporaryDirectory() as home:
        routes = [
            f"route {each.rule}" for each in dashboard.make_app(Home(Path(home)), False, None).url_map.iter_rules()
        ]
    wire = [
        each for each in messages.Message.__subclasses__() if each.__module__ in (messages.__name__, requests.__name__)
    ]
    return sorted(
        {
            *_commands(typer.main.get_command(make_app()), "benchfleet"),
            *(f"benchfleet-agent {flag}" for flag in re.findall(r"(?m)^  (--[\w-]+)", agent)),
            *(f"export {each}" for each in export.FORMATS),
            *_keys(generate(), "spec"),
            *_fields(Config, "agent.toml"),
            *(each.removesuffix("_s") for each in _fields(Settings, "coordinator.toml")),
            *_python(),
            *(f"error {code}" for code in typing.get_args(Code)),
            *routes,
            *(line for each in wire for line in [f"wire {each.wire_name}", *_fields(each, f"wire {each.wire_name}")]),
            *_fields(requests.Plan, "wire Plan"),
        }
    )


def answer(*words):
    process = start(*words, "--json")
    stdout, _ = process.communicate()
    return {"words": words, "status": process.returncode, "json": json.loads(stdout)}


def record(folder):
    """A store with a job of each kind, what commands answer about it, and every message of its making."""
    said, encode = {}, messages.encode

    def tapped(message, ref=0):
        fuller = sum(bool(each) for each in vars(message).values())
        said.setdefault((message.wire_name, fuller), data := encode(message, ref))
        return data

    messages.encode = tapped
    Path("home").mkdir()
    Path("home/agent.toml").write_text('programs.echo = "echo"')
    np.savez("samples.npz", x=np.eye(8, dtype=np.float32), label=np.arange(8))
    Path("profiler.json").write_text('{"per_layer_info": [{"name": "conv", "index": 0, "time_ms": 1.5}]}')
    whole = {"collect": {"profile": True, "layers": True}, "data": {"files": "samples.npz", "label_array": "label"}}
    paced = {"timing.rate": 1000, "expect.p99.max": 1e-9, "name": "nightly", "dims.batch": 1}
    figure = {"pattern": r"(\d+)", "better": "higher"}
    with benchfleet.connect() as client:
        jobs = {
            "float": client.run(models.dense(), QUICK | whole | paced),
            "other": client.run(models.dense("other.onnx", seed=1), QUICK | whole | paced),
            "long": client.run("dense.onnx", {**QUICK, "timing.iterations": 2500}),  # too long for a row of the index
            "failed": client.run(
                "dense.onnx", {"timing": {"duration": "1h", "timeout": "100ms", "build_timeout": "1m"}}
            ),
            "program": client.run(
                {"engine": "command", "options": {"program": "echo", "args": [7], "figures": {"n": figure}}}
            ),
        }
        for alias, job in jobs.items():
            client.pin(job, alias)
        client.jobs(), client.devices(), client.trace("long"), client.cancel("float")
    brief = "--iterations", "3", "--warmup", "0"
    for alias, *words in (
        ("imported", "import", "profiler.json"),
        ("paired", "compare", "dense.onnx", "other.onnx", *brief, "--pairs", "2"),
    ):
        answer(*words)
        finish(start("pin", "last", alias))
    explanation = answer("explain", "float", "other")["json"]["id"]

    stored = [["show", alias] for alias in (*jobs, "imported", "paired")] + [["jobs"], ["logs", "program"]]
    stored += [["explain", explanation]]
    derived = [["diff", "float", "other"], ["compare", "paired"], ["history", "nightly"], ["outliers", "float"]]
    derived += [
        ["show", "float", "--best", "median", "--group-by", "arch"],
        ["roofline", "float", "--model", "dense.onnx"],
    ]
    derived += [
        ["inspect", "dense.onnx"],
        ["graph", "dense.onnx", "--dim", "batch=1", "-s", "auto"],
        ["devices"],
        ["doctor"],
        ["audit"],
    ]
    derived += [
        ["run", "dense.onnx", "--dry-run"],
        ["store", "check"],
        ["store", "gc", "--older-than", "0"],
        ["show", "nothing"],
    ]
    folder.mkdir()
    answer("export", "float", "--format", "bundle", "--models", "-o", "float.bundle")
    (folder / "float.bundle").write_bytes(Path("float.bundle").read_bytes())
    journal = max(Path("home/journals").iterdir(), key=lambda path: path.stat().st_size)  # of "long"
    (folder / "journal").write_bytes(journal.read_bytes())
    with tarfile.open(folder / "home.tar.gz", "w:gz") as archive:
        with sqlite3.connect("home/store.db") as index:
            index.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for path in Path("home/store.db"), Path("dense.onnx"), *Path("home").glob("[bj]*s/*"):
            assert bytes(HERE.parent) not in path.read_bytes(), f"{path} names this checkout"
            member = tarfile.TarInfo(str(path))
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    for name, commands in ("stored", stored), ("derived", derived):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(answer(*words)) + "\n" for words in commands))
    lines = [base64.b64encode(data).decode() for data in said.values() if len(data) < 10_000]
    (folder / "conversation.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "surface":
        (HERE / "surface.txt").write_text("\n".join(surface()) + "\n")
    else:
        with tempfile.TemporaryDirectory(prefix="release-") as scratch:
            os.chdir(scratch)
            os.environ.update(BENCHFLEET_HOME=f"{scratch}/home", LOGNAME="lab", ORT_DISABLE_TELEMETRY="1")
            record(HERE / "released" / sys.argv[1])

"""Finds the engines' client sides: those that are built in, and plug-ins by the entry point `benchfleet.engines`."""

import contextlib
import functools
import importlib
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest
from benchfleet_runner import entry_points
from benchfleet_runner.exits import describe_exit

from .base import GENERATE_HINT, Engine

GROUP = "benchfleet.engines"
# These have entry points too, but reading those would add a twentieth of a second to every run.
BUILT_IN = "onnxruntime", "tensorrt", "torch", "tidl", "command", "openvino", "litert", "llamacpp"
NOT_TELLING = ".json", ".txt", ".bin"  # the suffixes of some models, and of many other files
IMPORT_S = 20.0  # for a plug-in's trial import


def _plug_ins() -> dict[str, list[entry_points.Claim]]:
    return entry_points.claims(GROUP, BUILT_IN)


def packages() -> dict[str, str]:
    """Returns the package of every engine, by the engine's name. It imports none."""
    plug_ins = {name: ", ".join(claim.package for claim in claims) for name, claims in _plug_ins().items()}
    return dict.fromkeys(BUILT_IN, "benchfleet") | plug_ins


def built_in(name: str) -> Engine:
    """Returns the built-in engine of that name, or else what all engines share. It never imports a plug-in."""
    engine: Engine = importlib.import_module(f".{name}", __package__).ENGINE if name in BUILT_IN else Engine()
    return engine


def load(name: str) -> Engine:
    """Returns the engine of that name."""
    name = name.lower()
    return built_in(name) if name in BUILT_IN else _load_plug_in(name, tuple(sys.path))


@functools.cache
def _load_plug_in(name: str, path: tuple[str, ...]) -> Engine:
    """Imports a plug-in, once for each module search `path`."""
    claims = _plug_ins().get(name)
    if not claims:
        hint = suggest(name, packages())
        raise BadInput(
            f"engine: there is no engine called {name}; {hint}\nA plug-in must be installed here too.", "unknown_name"
        )
    broken = f"the engine {name}, of the package {packages()[name]}, cannot be loaded"
    if claims[1:]:
        raise BadInput(f"{broken}: each has one of that name; uninstall all but one", "ambiguous")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # which may be somebody's JSON
            engine = claims[0].entry_point.load()
    except (Exception, SystemExit) as error:
        raise BadInput(f"{broken}: {type(error).__name__}: {error}", "unsupported") from None
    if not isinstance(engine, Engine):
        raise BadInput(
            f"{broken}: {claims[0].entry_point.value} is no instance of benchfleet.engines.Engine", "unsupported"
        )
    return engine


def load_all() -> tuple[dict[str, Engine], dict[str, str]]:
    """Returns the engines that can be loaded, and what is wrong with each of the rest.

    Each plug-in is first imported in a process of its own, so that one that crashes or hangs harms no other.
    """
    plug_ins = list(_plug_ins())
    with ThreadPoolExecutor() as threads:
        trials = dict(
            zip(plug_ins, threads.map(_trial_import, plug_ins, itertools.repeat(tuple(sys.path))), strict=True)
        )
    loaded = {name: built_in(name) for name in BUILT_IN}
    problems = {name: problem for name, problem in trials.items() if problem}
    for name in (name for name in plug_ins if name not in problems):
        try:
            loaded[name] = load(name)
        except BadInput as error:
            problems[name] = str(error)
    return loaded, problems


@functools.cache
def _trial_import(name: str, path: tuple[str, ...]) -> str | None:
    """Says how importing a plug-in would end this process. Returns None if it would not."""
    script = f"import contextlib, {__name__} as r\nwith contextlib.suppress(r.BadInput): r.load({name!r})"
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    quiet = subprocess.DEVNULL
    try:
        status = subprocess.call(
            [sys.executable, "-c", script], stdin=quiet, stdout=quiet, stderr=quiet, env=variables, timeout=IMPORT_S
        )
        failure = status and describe_exit(status)
    except subprocess.TimeoutExpired:
        failure = f"did not end within {IMPORT_S:g} s"
    return f"the engine {name} cannot be loaded: a process that imported it {failure}" if failure else None


def built_in_for(model: PurePath) -> str | None:
    """Returns the name of the first built-in engine that recognises a model, if any does."""
    return next((name for name in BUILT_IN if built_in(name).recognises(model)), None)


def _for_model(model: Path, reference: str) -> str:
    """Returns the name of a model's default engine. `reference` is what the user called the model."""
    if name := built_in_for(model):
        return name
    loaded, problems = load_all()
    names = [name for name, engine in loaded.items() if engine.recognises(model)]
    if names[1:]:
        raise BadInput(f"{' and '.join(names)} each take {reference}; choose one with `engine`", "ambiguous")
    if names:
        return names[0]
    if model.is_dir():
        raise _not_a_file(model, reference)
    known = [f"{engine.models} ({', '.join(engine.suffixes)})" for engine in loaded.values() if engine.suffixes]
    message = (
        f"{reference} is not {', '.join(known)} or a spec (.toml); if it is a model, name its engine with `engine`"
    )
    raise BadInput("\n".join([message, *problems.values()]), "invalid_file")


def choose(name: str | None, model: Path, reference: str, generates: bool = False) -> tuple[str, Engine]:
    """Returns the engine that is named, or else the model's default one, with its name.

    A model that `generates` tokens may be a folder of ONNX files.
    """
    if generates and model.is_dir():
        name = name or built_in_for(model) or "onnxruntime"
        return name, load(name)
    name = name or _for_model(model, reference)
    engine = load(name)
    if model.is_dir() and not engine.takes_folders:
        if default := built_in_for(model):
            raise BadInput(f"{reference} is a folder, which only the {default} engine takes", "invalid_file")
        raise _not_a_file(model, reference)
    return name, engine


def _not_a_file(folder: Path, reference: str) -> BadInput:
    inside = (path for path in sorted(folder.glob("*")) + sorted(folder.glob("*/*")) if path.suffix not in NOT_TELLING)
    example = next((path.relative_to(folder) for path in inside if path.is_file() and built_in_for(path)), None)
    hint = f"name the model in it, such as {PurePath(reference, example)}" if example else "name the model's file"
    if any(folder.glob("gen*_config.json")) or any(folder.glob("decoder_model*.onnx")):
        return BadInput(f"{reference} is the folder of a model that generates tokens. {GENERATE_HINT}", "invalid_file")
    return BadInput(f"{reference} is a folder; {hint}, or an engine that takes folders", "invalid_file")

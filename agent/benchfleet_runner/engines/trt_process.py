"""Builds an engine in a process of its own, so that the builder's gigabytes do not count as the run's memory."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from .. import passes
from ..cuda.driver import open_driver
from ..recorder import Fault, NoRoom
from .trt_build import Plan, Recipe, build
from .trt_library import explained, load_plugins

ENTRY_POINT = Path(__file__).parent.with_name("__main__.py")
RECIPE, RESULT = Path("recipe.pickle"), Path("plan.pickle")


def build_apart(request: dict[str, Any], ordinal: int, recipe: Recipe) -> Plan:
    RECIPE.write_bytes(pickle.dumps(recipe))
    settings = {key: request["settings"][key] for key in ("driver", "cuda", "plugins")}
    asked = {"engine": "tensorrt", "settings": settings, "plugins": request["plugins"], "build_on": ordinal}
    with open(os.devnull, "wb") as records:
        command = [sys.executable, str(ENTRY_POINT), "run", str(records.fileno())]
        status = subprocess.run(
            command, input=json.dumps(asked).encode() + b"\n", pass_fds=[records.fileno()]
        ).returncode
    if status:
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
        hint = "; it may have run out of memory" if status == -signal.SIGKILL else "; see `benchfleet logs`"
        raise Fault(f"TensorRT's builder {how}{hint}")
    result: Plan | tuple[str, str] | str = pickle.loads(RESULT.read_bytes())
    RESULT.unlink()
    if not isinstance(result, Plan):
        raise NoRoom(result) if isinstance(result, str) else Fault(*result)
    return result


def serve(request: dict[str, Any]) -> None:
    """The other end of `build_apart`."""
    settings = request["settings"]
    try:
        with contextlib.closing(open_driver(settings, request["build_on"])), passes.blaming(
            "building failed", explained
        ):
            load_plugins(settings["plugins"], request["plugins"])
            RESULT.write_bytes(pickle.dumps(build(pickle.loads(RECIPE.read_bytes()))))
    except Fault as error:
        RESULT.write_bytes(pickle.dumps((str(error), error.fault)))
    except OSError as error:  # its records go nowhere
        RESULT.write_bytes(pickle.dumps(f"the built engine cannot be kept: {error}"))

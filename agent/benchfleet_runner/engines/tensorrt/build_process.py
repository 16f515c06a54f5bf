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
from typing import TYPE_CHECKING

from ... import passes
from ...cuda.driver import open_driver
from ...faults import Fault, NoRoom
from .building import Recipe, SerializedEngine, build
from .library import explained, load_plugins

if TYPE_CHECKING:
    from ...request import Request
    from .settings import TensorRtSettings

ENTRY_POINT = Path(__file__).parents[2] / "__main__.py"
RECIPE = Path("recipe.pickle")
RESULT = Path("plan.pickle")


def build_in_child(request: Request, ordinal: int, recipe: Recipe) -> SerializedEngine:
    """Has a second runner build the engine on the GPU `ordinal`, and returns it."""
    RECIPE.write_bytes(pickle.dumps(recipe))
    settings = {key: request["settings"][key] for key in ("driver", "cuda", "plugins")}
    build_request = {
        "engine": "tensorrt",
        "action": "build",
        "settings": settings,
        "plugins": request["plugins"],
        "build_on": ordinal,
    }
    with open(os.devnull, "wb") as records:
        command = [sys.executable, str(ENTRY_POINT), "run", str(records.fileno())]
        status = subprocess.run(
            command, input=json.dumps(build_request).encode() + b"\n", pass_fds=[records.fileno()]
        ).returncode
    if status:
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
        hint = "; it may have run out of memory" if status == -signal.SIGKILL else "; see `benchfleet logs`"
        raise Fault(f"TensorRT's builder {how}{hint}")
    result: SerializedEngine | tuple[str, str] | str = pickle.loads(RESULT.read_bytes())
    RESULT.unlink()
    if not isinstance(result, SerializedEngine):
        raise NoRoom(result) if isinstance(result, str) else Fault(*result)
    return result


def serve(request: Request) -> None:
    """Builds the engine in the child that `build_in_child` started."""
    settings: TensorRtSettings = request["settings"]
    try:
        with contextlib.closing(open_driver(settings, request["build_on"])), passes.translate_errors(
            "building failed", explained
        ):
            load_plugins(settings["plugins"], request["plugins"])
            RESULT.write_bytes(pickle.dumps(build(pickle.loads(RECIPE.read_bytes()))))
    except Fault as error:
        RESULT.write_bytes(pickle.dumps((str(error), error.fault)))
    except OSError as error:  # its records go nowhere
        RESULT.write_bytes(pickle.dumps(f"the built engine cannot be kept: {error}"))

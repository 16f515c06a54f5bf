"""The runner's half of each engine: a package with `probe()` and `run(request, recorder)`. Runs on Python 3.5.

A probe gives the engine's `version`, its `devices` with their facts, `runs_code` if its models are programs, and
`runs_programs` if it is of no use without those of the agent's config.
An engine that writes a `recover` record has `recover()` too, which is called in a new process if the run fails.
"""

import importlib
import sys
from typing import Any, Dict

from ..recorder import Absent, Fault

OLDEST_PYTHON = {"onnxruntime": (3, 8), "tensorrt": (3, 8), "torch": (3, 8), "tidl": (3, 5), "command": (3, 5)}


def load(name: str) -> Any:
    """Imports an engine's package. Raises if there is none, or if this Python is too old for it."""
    if name not in OLDEST_PYTHON:
        raise Fault("this agent has no engine called {}; upgrade it".format(name))
    if sys.version_info < OLDEST_PYTHON[name]:
        raise Absent("the {} engine needs Python {}.{} or newer".format(name, *OLDEST_PYTHON[name]))
    return importlib.import_module("." + name, __name__)


def probe() -> Dict[str, Any]:
    """Returns each engine's probe, and the devices of each kind of accelerator."""
    engines = {name: _try_probe(lambda name: load(name).probe(), name) for name in OLDEST_PYTHON}
    return {"engines": engines, "kinds": {"cuda": _try_probe(_gpus)} if sys.version_info >= (3, 6) else {}}


def _gpus() -> Dict[str, Any]:
    from ..cuda.devices import devices

    return {"devices": devices()}


def _try_probe(probe: Any, *arguments: str) -> Dict[str, Any]:
    """Returns what `probe` does, or else why it failed: `absent` if nothing is wrong, else the `problem`."""
    try:
        return dict(probe(*arguments))
    except Exception as error:
        missing = isinstance(error, ImportError) and error.name in ("numpy", *arguments)
        return {"absent" if missing or isinstance(error, Absent) else "problem": str(error)[:500]}

"""The runner's half of each engine: a module with `probe()` and `run(request, recorder)`. Runs on Python 3.5."""

import importlib
import sys
from typing import Any, Dict

from ..recorder import Fault

OLDEST_PYTHON = {"onnxruntime": (3, 8)}


def load(name: str) -> Any:
    if name not in OLDEST_PYTHON:
        raise Fault("this agent has no engine called {}; upgrade it".format(name))
    if sys.version_info < OLDEST_PYTHON[name]:
        raise Fault("the {} engine needs Python {}.{} or newer".format(name, *OLDEST_PYTHON[name]))
    return importlib.import_module("." + name, __name__)


def probe() -> Dict[str, Dict[str, Any]]:
    """For each engine, its `version` and `devices`, or the `problem` that keeps this interpreter from running it."""
    return {name: _probe(name) for name in OLDEST_PYTHON}


def _probe(name: str) -> Dict[str, Any]:
    try:
        return dict(load(name).probe())
    except Exception as error:
        return {"problem": str(error)[:500]}

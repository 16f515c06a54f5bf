"""Finds the runner side of each engine. Runs on Python 3.5.

A runner side is a module with these members:

- `create_session(request, recorder)`, which returns a `Session`;
- `probe()`, which gives the engine's `version` and its `devices` with their facts. It may add a `note`, `features`,
  `runs_code` if its models are programs, and `runs_programs` if it is of no use without those of the agent's config,
  or without the one that it names as `program`;
- `SPEC_KEYS`, the options and `collect` keys that it understands, unless it is one of the first release's engines;
- `recover(request)` if it writes a `recover` record. That is called in a new process if the run fails.
"""

import importlib
import sys
from collections import OrderedDict
from typing import Any, Dict, List, Optional

from ..entry_points import Claim, claims
from ..faults import Absent, Fault

GROUP = "benchfleet.runners"
# The built-in engines. They need no entry point, since a vendor's Python runs this package without installing it.
OLDEST_PYTHON = OrderedDict(
    [
        ("onnxruntime", (3, 8)),
        ("tensorrt", (3, 8)),
        ("torch", (3, 8)),
        ("tidl", (3, 5)),
        ("command", (3, 5)),
        ("openvino", (3, 8)),
        ("litert", (3, 8)),
        ("llamacpp", (3, 8)),
    ]
)


def plug_ins() -> Dict[str, List[Claim]]:
    return claims(GROUP, OLDEST_PYTHON)


def load(name: str, conditions: Optional[Dict[str, str]] = None) -> Any:
    """Imports an engine's runner side. For a plug-in, it adds the package and its version to `conditions`."""
    if name in OLDEST_PYTHON:
        if sys.version_info < OLDEST_PYTHON[name]:
            raise Absent("the {} engine needs Python {}.{} or newer".format(name, *OLDEST_PYTHON[name]))
        return importlib.import_module("." + name, __name__)
    offers = plug_ins().get(name)
    if not offers:
        raise Fault("this agent has no engine called {}; install its package, or upgrade the agent".format(name))
    packages = ["{} {}".format(claim.package, claim.version) for claim in offers]
    if packages[1:]:
        raise Fault("{} each have an engine called {}; uninstall all but one".format(" and ".join(packages), name))
    if conditions is not None:
        conditions["engine_package"] = packages[0]
    return offers[0].entry_point.load()

"""The torch engine. Importing torch takes seconds, so the probe only looks at it, and a run imports the rest."""

from __future__ import annotations

import importlib.util
import os
import runpy
from typing import TYPE_CHECKING, Any

from ...cuda import compatibility, devices, driver
from ...faults import Absent, Fault
from ...recorder import Recorder
from ...session import Session

if TYPE_CHECKING:
    from ...request import Request

OLDEST = 2, 5  # the first that can move an exported program to another device


def probe() -> dict[str, Any]:
    package = importlib.util.find_spec("torch")
    if not (package and package.origin):
        raise Absent("it is not installed")
    build = runpy.run_path(os.path.join(os.path.dirname(package.origin), "version.py"))
    version = build["__version__"]
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        raise Absent(f"torch {version} is older than {OLDEST[0]}.{OLDEST[1]}")
    report = {"version": version, "devices": {"cpu": {}}, "runs_code": True}
    if devices.usable():
        try:
            if not build.get("cuda"):
                raise Absent(f"torch {version} was built without CUDA")
            compatibility.check_torch(version, build["cuda"])
            driver.usable()
            report["devices"].update(devices.usable())
        except Fault as error:
            report["note"] = f"runs on the CPU alone: {error}"
    return report


def create_session(request: Request, recorder: Recorder) -> Session:
    from .session import TorchSession

    return TorchSession(request, recorder)

"""The OpenVINO engine, on its CPU, GPUs and NPUs."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

from ...faults import Absent

if not importlib.util.find_spec("openvino"):
    raise Absent("it is not installed; run: pip install 'benchfleet[openvino]'")

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin for a while after they start
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# The package would import its converter, which is slow to load, and is what sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

from .compiling import accelerators  # noqa: E402
from .session import VERSION, OpenVinoSession  # noqa: E402

SPEC_KEYS = "generate", "collect.profile", "collect.layers", "options.precision", "options.threads", "options.pinning"
create_session = OpenVinoSession


def probe() -> dict[str, Any]:
    core = ov.Core()
    devices: dict[str, dict[str, str]] = {"cpu": {}}
    for device, name in accelerators(core).items():
        devices[device] = {device.partition(":")[0]: core.get_property(name, "FULL_DEVICE_NAME")}
    return {"version": VERSION, "devices": devices}

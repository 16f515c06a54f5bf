"""The TensorRT engine. Importing TensorRT is slow and can crash without a GPU, so that comes late."""

from __future__ import annotations

from typing import Any

from ..cuda import devices, driver
from ..recorder import Absent, Recorder


def probe() -> dict[str, Any]:
    if not any(map(driver.is_installed, ("tensorrt", "tensorrt_rtx"))):
        raise Absent("it is not installed")
    gpus = devices.devices()
    driver.installed()
    from . import trt_library

    found = dict(gpus)
    if gpus["cuda:0"]["gpu_integrated"] == "true":
        found.update({f"dla:{core}": gpus["cuda:0"] for core in range(trt_library.dla_cores())})
    return {"version": trt_library.VERSION, "devices": found}


def run(request: dict[str, Any], recorder: Recorder) -> None:
    recorder.begin("load")
    from . import trt_run

    trt_run.run(request, recorder)

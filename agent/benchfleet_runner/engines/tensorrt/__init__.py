"""The TensorRT engine. Importing TensorRT is slow and can crash without a GPU, so that comes late."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...cuda import compatibility, devices, driver
from ...faults import Absent, Fault
from ...recorder import Recorder
from ...session import Session

if TYPE_CHECKING:
    from ...request import Request

OLDEST_GPUS = [((10, 5), 7.5), ((9, 0), 7.0)]  # from a version on, the least compute capability


def probe() -> dict[str, Any]:
    if not any(map(driver.is_installed, ("tensorrt", "tensorrt_rtx"))):
        raise Absent("it is not installed")
    gpus = devices.devices()
    compatibility.check_tensorrt(is_rtx=not driver.is_installed("tensorrt"))  # first, since a wrong one can crash
    driver.usable()
    from .library import API, VERSION, dla_cores

    cores = dla_cores()
    least = next((least for since, least in OLDEST_GPUS if since <= API), 0)
    supported = {name: facts for name, facts in gpus.items() if float(facts["compute_capability"]) >= least}
    too_old = f"needs compute capability {least}, which {', '.join(sorted(gpus.keys() - supported.keys()))} lacks"
    if not supported:
        raise Fault(f"TensorRT {VERSION} {too_old}; install an older one", "lab")
    note = {"note": too_old} if len(supported) < len(gpus) else {}
    if gpus["cuda:0"]["gpu_integrated"] == "true":
        supported.update({f"dla:{core}": gpus["cuda:0"] for core in range(cores)})
    return {"version": VERSION, "devices": supported, "features": ["tensorrt_options"], **note}


def create_session(request: Request, recorder: Recorder) -> Session:
    from .session import TensorRtSession

    return TensorRtSession(request, recorder)


def build(request: Request) -> None:
    """Builds an engine, in the second runner that a session starts for that."""
    from . import build_process

    build_process.serve(request)

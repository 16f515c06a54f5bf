"""Whether the installed packages suit the NVIDIA driver, and if not, the command that mends it."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from importlib import metadata

from ..recorder import Fault
from . import devices

_BINDINGS_NEED = {13: (12, 8)}  # the oldest driver for a major version, where that is not its own


def driver_cuda() -> tuple[int, int]:
    """The newest CUDA that the driver can run."""
    major, minor = devices.devices()["cuda:0"]["cuda"].split(".")
    return int(major), int(minor)


def _mismatch(package: str, built_for: int, *pip: str) -> Fault:
    has = "{}.{}".format(*driver_cuda())
    command = " && ".join(f"{shlex.quote(sys.executable)} -m pip {each}" for each in pip)
    return Fault(f"{package} is for CUDA {built_for}, and the driver has {has}; run: {command}", "lab")


def check_bindings() -> None:
    from cuda import bindings

    major, own = int(bindings.__version__.partition(".")[0]), driver_cuda()[0]
    if driver_cuda() < _BINDINGS_NEED.get(major, (major, 0)):
        fitting = f"'cuda-bindings=={own}.*'" if own >= 12 else "pycuda"
        raise _mismatch(f"cuda-bindings {bindings.__version__}", major, f"install {fitting}")


def check_tensorrt(is_rtx: bool) -> None:
    """NVIDIA's wheels have their CUDA in their names. A system package, as on a Jetson, came with its driver."""
    stem, own = "tensorrt-rtx" if is_rtx else "tensorrt", driver_cuda()[0]
    names = {re.sub("[_.]", "-", (each.metadata["Name"] or "").lower()) for each in metadata.distributions()}
    matches = (re.fullmatch(stem + r"(-cu(\d+))?(-libs|-bindings)?", name) for name in sorted(names))
    wheels = {match[0]: int(match[2] or 0) for match in matches if match}
    if max(wheels.values(), default=0) > own:
        # A Jetson has no wheels of its own: without pip's, the system's package shows again.
        fitting = [] if devices.devices()["cuda:0"]["gpu_integrated"] == "true" else [f"install {stem}-cu{own}"]
        raise _mismatch("TensorRT", max(wheels.values()), f"uninstall -y {' '.join(wheels)}", *fitting)


def check_torch(version: str, cuda: str) -> None:
    if (major := int(cuda.partition(".")[0])) > driver_cuda()[0]:
        has = "{}.{}".format(*driver_cuda())
        told = f"torch {version} is for CUDA {major}, and the driver has {has}; install torch's build for that"
        # pip's default torch is for CUDA 12 up to 2.10, on x86-64 alone.
        if driver_cuda()[0] == 12 and platform.machine() == "x86_64":
            told += f", as with: {shlex.quote(sys.executable)} -m pip install 'torch<2.11'"
        raise Fault(told, "lab")

"""Checks that the installed packages suit the NVIDIA driver. If not, the error gives the command that fixes it."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from importlib import metadata

from ..faults import Fault
from . import devices

_BINDINGS_NEED = {13: (12, 8)}  # the oldest driver for a major version, where that is not its own


def driver_cuda() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver can run."""
    major, minor = devices.devices()["cuda:0"]["cuda"].split(".")
    return int(major), int(minor)


def _mismatch(package: str, built_for: int, *pip: str) -> Fault:
    driver_version = "{}.{}".format(*driver_cuda())
    command = " && ".join(f"{shlex.quote(sys.executable)} -m pip {arguments}" for arguments in pip)
    return Fault(f"{package} is for CUDA {built_for}, and the driver has {driver_version}; run: {command}", "lab")


def check_bindings() -> None:
    from cuda import bindings

    major = int(bindings.__version__.partition(".")[0])
    driver_major = driver_cuda()[0]
    if driver_cuda() < _BINDINGS_NEED.get(major, (major, 0)):
        fitting = f"'cuda-bindings=={driver_major}.*'" if driver_major >= 12 else "pycuda"
        raise _mismatch(f"cuda-bindings {bindings.__version__}", major, f"install {fitting}")


def check_tensorrt(is_rtx: bool) -> None:
    """Raises if a TensorRT wheel is for a newer CUDA than the driver's.

    NVIDIA's wheels have their CUDA in their names. A system package, as on a Jetson, came with its driver.
    """
    stem = "tensorrt-rtx" if is_rtx else "tensorrt"
    driver_major = driver_cuda()[0]
    names = {
        re.sub("[_.]", "-", (distribution.metadata["Name"] or "").lower()) for distribution in metadata.distributions()
    }
    matches = (re.fullmatch(stem + r"(-cu(\d+))?(-libs|-bindings)?", name) for name in sorted(names))
    wheels = {match[0]: int(match[2] or 0) for match in matches if match}
    if max(wheels.values(), default=0) > driver_major:
        # A Jetson has no wheels of its own: without pip's, the system's package shows again.
        fitting = (
            [] if devices.devices()["cuda:0"]["gpu_integrated"] == "true" else [f"install {stem}-cu{driver_major}"]
        )
        raise _mismatch("TensorRT", max(wheels.values()), f"uninstall -y {' '.join(wheels)}", *fitting)


def check_torch(version: str, cuda: str) -> None:
    if (major := int(cuda.partition(".")[0])) > driver_cuda()[0]:
        driver_version = "{}.{}".format(*driver_cuda())
        message = (
            f"torch {version} is for CUDA {major}, and the driver has {driver_version}; install torch's build for that"
        )
        # pip's default torch is for CUDA 12 up to 2.10, on x86-64 alone.
        if driver_cuda()[0] == 12 and platform.machine() == "x86_64":
            message += f", as with: {shlex.quote(sys.executable)} -m pip install 'torch<2.11'"
        raise Fault(message, "lab")

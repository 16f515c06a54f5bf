"""The installed TensorRT, 8.5 to 11 or TensorRT-RTX, and what its versions disagree on.

In this package a variable that holds one of TensorRT's objects is named for its class: `builder`, `network`,
`parser`, `config`, `profile`, `runtime`, `engine`, `context`, `inspector`, `layer`, `tensor`. A test relies on that to
check every use against the real packages.
"""

from __future__ import annotations

import ctypes
import importlib
import os
from typing import Any, Callable

from ...cuda.driver import fault, is_installed
from ...faults import Absent, Fault

IS_RTX = not is_installed("tensorrt")
trt: Any = importlib.import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
VERSION: str = ("rtx-" if IS_RTX else "") + trt.__version__
# TensorRT-RTX counts from 1, and has the API of 11.
API = (11, 0) if IS_RTX else tuple(int(part) for part in trt.__version__.split(".")[:2])
if API < (8, 5):
    raise Absent(f"TensorRT {VERSION} is older than 8.5")

DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}


def type_name(dtype: Any) -> str:
    return DTYPES.get(dtype.name, str(dtype.name).lower())


def member(enumeration: str, name: str) -> Any:
    """Returns a member of an enumeration, such as `BuilderFlag.DIRECT_IO`. Raises if this version lacks it."""
    value = getattr(getattr(trt, enumeration, None), name.upper(), None)
    if value is None:
        raise Fault(f"TensorRT {VERSION} has no {enumeration}.{name.upper()}; leave that option out")
    return value


def data_type(name: str) -> Any:
    return member("DataType", {"fp32": "FLOAT", "fp16": "HALF"}.get(name, name))


class Log(trt.ILogger):  # type: ignore[misc]
    """A logger that keeps TensorRT's errors.

    Its calls return None or raise a bare error, and tell only their logger why.
    """

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if severity.name != "VERBOSE":
            print(f"[{severity.name[0]}] [TRT] {message}")
        if severity.name.endswith("ERROR"):
            self.errors.append(message)

    def failure(self, what: str) -> Fault:
        return fault(what, " | ".join(self.errors[:1] + self.errors[1:][-2:]) or "TensorRT gave no reason")


LOG = Log()  # TensorRT keeps the first logger that it is given, for the life of the process


def explained(what: str, error: Exception) -> Fault:
    """Returns the Fault for an exception of the bindings, with the logger's reason."""
    return LOG.failure(f"{what} ({' '.join(str(error).split())})") if LOG.errors else fault(what, error)


def checked(what: str, call: Callable[[], Any]) -> Any:
    """Returns the result of a call that may fail by raising, and then raises with the logger's reason."""
    try:
        return call()
    except RuntimeError:
        raise LOG.failure(what) from None


def new_runtime() -> Any:
    """Makes a runtime. This is the first call that reaches the driver, so a failure is the lab's fault."""
    try:
        return trt.Runtime(LOG)
    except TypeError:  # pybind11's, for a factory that gave nothing
        raise Fault(f"{LOG.failure(f'TensorRT {VERSION} cannot start on this driver')}", "lab") from None


def dla_cores() -> int:
    runtime = new_runtime()
    return int(runtime.num_DLA_cores)


def load_plugins(names: list[str], configured: dict[str, str]) -> list[str]:
    """Loads TensorRT's own plugins and the named ones of the agent's config. Returns the paths of the latter."""
    trt.init_libnvinfer_plugins(LOG, "")
    for name in names:
        if name not in configured:
            available = f"it has {', '.join(configured)}" if configured else "it has none"
            raise Fault(
                f"options.plugins: this agent's agent.toml has no plugin called {name} under [plugins]; {available}"
            )
    paths = [os.path.expanduser(configured[name]) for name in names]
    for name, path in zip(names, paths):
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # which is enough for one that registers itself
        except OSError as error:
            raise Fault(f"the plugin {name} cannot be loaded: {error}") from None
        if API >= (8, 6) and hasattr(library, "setLoggerFinder"):
            registry = trt.get_plugin_registry()
            if not registry.load_library(path):
                raise LOG.failure(f"the plugin {name} cannot be registered")
    return paths

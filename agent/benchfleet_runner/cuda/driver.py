"""The few CUDA calls that the loop needs. Streams and events are the back end's own objects."""

from __future__ import annotations

import importlib
import importlib.util
import re
from typing import TYPE_CHECKING, Any, Callable, Protocol

from ..faults import Absent, Fault
from . import compatibility

if TYPE_CHECKING:
    from ..request import GpuSettings

BACK_ENDS = {"cuda-bindings": ("cuda.bindings", "bindings"), "pycuda": ("pycuda", "pycuda")}  # package, our module

# Words of the errors that mean a sick or busy device, as CUDA names them and as it describes them.
_LAB_ERRORS = (
    "ecc uncorrectable|uncorrectable ecc|nvlink uncorrectable|uncorrectable nvlink|error no device|capable device|"
    "device unavailable|system not (ready|yet initialized)|system driver mismatch"
)


class Driver(Protocol):
    """A back end for CUDA's driver API. It works in a GPU's primary context, which TensorRT and torch use too."""

    name: str
    version: str

    def stream(self) -> Any: ...

    def handle(self, stream: Any) -> int:
        """Returns the stream as the integer that other libraries take."""

    def event(self, spin: bool) -> Any:
        """Makes an event. With `spin`, waiting for it keeps a core busy instead of sleeping."""

    def record(self, event: Any, stream: Any) -> None: ...

    def wait(self, stream: Any, event: Any) -> None:
        """Makes the stream's later work wait for the event. The host does not wait."""

    def synchronize(self, event: Any) -> None:
        """Blocks the host until the event has happened."""

    def finish(self, stream: Any) -> None:
        """Blocks the host until the stream is empty."""

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Returns the time between two events. It is a float32, so it is precise only for near events."""

    def allocate(self, size: int) -> int:
        """Returns the address of new device memory, which lasts as long as the process."""

    def pinned(self, size: int) -> Any:
        """Returns a page-locked array of bytes."""

    def upload(self, address: int, host: Any, stream: Any) -> None: ...

    def download(self, host: Any, address: int, stream: Any) -> None: ...

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Makes a CUDA graph of what `enqueue` puts on the stream, and returns what launches it."""

    def close(self) -> None: ...


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


def installed() -> list[str]:
    return [name for name, (package, _) in BACK_ENDS.items() if is_installed(package)]


def usable(wanted: str | None = None) -> str:
    """Returns the back end to use: the wanted one, or else the first that is installed and suits the driver."""
    names = [name for name in installed() if wanted in (None, name)]
    if wanted and not names:
        raise Fault(f"options.driver is {wanted}, which is not installed in this environment")
    if not names:
        raise Absent("neither cuda-bindings nor pycuda is installed")
    try:
        if names[0] == "cuda-bindings":
            compatibility.check_bindings()
    except Fault as error:
        if not names[1:]:
            raise Fault(str(error), "job" if wanted else "lab") from None
        return names[1]
    return names[0]


def open_driver(settings: GpuSettings, ordinal: int) -> Driver:
    name = usable(settings["driver"])
    if name == "pycuda" and settings["cuda"]["cuda_graph"]:
        raise Fault("PyCUDA has no CUDA graphs; install cuda-bindings, or turn timing.cuda_graph off")
    driver: Driver = importlib.import_module(f".{BACK_ENDS[name][1]}", __package__).open_device(ordinal)
    return driver


def fault(what: str, error: object) -> Fault:
    """Returns the Fault for an error on the GPU, which blames the lab if the device caused it."""
    text = " ".join(str(error).split())
    words = text.lower().replace("_", " ")
    if re.search("out ?of ?memory", words):
        return Fault(f"the GPU ran out of memory: {text}; use smaller shapes or fewer streams")
    return Fault(f"{what}: {text}", "lab" if re.search(_LAB_ERRORS, words) else "job")

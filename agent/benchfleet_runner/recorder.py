"""Writes the records that a runner sends to its agent. Runs on Python 3.5."""

import contextlib
import json
import signal
from typing import IO, Any, Iterator, List, NamedTuple, Optional, Sequence, Set  # noqa: F401

from . import records
from .faults import Fault

PIECE = 1 << 20
REPORT_EVERY_NS = 500000000  # how often a loop tells of its progress


class Tensor(NamedTuple("Tensor", [("dtype", str), ("shape", Sequence[int]), ("data", memoryview)])):
    """A tensor that needs no numpy. `data` is the raw little-endian values; for the type "string" it is a JSON list."""

    @classmethod
    def from_numpy(cls, array: Any) -> "Tensor":
        """Returns a tensor that shares the array's memory, if that is contiguous."""
        if array.dtype.kind in "OU":
            return cls("string", array.shape, memoryview(json.dumps(array.ravel().tolist()).encode()))
        return cls(array.dtype.name, array.shape, array.ravel().view("uint8").data)

    def numpy(self) -> Any:
        """Returns an array that shares the tensor's memory."""
        import numpy as np

        if self.dtype == "string":
            return np.array(json.loads(bytes(self.data).decode()), object).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def peak_kibibytes() -> Optional[int]:
    """Returns this process's peak resident memory.

    The maximum of getrusage survives exec, so it would count the parent's memory.
    """
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM:"))
    return None


class Recorder:
    """The runner's end of the record pipe, with a method for each kind of record. `agent` is the runner's stdin."""

    def __init__(self, pipe: IO[bytes], agent: IO[bytes]) -> None:
        self._pipe = pipe
        self._agent = agent
        self.releases = False
        self.dumped = set()  # type: Set[str]  # the names of the layers that it has written

    def write(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        self._pipe.write(records.encode(dict(fields, kind=kind), body))
        self._pipe.flush()

    def begin(self, name: str) -> None:
        """Starts a pass that measures no time."""
        self.write("pass", name=name, quiet=False)

    @contextlib.contextmanager
    def quiet(self, name: str) -> Iterator[None]:
        """Encloses a pass that measures time. It starts once the agent has stopped moving bulk data."""
        self.write("pass", name=name, quiet=True)
        if not self._agent.readline():
            raise Fault("the agent has gone", "lab")
        yield
        self.begin("collect")

    def must_release(self) -> None:
        """Has the engine's objects destroyed before the process ends, even if the run is stopped."""
        self.releases = True
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self.write("release")

    def conditions(self, **values: Any) -> None:
        self.write("conditions", values=values)

    def metric(self, name: str, value: float, unit: str, better: str = "lower") -> None:
        if better not in ("lower", "higher"):
            raise Fault("the engine's metric {} must be better lower or higher, not {!r}".format(name, better))
        self.write(
            "metric", name=name, value=value if isinstance(value, int) else float(value), unit=unit, better=better
        )

    def warning(self, code: str, message: str) -> None:
        self.write("warning", code=code, message=message)

    def missing_layers(self, names: List[str], reason: str) -> None:
        """Warns of the tensors that could not be dumped, if there are any."""
        if names:
            some = ", ".join(names[:3]) + (", ..." if names[3:] else "")
            self.warning(
                "layers_missing", "{} of the chosen tensors were not dumped ({}): {}.".format(len(names), some, reason)
            )

    def peak_memory(self) -> None:
        kibibytes = peak_kibibytes()
        if kibibytes:
            self.metric("peak_memory_mib", kibibytes / 1024, "MiB")

    def tensor(self, role: str, name: str, tensor: Tensor, sample: int = 0, **extra: Any) -> None:
        """Writes an "input", "output", "layer" or "dump_output" in pieces, so that no reader need hold it whole."""
        header = {"role": role, "name": name, "sample": sample, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        header.update((key, value) for key, value in extra.items() if value is not None)
        if role == "layer":
            self.dumped.add(name)
        size = len(tensor.data)
        for offset in range(0, max(size, 1), PIECE):
            self.write("tensor", bytes(tensor.data[offset : offset + PIECE]), offset=offset, size=size, **header)

    def file(self, name: str, data: bytes) -> None:
        """Records a file of the engine's own, such as what it built."""
        for offset in range(0, len(data), PIECE):
            self.write("file", data[offset : offset + PIECE], name=name)


def format_shape(shape: Sequence[Any]) -> str:
    return "x".join(map(str, shape)) or "a scalar"

"""What a runner tells its agent, one method to a kind of record. Runs on Python 3.5."""

import contextlib
import signal
from typing import IO, Any, Iterator, List, NamedTuple, Optional, Sequence

from . import records

PIECE = 1 << 20
REPORT_EVERY_NS = 500000000  # how often a loop tells of its progress

# `data` is the raw little-endian values; for the type "string" it is a JSON list.
Tensor = NamedTuple("Tensor", [("dtype", str), ("shape", Sequence[int]), ("data", memoryview)])


class Fault(Exception):
    """Ends the run with a message for the user. `fault` says whose it is: the "job" or the "lab"."""

    def __init__(self, message: str, fault: str = "job") -> None:
        super().__init__(message)
        self.fault = fault


class BadData(Fault):
    """The job's samples or labels are wrong."""


class NoRoom(Fault):
    """What the run writes does not fit the disk."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "lab")


class Absent(Fault):
    """Something that a host need not have, such as an engine or a GPU, is not there."""


def peak_kibibytes() -> Optional[int]:
    """Not by getrusage: its maximum survives exec, so it would count the parent's memory."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"VmHWM:"))
    return None


class Recorder:
    def __init__(self, pipe: IO[bytes], agent: IO[bytes]) -> None:
        self._pipe = pipe
        self._agent = agent
        self.releases = False

    def write(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        self._pipe.write(records.encode(dict(fields, kind=kind), body))
        self._pipe.flush()

    def begin(self, name: str) -> None:
        self.write("pass", name=name, quiet=False)

    @contextlib.contextmanager
    def quiet(self, name: str) -> Iterator[None]:
        """A pass that measures time. It starts once the agent has stopped moving bulk data."""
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
        self.write("metric", name=name, value=value, unit=unit, better=better)

    def warning(self, code: str, message: str) -> None:
        self.write("warning", code=code, message=message)

    def missing_layers(self, names: List[str], why: str) -> None:
        if names:
            some = ", ".join(names[:3]) + (", ..." if names[3:] else "")
            self.warning(
                "layers_missing", "{} of the chosen tensors were not dumped ({}): {}.".format(len(names), some, why)
            )

    def peak_memory(self) -> None:
        kibibytes = peak_kibibytes()
        if kibibytes:
            self.metric("peak_memory_mib", kibibytes / 1024, "MiB")

    def tensor(self, role: str, name: str, tensor: Tensor, sample: int = 0, **about: Any) -> None:
        """Writes an "input", "output", "layer" or "dump_output" in pieces, so that no reader need hold it whole."""
        described = {"role": role, "name": name, "sample": sample, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        described.update((key, value) for key, value in about.items() if value is not None)
        size = len(tensor.data)
        for offset in range(0, max(size, 1), PIECE):
            self.write("tensor", bytes(tensor.data[offset : offset + PIECE]), offset=offset, size=size, **described)

    def file(self, name: str, data: bytes) -> None:
        """Something of the engine's own that is worth keeping, such as what it built."""
        for offset in range(0, len(data), PIECE):
            self.write("file", data[offset : offset + PIECE], name=name)


def format_shape(shape: Sequence[Any]) -> str:
    return "x".join(map(str, shape)) or "a scalar"

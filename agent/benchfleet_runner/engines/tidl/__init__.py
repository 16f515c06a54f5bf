"""The TIDL engine, for the EVEs and DSPs of TI's AM57x. This package runs on Python 3.5 with the standard library.

TI's module aborts where others would raise, so all that can be checked is checked before it is called.
"""

import os
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Dict, Iterable, List, Optional, Tuple  # noqa: F401

from ...faults import Absent, Fault, Unchecked
from ...recorder import Recorder, Tensor
from ...session import Session, Tensors
from . import board, layer_dump, loop
from .allocation import allocate_for_dump, allocate_for_timing, allocation_warnings
from .workers import Worker as Worker
from .workers import Workers

if TYPE_CHECKING:
    from ...request import Request
    from .settings import TidlSettings

NEW_NETWORK_BYTES = 484384  # the size of a network file in the format of TIDL 1.3


def probe() -> Dict[str, Any]:
    tidl = board.import_tidl()
    eves, dsps = board.count_cores_in_child()
    facts = {"eves": str(eves), "dsps": str(dsps)}
    memory = board.shared_memory()
    if memory:
        facts["shared_memory_mib"] = str(memory.total >> 20)
    return {"version": tidl.__version__, "devices": {"tidl": facts}}


def recover(request: "Request") -> None:
    """Frees the shared memory that a dead runner held."""
    print(board.clean_heaps())


class TidlSession(Session):
    """A network on the board's cores, which take frames in turn."""

    def start(self) -> None:
        recorder = self.recorder
        settings = self.settings  # type: TidlSettings
        recorder.write("recover")
        try:
            self._tidl = tidl = board.import_tidl()
        except Absent as error:
            raise Fault("the module tidl has gone: {}".format(error), "lab") from None
        recorder.conditions(engine_version=tidl.__version__)
        board.clean_heaps()  # of what anyone's crash has left
        cores = board.count_cores(tidl)
        if not any(cores):
            raise Fault(board.NO_CORES, "lab")
        if settings.get("health_check") and not board.use_example(settings):
            raise Unchecked("TI's example network is not on the board, so no frame was run.")
        if os.path.getsize(settings["network"]) == NEW_NETWORK_BYTES and tidl.__version__ < "01.03":
            message = (
                "the network has the format of TIDL 1.3, and this board has {}; import it with that version's tool"
            )
            raise Fault(message.format(tidl.__version__))

        self._memory = board.shared_memory()
        self._file_bytes = os.path.getsize(settings["network"]) + os.path.getsize(settings["parameters"])
        self._allocation = allocation = allocate_for_timing(settings, cores, self._memory, self._file_bytes)
        recorder.conditions(dsp_layers=settings["dsp_layers"] if allocation.pipeline else [], **allocation._asdict())
        for code, message in allocation_warnings(allocation, settings):
            recorder.warning(code, message)
        self._frames = _read_frames(settings, recorder)
        self._workers = None  # type: Optional[Workers]

    def load(self) -> None:
        self._open(self._allocation)

    def _open(self, allocation: Any, dump: bool = False) -> Workers:
        """Returns the open workers, or else new ones."""
        if not self._workers:
            self._workers = Workers(self._tidl, self.settings, allocation, len(self._frames[0]), dump=dump)
            self.resources.callback(self._close)
        return self._workers

    def _close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def inputs(self) -> Tensors:
        frames = self.settings["frames"]
        return {"input": Tensor(frames["dtype"], [1] + frames["shape"][1:], self._frames[0])}

    def measure(self, inputs: Tensors) -> int:
        with self.recorder.quiet("timing"):
            workers = self._open(self._allocation).all
            self._outputs = loop.measure(workers, self._frames, self.settings["timing"], self.recorder)
        self._close()  # TIDL's quantisation follows the frames that a core has seen, so each pass takes new workers
        return len(self._outputs)

    def outputs(self) -> Tensors:
        first = self._outputs[0]
        expected = sum(output["size"] for output in self.settings["outputs"])
        if len(first) != expected:
            message = "TIDL's output buffer has {} bytes, but the network file declares {}"
            raise Fault(message.format(len(first), expected))
        if "reference" in self.settings:
            with open(self.settings["reference"], "rb") as file:
                if first != file.read():
                    for name, tensor in _split(self._outputs, self.settings).items():  # for whoever looks into it
                        self.recorder.tensor("output", name, tensor)
                    raise Fault("TI's example network does not give its known output")
            self.recorder.conditions(known_output=True)
        return _split(self._outputs, self.settings)

    def infer(self, inputs: Tensors) -> Tensors:
        worker = self._open(self._allocation).all[0]
        worker.input[:] = inputs["input"].data
        worker.start(0)
        worker.wait()
        return _split([bytes(worker.output)], self.settings)

    def layers(self) -> List[str]:
        return []  # `layer_dump` checks for them

    def dump(self, inputs: Tensors) -> Iterable[Tuple[str, Tensor]]:
        """Records the layers itself, since each comes with its scale and its file."""
        self._close()
        allocation = allocate_for_dump(self._allocation, self.settings, self._memory, self._file_bytes)
        worker = self._open(allocation, dump=True).all[0]
        layer_dump.dump(worker, self._frames[0], self.settings["dump"], self.recorder)
        return []

    def fault(self, what: str, error: Exception) -> Fault:
        is_tidls = type(error).__name__ == "TidlError"  # which the coordinator explains
        return Fault(str(error)) if is_tidls else super().fault(what, error)


create_session = TidlSession


def _split(frames: List[bytes], settings: "TidlSettings") -> Dict[str, Tensor]:
    """Splits the frames' output buffers, in which outputs lie end to end.

    Each output becomes one tensor, with a row to each frame.
    """
    start = 0
    tensors = OrderedDict()
    for output in settings["outputs"]:
        values = b"".join(frame[start : start + output["size"]] for frame in frames)
        tensors[output["name"]] = Tensor(output["dtype"], [len(frames)] + output["shape"], memoryview(values))
        start += output["size"]
    return tensors


def _read_frames(settings: "TidlSettings", recorder: Recorder) -> List[memoryview]:
    spec = settings["frames"]
    with open(spec["file"], "rb") as file:
        data = memoryview(file.read())
    if settings["keep_inputs"] or len(data) <= 1 << 20:
        recorder.tensor("input", "input", Tensor(spec["dtype"], spec["shape"], data))
    size = len(data) // spec["shape"][0]
    return [data[start : start + size] for start in range(0, len(data), size)]

"""The TIDL engine, for the EVEs and DSPs of TI's AM57x. This package runs on Python 3.5 with the standard library.

TI's module aborts where others would raise, so all that can be checked is checked before it is called.
"""

import contextlib
import functools
import os
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Dict, List, Tuple

from ...recorder import Absent, Fault, Recorder, Tensor
from . import board, layer_dump, loop
from .allocation import allocate_for_dump, allocate_for_timing, allocation_warnings
from .workers import Worker, Workers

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


def recover() -> None:
    """Frees the shared memory that a dead runner held."""
    print(board.clean_heaps())


def run(request: "Request", recorder: Recorder) -> None:
    recorder.begin("load")
    recorder.write("recover")
    try:
        tidl = board.import_tidl()
    except Absent as error:
        raise Fault("the module tidl has gone: {}".format(error), "lab") from None
    recorder.conditions(engine_version=tidl.__version__)
    board.clean_heaps()  # of what anyone's crash has left
    settings = request["settings"]  # type: TidlSettings
    cores = board.count_cores(tidl)
    if not any(cores):
        raise Fault(board.NO_CORES, "lab")
    if settings.get("health_check") and not board.use_example(settings):
        recorder.warning("unchecked", "TI's example network is not on the board, so no frame was run.")
        return
    if os.path.getsize(settings["network"]) == NEW_NETWORK_BYTES and tidl.__version__ < "01.03":
        raise Fault(
            "the network has the format of TIDL 1.3, and this board has {}; import it with that version's tool".format(
                tidl.__version__
            )
        )
    try:
        _passes(tidl, settings, cores, recorder)
    except tidl.TidlError as error:
        raise Fault(str(error)) from None  # the coordinator explains it


def _passes(tidl: Any, settings: "TidlSettings", cores: Tuple[int, int], recorder: Recorder) -> None:
    memory = board.shared_memory()
    file_bytes = os.path.getsize(settings["network"]) + os.path.getsize(settings["parameters"])
    allocation = allocate_for_timing(settings, cores, memory, file_bytes)
    recorder.conditions(dsp_layers=settings["dsp_layers"] if allocation.pipeline else [], **allocation._asdict())
    for code, message in allocation_warnings(allocation, settings):
        recorder.warning(code, message)
    frames = _read_frames(settings, recorder)

    started = time.perf_counter()
    with contextlib.closing(Workers(tidl, settings, allocation, len(frames[0]))) as workers:
        recorder.metric("load_s", time.perf_counter() - started, "s")
        with recorder.quiet("timing"):
            outputs = loop.measure(workers.all, frames, settings["timing"], recorder)
    recorder.peak_memory()
    _record_outputs(outputs, settings, recorder)
    if "data" in settings:
        from ... import data

        # It takes new workers, and uses only one: TIDL's quantisation follows the frames that a core has seen.
        with contextlib.closing(Workers(tidl, settings, allocation, len(frames[0]))) as workers:
            timed = Tensor(settings["frames"]["dtype"], [1] + settings["frames"]["shape"][1:], frames[0])
            data.run(settings, {"input": timed}, functools.partial(_infer, workers.all[0], settings), recorder)
    if "dump" in settings:
        recorder.begin("dump")
        allocation = allocate_for_dump(allocation, settings, memory, file_bytes)
        with contextlib.closing(Workers(tidl, settings, allocation, len(frames[0]), dump=True)) as workers:
            layer_dump.dump(workers.all[0], frames[0], settings["dump"], recorder)


def _infer(worker: Worker, settings: "TidlSettings", sample: Dict[str, Tensor]) -> Dict[str, Tensor]:
    worker.input[:] = sample["input"].data
    worker.start(0)
    worker.wait()
    return _split([bytes(worker.output)], settings)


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


def _record_outputs(outputs: List[bytes], settings: "TidlSettings", recorder: Recorder) -> None:
    expected = sum(output["size"] for output in settings["outputs"])
    if len(outputs[0]) != expected:
        raise Fault(
            "TIDL's output buffer has {} bytes, but the network file declares {}".format(len(outputs[0]), expected)
        )
    for name, tensor in _split(outputs, settings).items():
        recorder.tensor("output", name, tensor)
    if "reference" in settings:
        with open(settings["reference"], "rb") as file:
            if outputs[0] != file.read():
                raise Fault("TI's example network does not give its known output")
        recorder.conditions(known_output=True)

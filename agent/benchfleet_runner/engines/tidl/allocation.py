"""Chooses a run's cores and the sizes of its heaps, given what the board has. Runs on Python 3.5."""

from typing import TYPE_CHECKING, Iterator, NamedTuple, Optional, Tuple

from ...faults import Fault
from .board import Memory

if TYPE_CHECKING:
    from .settings import TidlSettings

MIB = 1 << 20
NETWORK_HEAP = 64 * MIB  # TI's default
PARAM_HEAP = 9 * MIB  # TI's default
SPARE = 4 * MIB  # for what else OpenCL keeps in shared memory

# In a pipeline, each frame goes through an EVE for layer group 1 and then a DSP for group 2.
Allocation = NamedTuple(
    "Allocation",
    [
        ("eves", int),
        ("dsps", int),
        ("pipeline", bool),
        ("double_buffer", bool),
        ("network_heap", int),
        ("param_heap", int),
    ],
)


def allocate_for_timing(
    settings: "TidlSettings", board: Tuple[int, int], memory: Optional[Memory], file_bytes: int
) -> Allocation:
    """Returns the cores and heaps of the timing pass. `board` has its numbers of EVEs and DSPs."""
    eves, dsps = _cores(settings, *board)
    pipeline = bool(settings["dsp_layers"] and eves and dsps)
    if settings["must_split"] and not pipeline:
        raise Fault("options.dsp_layers needs an EVE and a DSP, and this run would have {} and {}".format(eves, dsps))
    double_buffer = pipeline if settings["double_buffer"] is None else settings["double_buffer"]
    param_heap = settings["param_heap"] or max(PARAM_HEAP, file_bytes + MIB)
    allocation = Allocation(
        eves=eves,
        dsps=dsps,
        pipeline=pipeline,
        double_buffer=double_buffer,
        network_heap=settings["network_heap"] or NETWORK_HEAP,
        param_heap=param_heap,
    )
    return _fitted(allocation, memory, file_bytes, may_shrink=not settings["network_heap"])


def allocation_warnings(allocation: Allocation, settings: "TidlSettings") -> Iterator[Tuple[str, str]]:
    """Yields the code and message of each warning."""
    if settings["dsp_layers"] and not allocation.pipeline:
        yield "groups_unused", "The network's two layer groups ran as one, since the run has only one kind of core."
    if allocation.eves and allocation.dsps and not allocation.pipeline:
        yield (
            "unlike_cores",
            "Frames go round in turn, so the slower kind of core paces all. Use one kind, or options.dsp_layers.",
        )


def allocate_for_dump(
    timed: Allocation, settings: "TidlSettings", memory: Optional[Memory], file_bytes: int
) -> Allocation:
    """Returns one core for the whole network.

    Dumping turns the reuse of buffers off, so the heap must hold every layer.
    """
    heap = max(timed.network_heap, NETWORK_HEAP) + 2 * sum(tensor["size"] for tensor in settings["dump"]["tensors"])
    eves = min(timed.eves, 1)
    allocation = timed._replace(eves=eves, dsps=1 - eves, pipeline=False, double_buffer=False, network_heap=heap)
    return _fitted(allocation, memory, file_bytes, may_shrink=True)


def _cores(settings: "TidlSettings", board_eves: int, board_dsps: int) -> Tuple[int, int]:
    eves = board_eves if settings["eves"] == "all" else settings["eves"]
    dsps = board_dsps if settings["dsps"] == "all" else settings["dsps"]
    split = bool(settings["dsp_layers"])
    if eves is None:
        eves = min(board_eves, 1) if split or not dsps else 0
    if dsps is None:
        dsps = min(board_dsps, 1) if split or not eves else 0
    if eves > board_eves or dsps > board_dsps or not (eves or dsps):
        counts = eves, dsps, board_eves, board_dsps
        raise Fault(
            "options.eves and options.dsps come to {} and {}, but this board has {} EVEs and {} DSPs".format(*counts)
        )
    return eves, dsps


def _fitted(allocation: Allocation, memory: Optional[Memory], file_bytes: int, may_shrink: bool) -> Allocation:
    """Fits the heaps into the shared memory, or raises.

    Each kind of core has a parameter heap and a copy of the files, and each core a network heap.
    """
    if memory is None:
        return allocation
    cores = allocation.eves + allocation.dsps
    kinds = 2 if allocation.eves and allocation.dsps else 1
    fixed = kinds * (allocation.param_heap + file_bytes)
    if may_shrink:  # by the total, so that a board gets the same sizes every time
        share = (memory.total - fixed - SPARE) // cores // MIB * MIB
        allocation = allocation._replace(network_heap=max(min(allocation.network_heap, share), MIB))
    needed = fixed + cores * allocation.network_heap
    message = "the heaps of {} cores need {:.0f} MiB of shared memory".format(cores, needed / MIB)
    if needed > memory.total:
        remedy = "lower options.network_heap or options.param_heap, or use fewer cores"
        raise Fault("{}, and this board has {:.0f}; {}".format(message, memory.total / MIB, remedy))
    if needed > memory.free:
        remedy = "ti-mct-heap-check lists the processes that hold the rest"
        raise Fault("{}, and only {:.0f} are free; {}".format(message, memory.free / MIB, remedy), "lab")
    return allocation

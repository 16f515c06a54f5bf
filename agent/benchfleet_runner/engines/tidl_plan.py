"""Which cores a run takes and how large its heaps are, given what the board has. Runs on Python 3.5."""

from typing import Any, Dict, Iterator, NamedTuple, Optional, Tuple

from ..recorder import Fault
from .tidl_board import Memory

MIB = 1 << 20
NETWORK_HEAP, PARAM_HEAP = 64 * MIB, 9 * MIB  # TI's defaults
SPARE = 4 * MIB  # for what else OpenCL keeps in shared memory

# In a pipeline, each frame goes through an EVE for layer group 1 and then a DSP for group 2.
Plan = NamedTuple(
    "Plan",
    [
        ("eves", int),
        ("dsps", int),
        ("pipeline", bool),
        ("double_buffer", bool),
        ("network_heap", int),
        ("param_heap", int),
    ],
)


def for_timing(settings: Dict[str, Any], board: Tuple[int, int], memory: Optional[Memory], file_bytes: int) -> Plan:
    eves, dsps = _cores(settings, *board)
    pipeline = bool(settings["dsp_layers"] and eves and dsps)
    if settings["must_split"] and not pipeline:
        raise Fault("options.dsp_layers needs an EVE and a DSP, and this run would have {} and {}".format(eves, dsps))
    double_buffer = pipeline if settings["double_buffer"] is None else settings["double_buffer"]
    param_heap = settings["param_heap"] or max(PARAM_HEAP, file_bytes + MIB)
    plan = Plan(eves, dsps, pipeline, double_buffer, settings["network_heap"] or NETWORK_HEAP, param_heap)
    return _fitted(plan, memory, file_bytes, may_shrink=not settings["network_heap"])


def doubts(plan: Plan, settings: Dict[str, Any]) -> Iterator[Tuple[str, str]]:
    """Warnings, each with its code."""
    if settings["dsp_layers"] and not plan.pipeline:
        yield "groups_unused", "The network's two layer groups ran as one, since the run has only one kind of core."
    if plan.eves and plan.dsps and not plan.pipeline:
        yield (
            "unlike_cores",
            "Frames go round in turn, so the slower kind of core paces all. Use one kind, or options.dsp_layers.",
        )


def for_dump(timed: Plan, settings: Dict[str, Any], memory: Optional[Memory], file_bytes: int) -> Plan:
    """The whole network on one core. Dumping turns the reuse of buffers off, so the heap must hold every layer."""
    heap = max(timed.network_heap, NETWORK_HEAP) + 2 * sum(each["size"] for each in settings["dump"]["tensors"])
    eves = min(timed.eves, 1)
    return _fitted(Plan(eves, 1 - eves, False, False, heap, timed.param_heap), memory, file_bytes, may_shrink=True)


def _cores(settings: Dict[str, Any], board_eves: int, board_dsps: int) -> Tuple[int, int]:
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


def _fitted(plan: Plan, memory: Optional[Memory], file_bytes: int, may_shrink: bool) -> Plan:
    """Each kind of core has a parameter heap and a copy of the files, and each core a network heap."""
    if memory is None:
        return plan
    cores, fixed = plan.eves + plan.dsps, (bool(plan.eves) + bool(plan.dsps)) * (plan.param_heap + file_bytes)
    if may_shrink:  # by the total, so that a board gets the same sizes every time
        share = (memory.total - fixed - SPARE) // cores // MIB * MIB
        plan = plan._replace(network_heap=max(min(plan.network_heap, share), MIB))
    needed = fixed + cores * plan.network_heap
    told = "the heaps of {} cores need {:.0f} MiB of shared memory".format(cores, needed / MIB)
    if needed > memory.total:
        remedy = "lower options.network_heap or options.param_heap, or use fewer cores"
        raise Fault("{}, and this board has {:.0f}; {}".format(told, memory.total / MIB, remedy))
    if needed > memory.free:
        remedy = "ti-mct-heap-check lists the processes that hold the rest"
        raise Fault("{}, and only {:.0f} are free; {}".format(told, memory.free / MIB, remedy), "lab")
    return plan

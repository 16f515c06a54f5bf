"""Reduces the file that ONNX Runtime's profiler writes to a time per layer and iteration."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from typing import Any, Iterable, Iterator, NamedTuple

from ... import onnx_nodes, profiling
from ...faults import Fault
from ...recorder import Recorder
from . import fusions

MAX_EVENTS = 1_000_000  # the profiler drops all past these
USUAL_EVENTS = 100_000  # it holds each in about 1 KB
_SUFFIX = "_kernel_time"
OPTIMISED = "optimised.onnx"
CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_ONLY_LAUNCH = CUDA, TENSORRT, "NvTensorRTRTXExecutionProvider", "ROCMExecutionProvider"
_UNESCAPED = re.compile(r'("name" :|"parent_name" : )"(.*?_(?:kernel_time|fence_before|fence_after))"', re.DOTALL)


class Kernel(NamedTuple):
    """One execution of a node, as the profiler saw it."""

    node: str
    name: str
    type: str
    provider: str
    start_us: int
    duration_us: int  # on the host
    gpu_us: int | None = None  # known only to a build that has CUPTI

    @property
    def cost_us(self) -> int:
        return (self.gpu_us or 0) if self.provider in _ONLY_LAUNCH else self.duration_us


def _events(path: str) -> Iterator[dict[str, Any]]:
    """Yields the profiler's events, in the order that they ended.

    Each has a line, but older releases write a node's name as it is, line breaks and all.
    """
    text = ""
    decode = json.JSONDecoder(strict=False).decode
    with open(path, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            text += line if text or line.startswith("{") else ""
            if (whole := text.rstrip().rstrip(",")).endswith("}"):
                text = ""
                try:
                    yield decode(whole)
                except ValueError:
                    yield decode(_UNESCAPED.sub(lambda match: match[1] + json.dumps(match[2]), whole))


def iterations(path: str) -> Iterator[tuple[int, list[Kernel]]]:
    """Yields each complete inference's microseconds and top-level kernels."""
    kernels: list[Kernel] = []
    subgraph_ended = False
    for event in _events(path):
        name = event["name"]
        if event["cat"] == "Kernel":  # work on the GPU, which follows the node that launched it
            if kernels and "parent_name" in event["args"]:
                kernels[-1] = kernels[-1]._replace(gpu_us=(kernels[-1].gpu_us or 0) + event["dur"])
            continue
        if event["cat"] == "Node" and name.endswith(_SUFFIX):
            # A Loop, If or Scan ends right after its subgraph, whose kernels its own time includes.
            inner = []
            while subgraph_ended and kernels and kernels[-1].start_us >= event["ts"]:
                inner.append(kernels.pop().gpu_us or 0)
            args = event["args"]
            layer = args.get("node_index", ""), name[: -len(_SUFFIX)], args["op_name"], args["provider"]
            kernels.append(Kernel(*layer, event["ts"], event["dur"], sum(inner) or None))
        elif name == "model_run":
            yield event["dur"], kernels
            kernels = []
        subgraph_ended = name == "SequentialExecutor::Execute"


def count_events(path: str) -> int:
    with open(path, "rb") as lines:
        return sum(line.startswith(b"{") for line in lines)


def inferences_for(events: int) -> int:
    """Returns how many inferences to profile, warm-up included, when each makes so many events."""
    return max(USUAL_EVENTS // events, min(4, MAX_EVENTS // (events + 1)), 1)


def keep_optimised_graph(options: Any) -> None:
    """Has the session save its graph, from which `record` learns what was fused. The weights are thrown away."""
    options.optimized_model_filepath = OPTIMISED
    with contextlib.suppress(FileExistsError):
        os.symlink(os.devnull, "optimised.weights")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.weights")


def drop_optimised_graph() -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(OPTIMISED)


def record(path: str, warmup: int, model: str, inputs: Iterable[str], recorder: Recorder, ran: int = 0) -> None:
    """Records the inferences that the file has whole, of the `ran` that followed the warm-up."""
    measured = list(iterations(path))[warmup:]
    os.remove(path)
    cap = f"ONNX Runtime's profiler keeps {MAX_EVENTS:,} events, one each time that a node runs"
    if not measured:
        advice = "Profile inputs for which the model's loops are shorter."
        recorder.warning("profile_truncated", f"There is no profile: {cap}, and no measured inference fitted. {advice}")
        return
    if len(measured) < ran:
        recorder.warning("profile_truncated", f"The profile is of {len(measured)} of {ran} inferences: {cap}.")
    elif not warmup and ran == 1:
        message = (
            "The profile is of one inference with no warm-up, which ran so many nodes that the profiler's own cost"
        )
        recorder.warning("profile_truncated", f"{message} may be most of a loop's time. {cap}.")
    if launched := [kernel for _, kernels in measured for kernel in kernels if kernel.provider in _ONLY_LAUNCH]:
        if all(kernel.gpu_us is None for kernel in launched):
            return  # the coordinator says why there is no profile
        recorder.conditions(gpu_profile=True)
    recorder.metric("profile_latency_ms", sum(duration for duration, _ in measured) / len(measured) / 1000, "ms")
    times: dict[tuple[str, ...], list[int]] = {}
    for row, (_, kernels) in enumerate(measured):
        for kernel in kernels:
            if kernel[:4] not in times:
                times[kernel[:4]] = [0] * len(measured)
            times[kernel[:4]][row] += kernel.cost_us * 1000
    layers: list[dict[str, Any]] = [dict(zip(("name", "type", "provider"), layer[1:])) for layer in times]
    if os.path.exists(OPTIMISED):
        _add_nodes(layers, model, inputs)
    profiling.record(list(zip(layers, times.values())), recorder)


def _add_nodes(layers: list[dict[str, Any]], model: str, inputs: Iterable[str]) -> None:
    """Adds to each layer the model's nodes that it covers.

    The profiler makes up a name for a kernel that has none; those are found by their order among their type.
    """
    kernels = onnx_nodes.read(OPTIMISED)
    nodes = defaultdict(list)
    for kernel, covered in zip(kernels, fusions.covered(onnx_nodes.read(model), kernels, inputs)):
        nodes[kernel.name, kernel.type].append(covered)
    for layer in layers:
        candidates = nodes[layer["name"], layer["type"]] or nodes["", layer["type"]]
        layer["nodes"] = candidates.pop(0) if candidates else None


def check_placement(path: str, provider: str, recorder: Recorder) -> None:
    """Fails if `provider` ran no node, and warns of the nodes that it left."""
    _, kernels = next(iterations(path), (0, None))
    if kernels is None:
        ran = (event["args"] for event in _events(path) if event["name"].endswith(_SUFFIX) and event["cat"] == "Node")
        seen = {(args.get("node_index", ""), "", args["op_name"], args["provider"]) for args in ran}
        kernels = [Kernel(*layer, 0, 0) for layer in sorted(seen)]
        message = f"Only the first {len(kernels)} nodes were checked for where they ran"
        recorder.warning("profile_truncated", f"{message}: ONNX Runtime's profiler filled up within one inference.")
    os.remove(path)
    if not any(kernel.provider == provider for kernel in kernels):
        raise Fault(f"{provider} took none of the model's {len(kernels)} nodes, so the figures would not be its own")
    for code, other, where in ("nodes_on_cpu", CPU, "on the CPU"), ("nodes_on_cuda", CUDA, "to the CUDA provider"):
        left = Counter(
            kernel.type for kernel in kernels if kernel.provider == other and not kernel.type.startswith("Memcpy")
        )
        if left and other != provider:
            types = ", ".join(f"{count} {op}" for op, count in left.most_common(5))
            message = f"{provider} left {sum(left.values())} of {len(kernels)} nodes {where} ({types})"
            advice = "The figures include them." if provider in _ONLY_LAUNCH else "--profile shows their cost."
            recorder.warning(code, f"{message}. {advice}")

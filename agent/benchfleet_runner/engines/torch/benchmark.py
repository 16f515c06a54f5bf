"""The torch engine's passes, on the CPU and on a GPU."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from typing import TYPE_CHECKING, Any, Callable

import torch

from ... import data, inputs, passes, timing
from ...cuda import devices, loop
from ...cuda.driver import Driver, fault, open_driver
from ...cuda.streams import Output
from ...recorder import Recorder, Tensor
from .program import Program, from_torch, type_name

if TYPE_CHECKING:
    from ...request import Request
    from .settings import TorchSettings

HEAD_START_CYCLES = 400_000  # about 0.2 ms, in which the host queues a node's kernels


def run(request: Request, recorder: Recorder) -> None:
    settings: TorchSettings = request["settings"]
    torch.set_num_threads(settings["threads"] or request["cores"])
    recorder.conditions(engine_version=str(torch.__version__), threads=torch.get_num_threads())
    feed = {name: inputs.make(name, described, settings["seed"]) for name, described in settings["inputs"].items()}
    inputs.record(feed, recorder, always=settings["keep_inputs"])

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(passes.translate_errors("inference failed", fault))
        driver, device = None, "cpu"
        if request["device"] != "cpu":
            ordinal = devices.claim(request, recorder)
            driver = stack.enter_context(contextlib.closing(open_driver(settings, ordinal)))
            device = _select_gpu(ordinal, settings, recorder)
        _passes(settings, feed, driver, device, recorder)


def _passes(
    settings: TorchSettings, feed: dict[str, Tensor], driver: Driver | None, device: str, recorder: Recorder
) -> None:
    started = time.perf_counter()
    program = Program(settings, feed, device)
    recorder.metric("load_s", time.perf_counter() - started, "s")
    outputs = program.first_call()
    program.flatten()
    if driver:
        make_query = functools.partial(_Query, program, driver)
        iterations, last = loop.measure(driver, make_query, program.inputs_as_stored(), settings, recorder)
        drifts = program.has_state or (program.changes_inputs and not settings["cuda"]["transfers"])
        outputs = outputs if drifts else {name: last[name] for name in outputs}
        torch.cuda.set_stream(torch.cuda.default_stream())
    else:
        step = functools.partial(program.call, *program.arguments(program.inputs()))
        with recorder.quiet("timing"):
            iterations = timing.measure(step, settings["timing"], recorder)
    recorder.peak_memory()
    for name, tensor in outputs.items():
        recorder.tensor("output", name, tensor)
    if "data" in settings:
        # It is loaded again, with its checks of the inputs and without the state that the timing pass has left.
        data.run(settings, feed, functools.partial(_infer, Program(settings, feed, device)), recorder)
    if settings["profile"]:
        _profile(program, _on_gpu if driver else _on_cpu, iterations, recorder)
    if "dump" in settings:
        recorder.begin("dump")
        if program.has_state:  # which the other passes have advanced
            program = Program(settings, feed, device)
            program.flatten()
        _dump(program, set(settings["dump"]), recorder)


def _infer(program: Program, sample: dict[str, Tensor]) -> dict[str, Tensor]:
    with passes.translate_errors("inference failed", fault):
        return program.checked_call(program.inputs(sample))


def _select_gpu(ordinal: int, settings: TorchSettings, recorder: Recorder) -> str:
    torch.cuda.set_device(ordinal)
    if settings["tf32"] is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
    recorder.conditions(
        tf32={"matmul": torch.backends.cuda.matmul.allow_tf32, "convolution": torch.backends.cudnn.allow_tf32},
        cuda_runtime=torch.version.cuda,
        cudnn=torch.backends.cudnn.version(),
    )
    return f"cuda:{ordinal}"


class _Query:
    """One inference for the CUDA loop.

    Outputs are torch's own allocations. Holding them until the slot's next query keeps them from being reused.
    """

    def __init__(self, program: Program, driver: Driver, set_number: int, stream: Any) -> None:
        self._program = program
        self._stream = torch.cuda.ExternalStream(driver.handle(stream))
        tensors = program.inputs()
        torch.cuda.synchronize()
        self.inputs = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        self._arguments = program.arguments(tensors)
        self._results: dict[str, Any] = {}

    def bind(self) -> None:
        torch.cuda.set_stream(self._stream)

    def enqueue(self) -> None:
        named = self._program.named(self._program.call(*self._arguments))
        self._results = {name: value.contiguous() if _is_on_gpu(value) else value for name, value in named}

    def capture(self) -> Callable[[], None]:
        # torch captures it, since its allocator must keep the graph's memory apart.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self.enqueue()
        launch: Callable[[], None] = graph.replay
        return launch

    def outputs(self) -> list[Output]:
        return [
            Output(name, type_name(value), value.shape, value.data_ptr(), value.nbytes)
            for name, value in self._results.items()
            if _is_on_gpu(value)
        ]

    def host_outputs(self) -> dict[str, Tensor]:
        return {name: from_torch(value) for name, value in self._results.items() if not _is_on_gpu(value)}


def _is_on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False)


Timed = Callable[[Callable[[], Any]], "tuple[Any, Callable[[], int]]"]  # a node's value, and what reads its time later


def _on_cpu(compute: Callable[[], Any]) -> tuple[Any, Callable[[], int]]:
    started = time.perf_counter_ns()
    value = compute()
    elapsed = time.perf_counter_ns() - started
    return value, lambda: elapsed


def _on_gpu(compute: Callable[[], Any]) -> tuple[Any, Callable[[], int]]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)  # or a short kernel's time would be the host's time to launch it
    start.record()
    value = compute()
    end.record()

    def read() -> int:
        end.synchronize()
        return round(float(start.elapsed_time(end)) * 1e6)

    return value, read


def _profile(program: Program, timed: Timed, iterations: int, recorder: Recorder) -> None:
    arguments = program.arguments(program.inputs())
    rows: list[dict[tuple[str, str], int]] = []

    def step() -> None:
        readers = {}

        def around(node: Any, compute: Callable[[], Any]) -> Any:
            if node.target is operator.getitem:
                return compute()
            value, readers[node.name, getattr(node.target, "__name__", "").partition(".")[0]] = timed(compute)
            return value

        program.interpret(arguments, around)
        rows.append({layer: read() for layer, read in readers.items()})

    with recorder.quiet("profile"):
        step()
        passes.repeat(step, passes.PROFILE_S, min(iterations, 3), min(iterations, passes.PROFILE_ROWS))
    passes.record_profile(
        [({"name": name, "type": op}, [row[name, op] for row in rows[1:]]) for name, op in rows[0]], recorder
    )


def _dump(program: Program, remaining: set[str], recorder: Recorder) -> None:
    def around(node: Any, compute: Callable[[], Any]) -> Any:
        value = compute()
        if node.name in remaining and isinstance(value, torch.Tensor):  # now, before a later node changes it in place
            recorder.tensor("layer", node.name, from_torch(value))
            remaining.remove(node.name)
        return value

    for name, value in program.named(program.interpret(program.arguments(program.inputs()), around)):
        recorder.tensor("dump_output", name, from_torch(value))
    recorder.missing_layers(sorted(remaining), "torch no longer has them once the archive is loaded")

"""The torch engine's session, on the CPU and on a GPU."""

from __future__ import annotations

import functools
import operator
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator

import torch

from ...cuda import devices
from ...cuda.driver import Driver
from ...cuda.session import CudaSession
from ...cuda.streams import Output
from ...recorder import Recorder, Tensor
from ...session import Layer, Tensors
from .program import Program, from_torch, type_name

if TYPE_CHECKING:
    from .settings import TorchSettings

HEAD_START_CYCLES = 400_000  # about 0.2 ms, in which the host queues a node's kernels


class TorchSession(CudaSession):
    """An exported program, on the CPU or on a GPU."""

    settings: TorchSettings
    why_not_dumped = "torch no longer has them once the archive is loaded"

    def start(self) -> None:
        torch.set_num_threads(self.settings["threads"] or self.request["cores"])
        self.recorder.conditions(engine_version=str(torch.__version__), threads=torch.get_num_threads())
        self._feed = super().inputs()
        self.resources.enter_context(torch.no_grad())
        self._device = "cpu"
        if self.device != "cpu":
            ordinal = devices.claim(self.request, self.recorder)
            self.open_driver(ordinal)
            self._device = _select_gpu(ordinal, self.settings, self.recorder)

    def load(self) -> None:
        self._program = self._new_program()

    def _new_program(self) -> Program:
        return Program(self.settings, self._feed, self._device)

    def inputs(self) -> Tensors:
        return self._feed

    def bind(self, inputs: Tensors) -> Callable[[], object]:
        return functools.partial(self._program.call, *self._program.arguments(self._program.inputs()))

    def query(self, set_number: int, stream: Any) -> _Query:
        assert self.driver
        return _Query(self._program, self.driver, set_number, stream)

    def host_inputs(self, inputs: Tensors) -> Tensors:
        return self._program.inputs_as_stored()

    def measure(self, inputs: Tensors) -> int:
        self._first_outputs = self._program.first_call()
        self._program.flatten()
        iterations = super().measure(inputs)
        if self.driver:
            torch.cuda.set_stream(torch.cuda.default_stream())
        return iterations

    def outputs(self) -> Tensors:
        """Returns the first call's outputs, or on a GPU the last query's, unless each call changes them."""
        program = self._program
        drifts = program.has_state or (program.changes_inputs and not self.settings["cuda"]["transfers"])
        if drifts or not self.driver:
            return self._first_outputs
        return {name: self.last_outputs[name] for name in self._first_outputs}

    @functools.cached_property
    def _checked_program(self) -> Program:
        """The program loaded again, with its checks of the inputs and without the timing pass's state."""
        return self._new_program()

    def _free_checked_program(self) -> None:
        vars(self).pop("_checked_program", None)  # a GPU may have no room for a second copy of the weights

    def infer(self, inputs: Tensors) -> Tensors:
        return self._checked_program.checked_call(self._checked_program.inputs(inputs))

    def profile(self, inputs: Tensors) -> Callable[[], list[Layer]]:
        self._free_checked_program()
        program, timed = self._program, _on_gpu if self.driver else _on_cpu
        arguments = program.arguments(program.inputs())

        def step() -> list[Layer]:
            readers = {}

            def around(node: Any, compute: Callable[[], Any]) -> Any:
                if node.target is operator.getitem:
                    return compute()
                value, readers[node.name, getattr(node.target, "__name__", "").partition(".")[0]] = timed(compute)
                return value

            program.interpret(arguments, around)
            return [Layer(name, read(), op) for (name, op), read in readers.items()]

        return step

    def dump(self, inputs: Tensors) -> Iterator[tuple[str, Tensor]]:
        self._free_checked_program()
        program, remaining = self._program, set(self.layers())
        if program.has_state:  # which the other passes have advanced
            program = self._new_program()
            program.flatten()

        def around(node: Any, compute: Callable[[], Any]) -> Any:
            value = compute()
            if node.name in remaining and isinstance(value, torch.Tensor):
                self.recorder.tensor("layer", node.name, from_torch(value))  # before a later node changes it in place
                remaining.remove(node.name)
            return value

        for name, value in program.named(program.interpret(program.arguments(program.inputs()), around)):
            yield name, from_torch(value)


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


def _on_cpu(compute: Callable[[], Any]) -> tuple[Any, Callable[[], int]]:
    """Returns a node's value, and a function that reads its time later."""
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

"""A loaded engine and its queries: the part of the TensorRT engine that only a GPU can run."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from .. import inputs
from ..cuda.driver import Driver
from ..cuda.lanes import Output
from ..recorder import Fault, Tensor, format_shape
from .trt_library import API, LOG, VERSION, trt, type_name


class Engine:
    def __init__(self, data: bytes, dla: int | None, driver: Driver) -> None:
        runtime = self._runtime = trt.Runtime(LOG)  # it must outlive the engine
        if dla is not None:
            runtime.DLA_core = dla
        engine = self.engine = runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise LOG.failure(
                f"TensorRT {VERSION} cannot load the engine, which must be built by this version on this GPU"
            )
        self.driver = driver
        self.contexts: dict[int, Any] = {}  # by lane
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.dtypes = {name: type_name(engine.get_tensor_dtype(name)) for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        for name in names:
            if (layout := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
                raise Fault(f"{name} has the layout {layout.name}; build the engine with linear I/O")

    def least_shapes(self, profile_index: int) -> dict[str, tuple[list[int], bool]]:
        """Each input's smallest shape, and whether it can have others."""
        engine, found = self.engine, {}
        if profile_index >= engine.num_optimization_profiles:
            raise Fault(
                f"options.optimization_profile must be below {engine.num_optimization_profiles} for this engine"
            )
        for name in self.inputs:
            shape = list(engine.get_tensor_shape(name))
            found[name] = (
                (list(engine.get_tensor_profile_shape(name, profile_index)[0]), True) if -1 in shape else (shape, False)
            )
        return found

    def context_memory(self) -> int:
        engine = self.engine
        return int(engine.device_memory_size_v2 if API >= (10, 1) else engine.device_memory_size)

    def layers(self) -> str:
        engine = self.engine
        inspector = engine.create_engine_inspector()
        inspector.execution_context = self.contexts[0]
        return str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))

    def query(self, feed: dict[str, Tensor], profile_index: int, lane: int, stream: Any) -> Query:
        if lane not in self.contexts:
            self.contexts[lane] = self._context(feed, profile_index, self.driver.handle(stream))
        return Query(self, self.contexts[lane], feed, stream)

    def _context(self, feed: dict[str, Tensor], profile_index: int, stream: int) -> Any:
        engine = self.engine
        context = engine.create_execution_context()
        if context is None:
            raise LOG.failure("TensorRT cannot make an execution context")
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE  # markers would add to the enqueue time
        dynamic = [name for name in self.inputs if -1 in list(engine.get_tensor_shape(name))]
        if (dynamic or profile_index) and not context.set_optimization_profile_async(profile_index, stream):
            raise LOG.failure("TensorRT cannot select the optimisation profile; before 10, each stream needs its own")
        for name in dynamic:
            if not context.set_input_shape(name, list(feed[name].shape)):
                raise LOG.failure(f"the engine does not take the shape {format_shape(feed[name].shape)} for {name}")
        return context


class Query:
    def __init__(self, loaded: Engine, context: Any, feed: dict[str, Tensor], stream: Any) -> None:
        self._context, self._driver, self._stream = context, loaded.driver, stream
        self._handle = self._driver.handle(stream)
        self._addresses: dict[str, int] = {}
        self._host: dict[str, Tensor] = {}
        self._fixed: list[Output] = []
        self._growing: dict[str, _Growing] = {}
        for name in loaded.inputs:
            self._place(name, feed[name], name in loaded.on_host)
        self.inputs = {name: address for name, address in self._addresses.items() if name not in loaded.on_host}
        self.bind()  # the values of shape inputs settle the outputs' shapes
        if context.infer_shapes():
            raise LOG.failure("TensorRT cannot work out the outputs' shapes")
        for name, dtype in loaded.dtypes.items():
            if name not in loaded.inputs:
                self._add_output(name, dtype, list(context.get_tensor_shape(name)), name in loaded.on_host)

    def _place(self, name: str, value: Tensor, on_host: bool) -> None:
        # TensorRT wants an address even for an empty tensor.
        if on_host:
            memory = np.frombuffer(bytearray(value.data) + b"\0", np.uint8)
            self._host[name], self._addresses[name] = value._replace(data=memory[:-1].data), memory.ctypes.data
        else:
            self._addresses[name] = self._driver.allocate(max(len(value.data), 1))

    def _add_output(self, name: str, dtype: str, shape: list[int], on_host: bool) -> None:
        if -1 in shape:
            self._growing[name] = _Growing(self._driver, dtype)
            return
        size = inputs.byte_size(dtype, shape)
        self._place(name, Tensor(dtype, shape, np.empty(size, np.uint8).data), on_host)
        self._fixed.append(Output(name, dtype, shape, self._addresses[name], size))

    def bind(self) -> None:
        """A lane's slots share its context."""
        context = self._context
        for name, address in self._addresses.items():
            if not context.set_tensor_address(name, address):
                raise LOG.failure(f"TensorRT refuses the buffer of {name}")
        for name, allocator in self._growing.items():
            context.set_output_allocator(name, allocator)

    def enqueue(self) -> None:
        context = self._context
        if not context.execute_async_v3(self._handle):
            raise next((each.error for each in self._growing.values() if each.error), LOG.failure("inference failed"))

    def capture(self) -> Callable[[], None]:
        if self._growing:
            raise Fault(f"the shape of {next(iter(self._growing))} depends on the data")
        return self._driver.capture(self._stream, self.enqueue)

    def outputs(self) -> list[Output]:
        fixed = [each for each in self._fixed if each.name not in self._host]
        return fixed + [allocator.output(name) for name, allocator in self._growing.items()]

    def host_outputs(self) -> dict[str, Tensor]:
        return {each.name: self._host[each.name] for each in self._fixed if each.name in self._host}


class _Growing(trt.IOutputAllocator):  # type: ignore[misc]
    """The buffer of an output whose shape depends on the data. TensorRT asks for it during each enqueue."""

    def __init__(self, driver: Driver, dtype: str) -> None:
        trt.IOutputAllocator.__init__(self)
        self._driver, self._dtype = driver, dtype
        self._address = self._size = 0
        self._shape: list[int] = []
        self.error: Exception | None = None  # TensorRT would swallow it

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        if max(size, 1) > self._size:
            try:
                self._address, self._size = self._driver.allocate(max(size, 1)), max(size, 1)
            except Exception as error:
                self.error = error
                return 0
        return self._address

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self._shape = list(shape)

    def output(self, name: str) -> Output:
        return Output(name, self._dtype, self._shape, self._address, inputs.byte_size(self._dtype, self._shape))


class Profiler(trt.IProfiler):  # type: ignore[misc]
    """Times each layer of a context's queries."""

    def __init__(self, context: Any) -> None:
        trt.IProfiler.__init__(self)
        self._context = context
        self._reported: list[tuple[str, float]] = []
        context.profiler = self
        context.enqueue_emits_profile = False

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self._reported.append((layer_name, ms))

    def take(self) -> list[tuple[str, float]]:
        """The layers of the last query, in the order in which they ran."""
        context = self._context
        if not context.report_to_profiler():
            raise LOG.failure("TensorRT cannot profile the engine")
        reported, self._reported = self._reported, []
        return reported

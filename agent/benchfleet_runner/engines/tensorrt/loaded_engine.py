"""A loaded engine and its queries: the part of the TensorRT engine that only a GPU can run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from ...cuda import devices
from ...cuda.driver import Driver
from ...cuda.streams import Output
from ...faults import Fault
from ...recorder import Tensor, format_shape
from ...sizes import byte_size
from .building import is_version_compatible
from .layout import Layout
from .library import API, LOG, VERSION, checked, member, new_runtime, trt, type_name

if TYPE_CHECKING:
    from .settings import TensorRtSettings


def _without_metadata(data: bytes) -> bytes:
    """Strips the JSON, and the length of that, which Ultralytics puts before its engines."""
    end = 4 + int.from_bytes(data[:4], "little")
    return data[end:] if data[4:5] == b"{" and data[end - 1 : end] == b"}" else data


def _stream_weights(engine: Any, budget: str | int) -> None:
    if API < (10, 1):
        raise Fault(f"options.weight_streaming_budget needs TensorRT 10.1, and this is {VERSION}")
    if not engine.streamable_weights_size:
        raise Fault("options.weight_streaming_budget would have no effect: the engine was not built to stream weights")
    if budget == "auto":
        budget = engine.get_weight_streaming_automatic_budget()
    elif isinstance(budget, str):
        budget = int(engine.streamable_weights_size * float(budget.rstrip("%")) / 100)
    engine.weight_streaming_budget_v2 = budget


class LoadedEngine:
    """A deserialised engine, with an execution context for each stream set."""

    def __init__(self, data: bytes, settings: TensorRtSettings, ordinal: int, dla: int | None, driver: Driver) -> None:
        runtime = self._runtime = new_runtime()  # it must outlive the engine
        if dla is not None:
            runtime.DLA_core = dla
        if is_version_compatible(settings.get("build", {})):  # whose host code is this machine's own TensorRT's
            runtime.engine_host_code_allowed = True
        if "temporary_files" in settings:
            allowed = (member("TempfileControlFlag", f"allow_{kind}_files") for kind in settings["temporary_files"])
            runtime.tempfile_control_flags = sum(1 << int(flag) for flag in allowed)
        engine = self.engine = runtime.deserialize_cuda_engine(_without_metadata(data))
        if engine is None:
            raise LOG.failure(
                f"TensorRT {VERSION} cannot load the engine, which must be built by this version on this GPU "
                "and carry no host code"
            )
        if "weight_streaming_budget" in settings:
            _stream_weights(engine, settings["weight_streaming_budget"])
        self.name = engine.name
        self.driver = driver
        self._settings = settings
        self._ordinal = ordinal
        self.contexts: dict[int, Any] = {}  # by the number of the stream set
        self._allocated: set[int] = set()
        self.scratch_bytes: int | None = None  # where we, and not TensorRT, allocate a context's memory
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.dtypes = {name: type_name(engine.get_tensor_dtype(name)) for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self.gives_shape = {name for name in self.inputs if engine.is_shape_inference_io(name)}
        self.packed = {name for name in names if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR}

    def opt_values(self, name: str, profile_index: int) -> list[int]:
        """Returns the profile's opt values for an input that gives a shape."""
        engine = self.engine
        if API < (10, 0):
            return list(engine.get_profile_shape_input(profile_index, name)[1])
        return list(engine.get_tensor_profile_values(profile_index, name)[1])

    def profiles(self) -> list[dict[str, list[list[int]]]]:
        """Returns the min, opt and max shape of each dynamic input, for each optimisation profile."""
        engine = self.engine
        dynamic = [name for name in self.inputs if -1 in list(engine.get_tensor_shape(name))]
        return [
            {name: [list(shape) for shape in engine.get_tensor_profile_shape(name, index)] for name in dynamic}
            for index in range(engine.num_optimization_profiles)
        ]

    def layout(self, name: str, context: Any) -> Layout:
        engine = self.engine
        vectors = engine.get_tensor_vectorized_dim(name), engine.get_tensor_components_per_element(name)
        return Layout(list(context.get_tensor_strides(name)), *vectors)

    def pack(self, feed: dict[str, Tensor], profile_index: int) -> dict[str, Tensor]:
        """Returns the inputs in the engine's layouts."""
        if self.packed.intersection(feed) and 0 not in self.contexts:
            stream = self.driver.stream()
            self.contexts[0] = self._context(feed, profile_index, self.driver.handle(stream))
            self.driver.finish(stream)
        return {
            name: self.layout(name, self.contexts[0]).pack(value) if name in self.packed else value
            for name, value in feed.items()
        }

    def unpack(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the outputs in C order."""
        return {
            name: self.layout(name, self.contexts[0]).unpack(value) if name in self.packed else value
            for name, value in outputs.items()
        }

    def min_shapes(self, profile_index: int) -> dict[str, tuple[list[int], bool]]:
        """Returns each input's smallest shape, and whether it can have others."""
        engine = self.engine
        shapes = {}
        if profile_index >= engine.num_optimization_profiles:
            raise Fault(
                f"options.optimization_profile must be below {engine.num_optimization_profiles} for this engine"
            )
        for name in self.inputs:
            shape = list(engine.get_tensor_shape(name))
            shapes[name] = (
                (list(engine.get_tensor_profile_shape(name, profile_index)[0]), True) if -1 in shape else (shape, False)
            )
        return shapes

    def context_memory(self) -> int:
        engine = self.engine
        if self.scratch_bytes is not None:
            return self.scratch_bytes
        return int(engine.device_memory_size_v2 if API >= (10, 1) else engine.device_memory_size)

    def layers(self) -> str:
        """Returns the inspector's description of the layers, as JSON."""
        engine = self.engine
        inspector = engine.create_engine_inspector()
        inspector.execution_context = self.contexts[0]
        return str(inspector.get_engine_information(trt.LayerInformationFormat.JSON))

    def query(self, feed: dict[str, Tensor], profile_index: int, set_number: int, stream: Any) -> EngineQuery:
        if set_number not in self.contexts:
            self.contexts[set_number] = self._context(feed, profile_index, self.driver.handle(stream))
        query = EngineQuery(self, self.contexts[set_number], feed, stream)
        if self._settings.get("allocation", "static") != "static" and set_number not in self._allocated:
            self._allocated.add(set_number)
            self._allocate(self.contexts[set_number], profile_index)  # now that it knows the shapes
        return query

    def _allocate(self, context: Any, profile_index: int) -> None:
        engine = self.engine
        if self._settings["allocation"] == "profile":
            self.scratch_bytes = engine.get_device_memory_size_for_profile_v2(profile_index)
        else:
            self.scratch_bytes = context.update_device_memory_size_for_shapes()
        context.set_device_memory(self.driver.allocate(max(self.scratch_bytes or 0, 1)), self.scratch_bytes)

    def _context(self, feed: dict[str, Tensor], profile_index: int, stream: int) -> Any:
        engine = self.engine
        if self._settings.get("allocation", "static") == "static":
            context = engine.create_execution_context()
        elif API < (10, 1):
            raise Fault(f"options.allocation needs TensorRT 10.1, and this is {VERSION}")
        else:
            context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise LOG.failure("TensorRT cannot make an execution context")
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE  # markers would add to the enqueue time
        if share := self._settings.get("persistent_cache"):
            context.persistent_cache_limit = int(share * devices.persisting_cache_bytes(self._ordinal))
        dynamic = [name for name in self.inputs if -1 in list(engine.get_tensor_shape(name))]
        if dynamic or profile_index:
            what = "TensorRT cannot select the optimisation profile; before 10, each stream needs its own"
            checked(what, lambda: context.set_optimization_profile_async(profile_index, stream))
        for name in dynamic:
            if not context.set_input_shape(name, list(feed[name].shape)):
                raise LOG.failure(f"the engine does not take the shape {format_shape(feed[name].shape)} for {name}")
        return context


class EngineQuery:
    """One inference for the CUDA loop, with its own buffers."""

    def __init__(self, loaded: LoadedEngine, context: Any, feed: dict[str, Tensor], stream: Any) -> None:
        self._context = context
        self._driver = loaded.driver
        self._stream = stream
        self._handle = self._driver.handle(stream)
        self._is_captured = False
        self._addresses: dict[str, int] = {}
        self._host: dict[str, Tensor] = {}
        self._fixed: list[Output] = []
        self._growing: dict[str, _GrowingOutput] = {}
        for name in loaded.inputs:
            self._place(name, feed[name], name in loaded.on_host)
        self.inputs = {name: address for name, address in self._addresses.items() if name not in loaded.on_host}
        self.bind()  # the values of shape inputs settle the outputs' shapes
        if checked(what := "TensorRT cannot work out the outputs' shapes", lambda: context.infer_shapes()):
            raise LOG.failure(what)
        for name, dtype in loaded.dtypes.items():
            if name not in loaded.inputs:
                layout = loaded.layout(name, context) if name in loaded.packed else None
                self._add_output(name, dtype, list(context.get_tensor_shape(name)), name in loaded.on_host, layout)

    def _place(self, name: str, value: Tensor, on_host: bool) -> None:
        # TensorRT wants an address even for an empty tensor.
        if on_host:
            memory = np.frombuffer(bytearray(value.data) + b"\0", np.uint8)
            self._host[name], self._addresses[name] = value._replace(data=memory[:-1].data), memory.ctypes.data
        else:
            self._addresses[name] = self._driver.allocate(max(len(value.data), 1))

    def _add_output(self, name: str, dtype: str, shape: list[int], on_host: bool, layout: Layout | None) -> None:
        if -1 in shape and layout:
            raise Fault(f"the shape of {name} depends on the data, so it must have the linear layout")
        if -1 in shape:
            self._growing[name] = _GrowingOutput(self._driver, dtype)
            return
        size = byte_size(dtype, [layout.size(shape)] if layout else shape)
        self._place(name, Tensor(dtype, shape, np.empty(size, np.uint8).data), on_host)
        self._fixed.append(Output(name, dtype, shape, self._addresses[name], size))

    def bind(self) -> None:
        """Points the context at this query's buffers.

        A stream set's slots share its context. A graph holds the addresses itself.
        """
        if self._is_captured:
            return
        context = self._context
        for name, address in self._addresses.items():
            if not context.set_tensor_address(name, address):
                raise LOG.failure(f"TensorRT refuses the buffer of {name}")
        for name, allocator in self._growing.items():
            context.set_output_allocator(name, allocator)

    def enqueue(self) -> None:
        context = self._context
        if not context.execute_async_v3(self._handle):
            raise next(
                (allocator.error for allocator in self._growing.values() if allocator.error),
                LOG.failure("inference failed"),
            )

    def capture(self) -> Callable[[], None]:
        if self._growing:
            raise Fault(f"the shape of {next(iter(self._growing))} depends on the data")
        self._is_captured = True
        return self._driver.capture(self._stream, self.enqueue)

    def outputs(self) -> list[Output]:
        fixed = [output for output in self._fixed if output.name not in self._host]
        return fixed + [allocator.output(name) for name, allocator in self._growing.items()]

    def host_outputs(self) -> dict[str, Tensor]:
        return {output.name: self._host[output.name] for output in self._fixed if output.name in self._host}


class _GrowingOutput(trt.IOutputAllocator):  # type: ignore[misc]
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
        return Output(name, self._dtype, self._shape, self._address, byte_size(self._dtype, self._shape))


class Profiler(trt.IProfiler):  # type: ignore[misc]
    """The receiver of each layer's time in a context's queries."""

    def __init__(self, context: Any) -> None:
        trt.IProfiler.__init__(self)
        self._context = context
        self._reported: list[tuple[str, float]] = []
        context.profiler = self
        context.enqueue_emits_profile = False

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self._reported.append((layer_name, ms))

    def take(self) -> list[tuple[str, float]]:
        """Returns the last query's layers with their milliseconds, in the order in which they ran."""
        context = self._context
        if not context.report_to_profiler():
            raise LOG.failure("TensorRT cannot profile the engine")
        reported, self._reported = self._reported, []
        return reported

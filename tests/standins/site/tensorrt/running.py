"""The runtime, its engines and their contexts."""

import ctypes
import json
import os
import pickle
from types import SimpleNamespace

import numpy as np

from simulated_gpu import GPU, count_call

from .names import (
    API,
    NUMPY,
    DataType,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    __version__,
    fail,
    start,
    tensors_of,
)


class Runtime:
    num_DLA_cores, DLA_core = 2, None
    tempfile_control_flags = 0b11  # files in memory are bit 0, and those in a folder bit 1

    def __init__(self, logger):
        start(logger)
        self._logger = logger

    def deserialize_cuda_engine(self, data):
        version, *parts = pickle.loads(data[4:]) if data.startswith(b"ftrt") else [None]
        if version != __version__:
            return fail(self._logger, "Serialization assertion failed: version tag does not match")
        print(f"stand-in loaded with the tempfile controls {self.tempfile_control_flags:02b}")
        return _Engine(self._logger, *parts)


class _Engine:
    device_memory_size = device_memory_size_v2 = 1 << 20

    def __init__(self, logger, model, profiles, built):
        self.logger, self.model, self.profiles, self.built = logger, model, profiles, built
        self.tensors, self.inputs = tensors_of(model), [value.name for value in model.graph.input]
        for name, (dtype, formats) in built["ports"].items():
            self.tensors[name].dtype, self.tensors[name].format = (
                DataType[dtype],
                TensorFormat(formats.bit_length() - 1),
            )
        self.name = built["name"]
        self.streamable_weights_size = 1000 * ("WEIGHT_STREAMING" in built["flags"])
        self.outputs, self.taken = [value.name for value in model.graph.output], set()
        self.num_io_tensors, self.num_optimization_profiles = len(self.inputs + self.outputs), len(profiles) or 1

    def get_tensor_name(self, index):
        return (self.inputs + self.outputs)[index]

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_mode(self, name):
        return TensorIOMode(name not in self.inputs)

    def get_tensor_location(self, name):
        return TensorLocation(self.tensors[name].is_shape_tensor)

    def get_tensor_format(self, name):
        return self.tensors[name].format

    def get_tensor_vectorized_dim(self, name):
        return 1 if self.tensors[name].format else -1

    def get_tensor_components_per_element(self, name):
        return (-1, 8, 4)[self.tensors[name].format]

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def get_tensor_profile_values(self, index, name):
        return self.profiles[index][name]

    def get_profile_shape_input(self, index, name):
        """8's bindings give as many values as the tensor has dimensions."""
        return [sizes[: len(self.tensors[name].shape)] for sizes in self.profiles[index][name]]

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def create_execution_context(self, strategy=0):
        return _Context(self, has_memory=not strategy)

    def layers(self):
        """Nodes fuse in pairs, and those of a DLA all into one."""
        on_dla = self.built["on_dla"]
        nodes = [name for node in self.model.graph.node if (name := node.name or node.output[0]) not in on_dla]
        pairs = {" + ".join(nodes[at : at + 2]): nodes[at : at + 2] for at in range(0, len(nodes), 2)}
        return pairs | ({f"{{ForeignNode[{on_dla[0]}...{on_dla[-1]}]}}": on_dla} if on_dla else {})

    def create_engine_inspector(self):
        # It finds fp32 faster for a model of one layer.
        kind = next(
            (flag for flag in ("INT8", "FP16") if flag in self.built["flags"] and len(self.layers()) > 1), "Float"
        )
        layers = [
            {"Name": name, "LayerType": "DLA" if "ForeignNode" in name else "Simulated"}
            | {"Outputs": [{"Format/Datatype": kind}]}
            | ({"Metadata": "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes)} if API >= (8, 6) else {})
            for name, nodes in self.layers().items()
        ]
        text = os.environ.get("STANDIN_INSPECTOR") or json.dumps({"Layers": layers})
        return SimpleNamespace(get_engine_information=lambda format: text)


class _Context:
    def __init__(self, engine, has_memory):
        self._engine, self._addresses, self._allocators, self._profile = engine, {}, {}, 0
        self._shapes = {name: engine.tensors[name].shape for name in engine.inputs}
        self._scratch = GPU.allocate(1) if has_memory else None  # two streams that shared a context would race for it
        self._varies = any(node.op_type == "NonZero" for node in engine.model.graph.node)

    def set_optimization_profile_async(self, index, stream):
        if index >= len(self._engine.profiles) or (API < (10,) and index in self._engine.taken):
            fail(self._engine.logger, f"profile {index} is in use, or absent")
            raise RuntimeError("Error in set optimization profile async.")
        self._engine.taken.add(index)
        self._profile = index
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self._engine.profiles[self._profile][name]
        self._shapes[name] = shape
        fits = all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
        return fits or fail(self._engine.logger, "the shape does not satisfy any optimization profile", False)

    def set_tensor_address(self, name, address):
        count_call()
        self._addresses[name] = address
        return bool(address)

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def update_device_memory_size_for_shapes(self):
        return 1 << 19

    def set_device_memory(self, address, size):
        self._scratch = address

    def infer_shapes(self):
        engine = self._engine
        for name in (key for key in engine.inputs if engine.is_shape_inference_io(key)):
            least, _, most = engine.profiles[self._profile][name]
            if not np.all((least <= (values := self._read(name, self._addresses))) & (values <= most)):
                fail(engine.logger, f"{name} has the values {values}, which are outside its profile")
                raise RuntimeError("infer_shapes error code: -1")
        return [name for name, shape in self._shapes.items() if -1 in shape]

    def get_tensor_strides(self, name):
        """In vectors. CHW4 is [N][C/4][H][W][4], and HWC8 is [N][H][W][C/8][8]."""
        _, channels, height, width = self._shapes.get(name) or self.get_tensor_shape(name)
        vectors = -(-channels // self._engine.get_tensor_components_per_element(name))
        if self._engine.tensors[name].format == TensorFormat.CHW4:
            return vectors * height * width, height * width, width, 1
        return vectors * height * width, 1, width * vectors, vectors

    def _packed(self, name, values):
        if not (layout := self._engine.tensors[name].format):
            return values
        size = self._engine.get_tensor_components_per_element(name)
        padded = np.pad(values, [(0, 0), (0, -values.shape[1] % size), (0, 0), (0, 0)], constant_values=-1)
        if layout == TensorFormat.HWC8:
            return padded.transpose(0, 2, 3, 1)
        return padded.reshape(len(values), -1, size, *values.shape[2:]).transpose(0, 1, 3, 4, 2)

    def _read(self, name, addresses):
        tensor, shape = self._engine.tensors[name], self._shapes[name]
        places = self._packed(name, np.arange(int(np.prod(shape))).reshape(shape)).ravel()
        size = places.size * np.dtype(NUMPY[tensor.dtype]).itemsize
        data = ctypes.string_at(addresses[name], size) if tensor.is_shape_tensor else GPU.memory[addresses[name]][:size]
        values = np.frombuffer(data, NUMPY[tensor.dtype])[places >= 0]
        return values[np.argsort(places[places >= 0])].reshape(shape)

    def _compute(self, addresses):
        from onnx.helper import tensor_dtype_to_np_dtype
        from onnx.reference import ReferenceEvaluator

        engine = self._engine
        declared = {
            name: tensor_dtype_to_np_dtype(engine.tensors[name].info.type.tensor_type.elem_type)
            for name in self._shapes
        }
        feed = {name: self._read(name, addresses).astype(dtype) for name, dtype in declared.items()}
        with np.errstate(all="ignore"):
            values = zip(engine.outputs, ReferenceEvaluator(engine.model).run(None, feed), strict=True)
        return {name: value.astype(NUMPY[engine.tensors[name].dtype]) for name, value in values}

    def get_tensor_shape(self, name):
        return [1, -1] if self._varies else self._compute(self._addresses)[name].shape

    def execute_async_v3(self, stream):
        count_call()
        if self._scratch is None:
            return fail(self._engine.logger, "the context has no device memory", False)
        addresses = dict(self._addresses)
        for name, allocator in self._allocators.items():
            value = self._compute(addresses)[name]
            addresses[name] = allocator.reallocate_output(name, 0, value.nbytes, 256)
            allocator.notify_shape(name, value.shape)

        def compute():
            for name, value in self._compute(addresses).items():
                data = self._packed(name, value).tobytes()
                GPU.memory[addresses[name]][: len(data)] = np.frombuffer(data, np.uint8)

        reads, writes = ([addresses[name] for name in names] for names in (self._engine.inputs, self._engine.outputs))
        GPU.launch(stream, len(self._engine.layers()), reads, [*writes, self._scratch], compute)
        return True

    def report_to_profiler(self):
        for name in self._engine.layers():
            self.profiler.report_layer_time(name, 1.0)
        return True

"""A stand-in for TensorRT on the simulated GPU. An engine is its ONNX model, which ONNX's reference code computes.

STANDIN_TENSORRT is the version that it plays. Every layer takes a millisecond.
"""

import ctypes
import enum
import json
import os
import pickle
from types import SimpleNamespace

import numpy as np

from simulated_gpu import GPU

__version__ = os.environ.get("STANDIN_TENSORRT", "10.16.1")
_API = tuple(map(int, __version__.split(".")[:2]))


def _enum(names):
    return enum.IntEnum("Enum", names, start=0)


BuilderFlag = _enum("TF32 SPARSE_WEIGHTS GPU_FALLBACK" + " FP16 INT8" * (_API < (11,)) + " BF16 FP8" * (_API[0] == 10))
NetworkDefinitionCreationFlag = _enum("EXPLICIT_BATCH" if _API < (10,) else "NONE STRONGLY_TYPED")
TensorIOMode, TensorLocation, TensorFormat = _enum("INPUT OUTPUT"), _enum("DEVICE HOST"), _enum("LINEAR")
ProfilingVerbosity, LayerInformationFormat = _enum("NONE DETAILED"), _enum("JSON")
MemoryPoolType, DeviceType = _enum("WORKSPACE"), _enum("GPU DLA")
ILogger = IProfiler = IOutputAllocator = IInt8EntropyCalibrator2 = IInt8MinMaxCalibrator = object
_TYPES = {1: "FLOAT", 6: "INT32", 7: "INT64" if _API >= (10,) else "INT32", 9: "BOOL", 10: "HALF"}
_NUMPY = {"FLOAT": "f4", "INT32": "i4", "INT64": "i8", "BOOL": "?", "HALF": "f2"}


def init_libnvinfer_plugins(logger, namespace):
    return True


def _fail(logger, message, result=None):
    logger.log(SimpleNamespace(name="ERROR"), message)
    return result


def _tensors(model):
    import onnx

    graph = onnx.shape_inference.infer_shapes(model).graph
    shape_inputs = {node.input[1] for node in graph.node if node.op_type in ("Reshape", "Expand")}
    return {
        each.name: SimpleNamespace(
            name=each.name,
            dtype=SimpleNamespace(name=_TYPES[each.type.tensor_type.elem_type]),
            shape=[dim.dim_value or -1 for dim in each.type.tensor_type.shape.dim],
            is_shape_tensor=each.name in shape_inputs,
            is_network_output=each in graph.output,
            info=each,
        )
        for each in [*graph.input, *graph.value_info, *graph.output]
    }


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        import onnx

        network = self._network
        model = network.model = onnx.load(path)
        self._errors = [
            f"Plugin not found: {node.op_type}" for node in model.graph.node if not onnx.defs.has(node.op_type)
        ]
        self.num_errors, self.get_error = len(self._errors), self._errors.__getitem__
        tensors, nodes = _tensors(model), model.graph.node
        network.num_inputs, network.get_input = len(model.graph.input), lambda at: tensors[model.graph.input[at].name]
        network.num_layers = len(nodes)
        network.get_layer = lambda at: SimpleNamespace(num_outputs=1, get_output=lambda _: tensors[nodes[at].output[0]])
        network.mark_output = lambda tensor: model.graph.output.append(tensor.info)
        return not self._errors


class _Config:
    def __init__(self):
        self.flags, self.profiles, self.timings, self.workspace = {"TF32"}, [], None, None

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self.workspace = size

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.shapes)
        return len(self.profiles) - 1

    def set_calibration_profile(self, profile):
        return True

    def create_timing_cache(self, data):
        return SimpleNamespace(serialize=lambda: data + b"+")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return True

    def get_timing_cache(self):
        return self.timings


class _Profile:
    def __init__(self):
        self.shapes = {}

    def set_shape(self, name, *shapes):
        self.shapes[name] = shapes

    set_shape_input = set_shape


class Builder:
    platform_has_fast_fp16 = platform_has_fast_int8 = True
    create_builder_config, create_optimization_profile = _Config, _Profile

    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        assert flags == 1 or _API >= (10,)
        return SimpleNamespace()

    def build_serialized_network(self, network, config):
        inputs = [network.get_input(at) for at in range(network.num_inputs)]
        if any(-1 in each.shape or each.is_shape_tensor for each in inputs) and not config.profiles:
            return _fail(self._logger, "no optimization profile has been defined")
        calibrator = getattr(config, "int8_calibrator", None)
        built = {
            "flags": sorted(config.flags),
            "workspace": config.workspace,
            "dla": getattr(config, "DLA_core", None),
            "scales": calibrator and calibrator.read_calibration_cache().decode(),
            "timings": config.timings and config.timings.serialize().decode(),
        }
        print("stand-in built", json.dumps(built))
        return b"ftrt" + pickle.dumps((__version__, network.model, config.profiles, built))


class Runtime:
    num_DLA_cores, DLA_core = 2, None

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, data):
        version, *parts = pickle.loads(data[4:]) if data.startswith(b"ftrt") else [None]
        if version != __version__ or parts[2]["dla"] != self.DLA_core:
            return _fail(self._logger, "Serialization assertion failed: version tag does not match")
        return _Engine(self._logger, *parts)


class _Engine:
    device_memory_size = device_memory_size_v2 = 1 << 20

    def __init__(self, logger, model, profiles, built):
        self.logger, self.model, self.profiles, self.built = logger, model, profiles, built
        self.tensors, self.inputs = _tensors(model), [each.name for each in model.graph.input]
        self.outputs, self.taken = [each.name for each in model.graph.output], set()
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
        return TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def create_execution_context(self):
        return _Context(self)

    def layers(self):
        """Nodes fuse in pairs."""
        nodes = [node.name or node.output[0] for node in self.model.graph.node]
        return {" + ".join(nodes[at : at + 2]): nodes[at : at + 2] for at in range(0, len(nodes), 2)}

    def create_engine_inspector(self):
        # It finds fp32 faster for a model of one layer.
        kind = next(
            (each for each in ("INT8", "FP16") if each in self.built["flags"] and len(self.layers()) > 1), "Float"
        )
        layers = [
            {"Name": name, "LayerType": "Simulated", "Outputs": [{"Format/Datatype": kind}]}
            | ({"Metadata": "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes)} if _API >= (8, 6) else {})
            for name, nodes in self.layers().items()
        ]
        return SimpleNamespace(get_engine_information=lambda format: json.dumps({"Layers": layers}))


class _Context:
    def __init__(self, engine):
        self._engine, self._addresses, self._allocators, self._profile = engine, {}, {}, 0
        self._shapes = {name: engine.tensors[name].shape for name in engine.inputs}
        self._scratch = GPU.allocate(1)  # two streams that shared a context would race for it
        self._varies = any(node.op_type == "NonZero" for node in engine.model.graph.node)

    def set_optimization_profile_async(self, index, stream):
        if index >= len(self._engine.profiles) or (_API < (10,) and index in self._engine.taken):
            return _fail(self._engine.logger, f"profile {index} is in use, or absent", False)
        self._engine.taken.add(index)
        self._profile = index
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self._engine.profiles[self._profile][name]
        self._shapes[name] = shape
        fits = all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
        return fits or _fail(self._engine.logger, "the shape does not satisfy any optimization profile", False)

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return bool(address)

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def infer_shapes(self):
        return [name for name, shape in self._shapes.items() if -1 in shape]

    def _compute(self, addresses):
        from onnx.reference import ReferenceEvaluator

        engine, feed = self._engine, {}
        for name, shape in self._shapes.items():
            dtype, on_host = np.dtype(_NUMPY[engine.tensors[name].dtype.name]), engine.tensors[name].is_shape_tensor
            size = int(np.prod(shape)) * dtype.itemsize
            data = ctypes.string_at(addresses[name], size) if on_host else GPU.memory[addresses[name]][:size]
            feed[name] = np.frombuffer(data, dtype).reshape(shape)
        with np.errstate(all="ignore"):
            values = zip(engine.outputs, ReferenceEvaluator(engine.model).run(None, feed), strict=True)
        return {name: value.astype(_NUMPY[engine.tensors[name].dtype.name]) for name, value in values}

    def get_tensor_shape(self, name):
        return [1, -1] if self._varies else self._compute(self._addresses)[name].shape

    def execute_async_v3(self, stream):
        addresses = dict(self._addresses)
        for name, allocator in self._allocators.items():
            value = self._compute(addresses)[name]
            addresses[name] = allocator.reallocate_output(name, 0, value.nbytes, 256)
            allocator.notify_shape(name, value.shape)

        def compute():
            for name, value in self._compute(addresses).items():
                GPU.memory[addresses[name]][: value.nbytes] = np.frombuffer(value.tobytes(), np.uint8)

        reads, writes = ([addresses[name] for name in names] for names in (self._engine.inputs, self._engine.outputs))
        GPU.launch(stream, len(self._engine.layers()), reads, [*writes, self._scratch], compute)
        return True

    def report_to_profiler(self):
        for name in self._engine.layers():
            self.profiler.report_layer_time(name, 1.0)
        return True

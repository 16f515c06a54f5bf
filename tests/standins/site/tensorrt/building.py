"""The parser and the builder. A build prints what it was told."""

import json
import os
import pickle
import time
from types import SimpleNamespace

from .names import API, DataType, TacticSource, __version__, fail, start, tensors_of

_ON_DLA = "Conv", "Relu", "Tanh"
_QDQ = "QuantizeLinear", "DequantizeLinear"
_SETTINGS = "avg_timing_iterations", "max_aux_streams", "builder_optimization_level"


class _Layer:
    precision = None

    def __init__(self, node, tensors):
        self.name, self.op, self.output_types = node.name or node.output[0], node.op_type, {}
        self.type = SimpleNamespace(name={"Concat": "CONCATENATION", "MaxPool": "POOLING"}.get(self.op, self.op))
        self.num_inputs, self.get_input = len(node.input), lambda at: tensors.get(node.input[at])
        self.num_outputs, self.get_output = len(node.output), lambda at: tensors.get(node.output[at])
        self.set_output_type = self.output_types.__setitem__


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network
        self._flags = {"NATIVE_INSTANCENORM"} if API >= (10,) else set()

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def parse_from_file(self, path):
        import onnx

        network = self._network
        model = network.model = onnx.load(path)
        network.parser_flags = sorted(self._flags)  # one that is set later has no effect
        self._errors = [
            f"Plugin not found: {node.op_type}" for node in model.graph.node if not onnx.defs.has(node.op_type)
        ]
        self.num_errors, self.get_error = len(self._errors), self._errors.__getitem__
        tensors, graph = tensors_of(model), model.graph
        network.tensors, network.layers = tensors, [_Layer(node, tensors) for node in graph.node]
        network.num_inputs, network.get_input = len(graph.input), lambda at: tensors[graph.input[at].name]
        network.num_outputs, network.get_output = len(graph.output), lambda at: tensors[graph.output[at].name]
        network.num_layers, network.get_layer = len(network.layers), network.layers.__getitem__
        network.mark_output = lambda tensor: graph.output.append(tensor.info)
        return not self._errors


class _Config:
    DLA_core = int8_calibrator = timings = calibration = None

    def __init__(self):
        self.flags, self.profiles, self.pools, self.devices, self.tactics = {"TF32"}, [], {}, {}, 0b11000

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self.pools[pool.name] = size

    def get_tactic_sources(self):
        return self.tactics

    def set_tactic_sources(self, sources):
        self.tactics = sources

    def set_device_type(self, layer, device):
        self.devices[layer.name] = device.name

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.shapes)
        return len(self.profiles) - 1

    def set_calibration_profile(self, profile):
        """The opt shapes overwrite the others."""
        self.calibration = {name: usual for name, (_, usual, _) in profile.shapes.items()}
        return True

    def create_timing_cache(self, data):
        return SimpleNamespace(serialize=lambda: data + b"+", is_foreign=bool(data.strip(b"+")))

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = self.timings if cache.is_foreign else cache
        return not cache.is_foreign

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
        start(logger)
        self._logger, self._kernels = logger, b"k" * (int(os.environ.get("STANDIN_BUILDER_MIB", 0)) << 20)

    def create_network(self, flags):
        assert flags == 1 or API >= (10,)
        debug = []
        return SimpleNamespace(name="Unnamed Network 0", debug=debug, mark_debug=debug.append)

    def build_serialized_network(self, network, config):
        if until := os.environ.get("STANDIN_BUILD_UNTIL"):  # a real build takes minutes
            open(f"{until}.begun", "w").close()
            while not os.path.exists(until):
                time.sleep(0.02)
        inputs = [network.get_input(at) for at in range(network.num_inputs)]
        if any(-1 in tensor.shape or tensor.is_shape_tensor for tensor in inputs) and not config.profiles:
            return fail(self._logger, "no optimization profile has been defined")
        has_scales = config.int8_calibrator or any(layer.op in _QDQ for layer in network.layers)
        floats = [tensor for tensor in network.tensors.values() if tensor.dtype == DataType.FLOAT]
        if "INT8" in config.flags and not (has_scales or all(tensor.dynamic_range for tensor in floats)):
            return fail(self._logger, "Calibration failure occurred with no scaling factors detected")
        wanted = [
            layer for layer in network.layers if config.DLA_core is not None and config.devices.get(layer.name) != "GPU"
        ]
        for layer in (layer for layer in wanted if layer.op not in _ON_DLA and "GPU_FALLBACK" not in config.flags):
            return fail(
                self._logger, f"layer {layer.name} is not supported on DLA and falling back to GPU is not enabled"
            )
        built = {
            "flags": sorted(config.flags),
            "workspace": config.pools.pop("WORKSPACE", None),
            "dla": config.DLA_core,
            "scales": config.int8_calibrator and config.int8_calibrator.read_calibration_cache().decode(),
            "timings": config.timings and config.timings.serialize().decode(),
        }
        print("stand-in built", json.dumps(built))
        print("stand-in was also told", json.dumps(_also_told(network, config)))
        ports = {name: (tensor.dtype.name, tensor.allowed_formats) for name, tensor in network.tensors.items()}
        built |= {
            "name": network.name,
            "ports": ports,
            "on_dla": [layer.name for layer in wanted if layer.op in _ON_DLA],
        }
        return b"ftrt" + pickle.dumps((__version__, network.model, config.profiles, built))


def _also_told(network, config):
    return {
        "pools": config.pools,
        "tactics": [source.name for source in TacticSource if config.tactics >> source & 1],
        "precisions": {layer.name: layer.precision.name for layer in network.layers if layer.precision is not None},
        "output_types": {layer.name: layer.output_types[0].name for layer in network.layers if layer.output_types},
        "ranges": {name: tensor.dynamic_range[1] for name, tensor in network.tensors.items() if tensor.dynamic_range},
        "profiles": config.profiles,
        "calibration": config.calibration,
        "parser_flags": network.parser_flags,
        "debug": [tensor.name for tensor in network.debug],
        **{name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)},
    }

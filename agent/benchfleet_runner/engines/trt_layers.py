"""Options for single layers and tensors of a TensorRT network."""

from __future__ import annotations

import struct
from typing import Any, Iterator, TypeVar

from ..recorder import Fault
from ..wildcards import matching
from .trt_library import API, VERSION, data_type, member, type_name

T = TypeVar("T")

_DUMPABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")
_NO_ACTIVATION = ("int32", "int64", "bool", "uint8")
_INPUT_RANGE, _OUTPUT_RANGE = 2.0, 4.0  # trtexec's, for int8 without scales


def _layers(network: Any) -> list[Any]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def _inputs(layer: Any) -> list[Any]:
    return [each for each in map(layer.get_input, range(layer.num_inputs)) if each is not None]


def _outputs(layer: Any) -> list[Any]:
    return [each for each in map(layer.get_output, range(layer.num_outputs)) if each is not None]


def ports(network: Any) -> tuple[list[Any], list[Any]]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    return inputs, [network.get_output(index) for index in range(network.num_outputs)]


def chosen(network: Any, table: dict[str, T], key: str) -> Iterator[tuple[Any, T, bool]]:
    """Each layer that the table names, with its value and whether the name was exact."""
    used = set()
    for layer in _layers(network) if table else []:
        if (pattern := matching(layer.name, table)) is not None:
            used.add(pattern)
            yield layer, table[pattern], pattern == layer.name
    for pattern in sorted(table.keys() - used):
        if not any(matching(each.name, [pattern]) for each in _layers(network)):
            raise Fault(f"options.{key}: no layer matches {pattern}; `benchfleet inspect` lists them")


def _computes(layer: Any) -> bool:
    """Whether it gives activations. A wildcard leaves shapes, indices and masks as they are."""
    return not any(each.is_shape_tensor or type_name(each.dtype) in _NO_ACTIVATION for each in _outputs(layer))


def set_precisions(network: Any, table: dict[str, str]) -> None:
    for layer, name, is_exact in chosen(network, table, "layer_precisions"):
        if is_exact or _computes(layer):
            layer.precision = data_type(name)


def set_output_types(network: Any, table: dict[str, list[str]]) -> None:
    for layer, names, is_exact in chosen(network, table, "layer_output_types"):
        if len(names) not in (1, layer.num_outputs):
            raise Fault(f"options.layer_output_types: {layer.name} has {layer.num_outputs} outputs, not {len(names)}")
        for index in range(layer.num_outputs if is_exact or _computes(layer) else 0):
            layer.set_output_type(index, data_type(names[index % len(names)]))


def set_dummy_scales(network: Any) -> None:
    """A concatenation's inputs share its output's range, and a pooling's output its input's, or both would rescale."""
    for layer in _layers(network):
        kind = layer.type.name
        ranges = [(each, _OUTPUT_RANGE if kind == "CONCATENATION" else _INPUT_RANGE) for each in _inputs(layer)]
        ranges += [(each, _INPUT_RANGE if kind == "POOLING" else _OUTPUT_RANGE) for each in _outputs(layer)]
        for tensor, limit in ranges:
            if tensor.dynamic_range is None:
                tensor.set_dynamic_range(-limit, limit)


def set_port_scales(network: Any, cache: bytes) -> None:
    """TensorRT takes no scale for an int8 input or output from a calibration cache, whose lines are `NAME: HEX`."""
    lines = (line.rpartition(": ") for line in cache.decode(errors="replace").splitlines())
    scales = {name: digits for name, _, digits in lines}
    for tensor in (each for side in ports(network) for each in side if type_name(each.dtype) == "int8"):
        if tensor.name not in scales:
            raise Fault(f"options.calibration_cache has no scale for {tensor.name}, which is int8")
        limit = 127 * struct.unpack(">f", int(scales[tensor.name], 16).to_bytes(4, "big"))[0]
        tensor.set_dynamic_range(-limit, limit)


def set_formats(tensors: list[Any], formats: list[str], key: str, is_strongly_typed: bool) -> None:
    """Each format is a type and layouts, as in `fp16:linear+hwc8`. A lone one is for all the tensors."""
    if len(formats) not in (0, 1, len(tensors)):
        raise Fault(f"options.{key} has {len(formats)} formats, and the model {len(tensors)} such tensors")
    for tensor, text in zip(tensors, formats * len(tensors)):
        name, _, layouts = text.partition(":")
        if not is_strongly_typed:
            tensor.dtype = data_type(name)
        elif tensor.dtype != data_type(name):
            raise Fault(f"options.{key}: the model's own types decide, and {tensor.name} is {type_name(tensor.dtype)}")
        tensor.allowed_formats = sum({1 << int(member("TensorFormat", each)) for each in layouts.split("+")})


def mark_debug(network: Any, names: list[str]) -> None:
    """Keeps these tensors from being fused away."""
    if names and API < (10, 0):
        raise Fault(f"options.debug_tensors needs TensorRT 10, and this is {VERSION}")
    known = [*ports(network)[0], *(each for layer in _layers(network) for each in _outputs(layer))] if names else []
    by_name = {each.name: each for each in known}
    for name in names:
        if name not in by_name:
            raise Fault(f"options.debug_tensors: the network has no tensor {name}")
        network.mark_debug(by_name[name])


def expose(network: Any, names: set[str]) -> None:
    for tensor in (each for layer in (_layers(network) if names else []) for each in _outputs(layer)):
        is_hidden = tensor.name in names and not (tensor.is_network_output or tensor.is_shape_tensor)
        if is_hidden and type_name(tensor.dtype) in _DUMPABLE:
            network.mark_output(tensor)

"""Options for single layers and tensors of a TensorRT network."""

from __future__ import annotations

import struct
from typing import Any, Iterator, TypeVar

from ...faults import Fault
from ...wildcards import matching
from .library import API, VERSION, data_type, member, type_name

T = TypeVar("T")

_DUMPABLE = ("float32", "float16", "bfloat16", "int32", "int64", "bool")
_NO_ACTIVATION = ("int32", "int64", "bool", "uint8")
_INPUT_RANGE, _OUTPUT_RANGE = 2.0, 4.0  # trtexec's, for int8 without scales


def _layers(network: Any) -> list[Any]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def _inputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]


def io_tensors(network: Any) -> tuple[list[Any], list[Any]]:
    """Returns the network's inputs and its outputs."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    return inputs, [network.get_output(index) for index in range(network.num_outputs)]


def matching_layers(network: Any, table: dict[str, T], key: str) -> Iterator[tuple[Any, T, bool]]:
    """Yields each layer that the table names, with its value and whether the name was exact."""
    used = set()
    for layer in _layers(network) if table else []:
        if (pattern := matching(layer.name, table)) is not None:
            used.add(pattern)
            yield layer, table[pattern], pattern == layer.name
    for pattern in sorted(table.keys() - used):
        if not any(matching(layer.name, [pattern]) for layer in _layers(network)):
            raise Fault(f"options.{key}: no layer matches {pattern}; `benchfleet inspect` lists them")


def _computes(layer: Any) -> bool:
    """Returns whether the layer gives activations. A wildcard leaves shapes, indices and masks as they are."""
    return not any(tensor.is_shape_tensor or type_name(tensor.dtype) in _NO_ACTIVATION for tensor in _outputs(layer))


def set_precisions(network: Any, table: dict[str, str]) -> None:
    for layer, name, is_exact in matching_layers(network, table, "layer_precisions"):
        if is_exact or _computes(layer):
            layer.precision = data_type(name)


def set_output_types(network: Any, table: dict[str, list[str]]) -> None:
    for layer, names, is_exact in matching_layers(network, table, "layer_output_types"):
        if len(names) not in (1, layer.num_outputs):
            raise Fault(f"options.layer_output_types: {layer.name} has {layer.num_outputs} outputs, not {len(names)}")
        for index in range(layer.num_outputs if is_exact or _computes(layer) else 0):
            layer.set_output_type(index, data_type(names[index % len(names)]))


def set_dummy_scales(network: Any) -> None:
    """Gives made-up int8 ranges to the tensors that have none.

    A concatenation's inputs share its output's range, and a pooling's output its input's, or both would rescale.
    """
    for layer in _layers(network):
        kind = layer.type.name
        ranges = [(tensor, _OUTPUT_RANGE if kind == "CONCATENATION" else _INPUT_RANGE) for tensor in _inputs(layer)]
        ranges += [(tensor, _INPUT_RANGE if kind == "POOLING" else _OUTPUT_RANGE) for tensor in _outputs(layer)]
        for tensor, limit in ranges:
            if tensor.dynamic_range is None:
                tensor.set_dynamic_range(-limit, limit)


def set_io_scales(network: Any, cache: bytes) -> None:
    """Sets the scales of int8 inputs and outputs, which TensorRT does not take from a calibration cache.

    The cache's lines are `NAME: HEX`.
    """
    lines = (line.rpartition(": ") for line in cache.decode(errors="replace").splitlines())
    scales = {name: digits for name, _, digits in lines}
    for tensor in (tensor for side in io_tensors(network) for tensor in side if type_name(tensor.dtype) == "int8"):
        if tensor.name not in scales:
            raise Fault(f"options.calibration_cache has no scale for {tensor.name}, which is int8")
        limit = 127 * struct.unpack(">f", int(scales[tensor.name], 16).to_bytes(4, "big"))[0]
        tensor.set_dynamic_range(-limit, limit)


def set_formats(tensors: list[Any], formats: list[str], key: str, is_strongly_typed: bool) -> None:
    """Sets the tensors' types and layouts, from formats such as `fp16:linear+hwc8`. A lone one is for all of them."""
    if len(formats) not in (0, 1, len(tensors)):
        raise Fault(f"options.{key} has {len(formats)} formats, and the model {len(tensors)} such tensors")
    for tensor, text in zip(tensors, formats * len(tensors)):
        name, _, layouts = text.partition(":")
        if not is_strongly_typed:
            tensor.dtype = data_type(name)
        elif tensor.dtype != data_type(name):
            raise Fault(f"options.{key}: the model's own types decide, and {tensor.name} is {type_name(tensor.dtype)}")
        tensor.allowed_formats = sum({1 << int(member("TensorFormat", layout)) for layout in layouts.split("+")})


def mark_debug(network: Any, names: list[str]) -> None:
    """Keeps these tensors from being fused away."""
    if names and API < (10, 0):
        raise Fault(f"options.debug_tensors needs TensorRT 10, and this is {VERSION}")
    tensors = (
        [*io_tensors(network)[0], *(tensor for layer in _layers(network) for tensor in _outputs(layer))]
        if names
        else []
    )
    by_name = {tensor.name: tensor for tensor in tensors}
    for name in names:
        if name not in by_name:
            raise Fault(f"options.debug_tensors: the network has no tensor {name}")
        network.mark_debug(by_name[name])


def expose(network: Any, names: set[str]) -> None:
    """Makes the named tensors outputs, where TensorRT can output them."""
    for tensor in (tensor for layer in (_layers(network) if names else []) for tensor in _outputs(layer)):
        is_hidden = tensor.name in names and not (tensor.is_network_output or tensor.is_shape_tensor)
        if is_hidden and type_name(tensor.dtype) in _DUMPABLE:
            network.mark_output(tensor)

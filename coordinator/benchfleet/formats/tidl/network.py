"""TIDL's network file for AM57x: a C struct of 256 layer slots, with no magic number and no names."""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_runner.sizes import byte_size

from ..text import refuse_lfs_pointer

# The sizes of the header and of a layer, by the file's size: from version 1.3, and before it.
LAYOUTS = {484384: (32, 1892), 483364: (36, 1888)}
TYPES = [
    *("Data", "Convolution", "Pooling", "ReLU", "PReLU", "EltWise", "InnerProduct", "SoftMax", "BatchNorm", "Bias"),
    *("Scale", "Deconv2D", "Concat", "Split", "Slice", "Crop", "Flatten", "DropOut", "ArgMax", "DetectionOutput"),
]
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32"]
_KERNEL, _TYPE, _INPUTS, _OUTPUTS, _GROUP = 36, 200, 212, 1044, 1880  # offsets in a layer
_BUFFER = struct.Struct("<2i28x4i")  # dataId, elementType, and N, C, H, W


@dataclass(frozen=True)
class Buffer:
    """A tensor that a layer writes."""

    id: int
    name: str
    dtype: str
    batch: int
    shape: list[int]  # channels, height, width

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)

    def described(self) -> dict[str, Any]:
        """Returns the name, type, shape and size to read it with.

        Detections are declared as bytes, but are rows of seven floats.
        """
        floats = self.name.startswith("detectionoutput") and self.size % 28 == 0
        dtype, shape = ("float32", [self.size // 28, 7]) if floats else (self.dtype, self.shape)
        return {"name": self.name, "dtype": dtype, "shape": shape, "size": self.size}


@dataclass(frozen=True)
class Layer:
    index: int
    type: str
    group: int
    inputs: list[int]  # ids of buffers
    outputs: list[Buffer]
    weight_bytes: int


@dataclass(frozen=True)
class Network:
    layers: list[Layer]

    @property
    def computing(self) -> list[Layer]:
        """The layers that do work. The others, of the type Data, mark inputs and outputs."""
        return [layer for layer in self.layers if layer.type != "Data"]

    @property
    def buffers(self) -> dict[int, Buffer]:
        return {buffer.id: buffer for layer in self.layers for buffer in layer.outputs}

    @property
    def inputs(self) -> list[Buffer]:
        return [
            buffer for layer in self.layers if layer.type == "Data" and not layer.inputs for buffer in layer.outputs
        ]

    @property
    def outputs(self) -> list[Buffer]:
        return [self.buffers[id] for layer in self.layers if layer.type == "Data" for id in layer.inputs]


def read(path: Path) -> Network:
    refuse_lfs_pointer(path)
    size = path.stat().st_size
    if size not in LAYOUTS:
        raise BadInput(
            f"{path} has {size:,} bytes, but a TIDL network for AM57x has 484,384, or 483,364 before version 1.3. "
            "It is cut short, or is the parameter file, or is for a C7x board",
            "invalid_file",
        )
    data = path.read_bytes()
    header_size, layer_size = LAYOUTS[size]
    count, weight_size = struct.unpack_from("<2i", data)
    try:
        if not 3 <= count <= 256:
            raise ValueError(f"it claims {count} layers")
        network = Network([])
        for index in range(count):
            start = header_size + index * layer_size
            network.layers.append(_layer(index, data[start : start + layer_size], weight_size, network.buffers))
        if not (network.inputs and network.outputs and network.computing):
            raise ValueError("it has no input, no output or nothing between them")
    except ValueError as error:
        raise BadInput(f"{path} is damaged, or is not a TIDL network: {error}", "invalid_file") from None
    return network


def _layer(index: int, data: bytes, weight_size: int, earlier: dict[int, Buffer]) -> Layer:
    """Parses one layer's slot. `earlier` has the buffers that the layers before it write. Raises ValueError."""
    number, input_count, output_count = struct.unpack_from("<3i", data, _TYPE)
    if not 0 <= number < len(TYPES):
        what = "one that TI's import tool could not convert" if number == 255 else f"of the unknown type {number}"
        raise ValueError(f"layer {index} is {what}")
    if not (-1 <= input_count <= 16 and -1 <= output_count <= 16):
        raise ValueError(f"layer {index} has {input_count} inputs and {output_count} outputs")
    kind = TYPES[number]
    outputs = []
    inputs = [_BUFFER.unpack_from(data, _INPUTS + slot * _BUFFER.size)[0] for slot in range(input_count)]
    if not earlier.keys() >= set(inputs):
        raise ValueError(f"layer {index} reads what no earlier layer writes")
    for slot in range(output_count):
        id, dtype, batch, *shape = _BUFFER.unpack_from(data, _OUTPUTS + slot * _BUFFER.size)
        if not 0 <= dtype < len(DTYPES) or min(batch, *shape) < 1 or batch * prod(shape) >= 2**31:
            raise ValueError(f"layer {index} has an impossible type or shape")
        outputs.append(Buffer(id, f"{kind.lower()}_{id}", DTYPES[dtype], batch, shape))

    weights = 0
    if kind == "Convolution":
        channels_in, channels_out, groups, width, height = struct.unpack_from("<5i", data, _KERNEL)
        weights = channels_in * channels_out // max(groups, 1) * width * height
    elif kind == "InnerProduct" and inputs and outputs:
        weights = prod(earlier[inputs[0]].shape) * prod(outputs[0].shape)
    (group,) = struct.unpack_from("<i", data, _GROUP)
    return Layer(
        index=index, type=kind, group=group, inputs=inputs, outputs=outputs, weight_bytes=weights * weight_size
    )

"""Reads what an OpenVINO IR model declares: an XML file, with its weights in a `.bin` file of the same name."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from benchfleet_protocol.errors import BadInput

from ..results.models import LayerSpec, ModelInfo, TensorSpec
from . import model_kinds
from .text import refuse_lfs_pointer

_TYPES = {
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "STRING": "string"},
}
# The types of weights, for each precision below fp32.
_PRECISIONS = {
    "fp16": {"f16"},
    "bf16": {"bf16"},
    "fp8": {"f8e4m3", "f8e5m2"},
    "int8": {"i8", "u8"},
    "int4": {"i4", "u4", "nf4"},
}


@dataclass(frozen=True)
class Network:
    """What an engine needs to know of an IR model."""

    model: ModelInfo
    weight_bytes: int  # the least that its `.bin` file must have
    precisions: list[str]  # those below fp32 that its weights and quantisers have
    has_state: bool


def files_in(folder: Path) -> list[Path]:
    """Lists the IR models in a folder. The tokenizers that Optimum saves beside one are left out."""
    return [
        path
        for path in sorted(folder.glob("*.xml"))
        if path.with_suffix(".bin").exists() and "tokenizer" not in path.stem
    ]


def read(path: Path) -> Network:
    refuse_lfs_pointer(path)
    model_kinds.refuse_others(path, model_kinds.OPENVINO)
    try:
        net = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadInput(f"{path} is no OpenVINO IR model, or is cut short: {error}", "invalid_file") from None
    if net.tag != "net" or net.find("layers") is None:
        raise BadInput(f"{path} is XML, but no OpenVINO IR model", "invalid_file")
    if net.get("version") not in ("10", "11"):
        message = f"{path} has IR version {net.get('version')}, and OpenVINO reads 10 and 11; convert the model again"
        raise BadInput(message, "unsupported")
    try:
        return _network(net)
    except (LookupError, ValueError) as error:
        raise BadInput(
            f"{path} is damaged: a layer, port or size is missing or wrong ({error})", "invalid_file"
        ) from None


def _network(net: Element) -> Network:
    layers = net.findall("layers/layer")
    ports = {(layer.attrib["id"], port.attrib["id"]): port for layer in layers for port in layer.findall("output/port")}
    sources = {
        edge.attrib["to-layer"]: ports[edge.attrib["from-layer"], edge.attrib["from-port"]]
        for edge in net.findall("edges/edge")
    }
    inputs, outputs, rows = [], [], []
    for layer in layers:
        name, kind = layer.attrib["name"], layer.attrib["type"]
        if kind == "Parameter":
            port = layer.findall("output/port")[0]
            names = _names(port.get("names"))
            inputs.append(_tensor(name if name in names or not names else names[0], port))
        elif kind == "Result":
            port = sources[layer.attrib["id"]]
            outputs.append(_tensor([*_names(layer.get("output_names")), *_names(port.get("names")), name][0], port))
        elif kind != "Const":
            named = [(tensor, port) for port in layer.findall("output/port") for tensor in _names(port.get("names"))]
            rows += [LayerSpec(name, kind, _shape(port), tensor) for tensor, port in named]
    weights = net.findall(".//layer[@type='Const']/data")
    kinds = {layer.get("type") for layer in net.iter("layer")}
    types = {data.get("element_type") for data in weights} | ({"i8"} if "FakeQuantize" in kinds else set())
    return Network(
        ModelInfo(inputs, outputs, rows),
        weight_bytes=max((int(data.attrib["offset"]) + int(data.attrib["size"]) for data in weights), default=0),
        precisions=[name for name, among in _PRECISIONS.items() if types & among],
        has_state="ReadValue" in kinds,
    )


def _names(text: str | None) -> list[str]:
    """Splits a list of a tensor's names, in which a name's own comma follows a backslash."""
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text or "") if name]


def _shape(port: Element) -> list[int | None]:
    sizes = [int(dim.text or "") for dim in port.findall("dim")]
    return [None if size < 0 else size for size in sizes]


def _tensor(name: str, port: Element) -> TensorSpec:
    return TensorSpec(name, _TYPES.get(port.get("precision", ""), "unknown"), _shape(port))

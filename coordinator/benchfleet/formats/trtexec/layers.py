"""Layer information: the JSON of TensorRT's engine inspector, which `--exportLayerInfo` writes."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...results import LayerTime

Layers = dict[str, Any]

_TYPE_WORDS = {"fp16": "half|fp16", "bf16": "bf16|bfloat16", "fp8": "fp8", "int8": "int8"}


def parse(text: str) -> Layers:
    """Parses layer information, or raises ValueError.

    Some versions leave control characters unescaped, and write a bare inf or nan.
    """
    bare = r'("(?:[^"\\]|\\.)*"?)|(-?\b(?:inf|nan)\b)'
    quoted = re.sub(bare, lambda match: match[1] or f'"{match[2]}"', text, flags=re.DOTALL)
    document = json.loads(quoted, strict=False, parse_constant=str)
    listed = document.get("Layers") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not all(isinstance(_as_dict(layer).get("Name"), str) for layer in listed):
        raise ValueError("it has no list of named layers")
    return dict(document)


def write(layers: Layers) -> str:
    return json.dumps(layers, indent=1) + "\n"


def _as_dict(layer: Any) -> dict[str, Any]:
    """Returns a layer as a dict. It is a bare name unless the engine was built with detailed verbosity."""
    return layer if isinstance(layer, dict) else {"Name": layer}


def from_layer_time(layer: LayerTime) -> dict[str, str] | str:
    """Describes a layer of another engine's profile as TensorRT's inspector would."""
    nodes = {} if layer.nodes is None else {"Metadata": "\x1e".join(f"[ONNX Layer: {node}]" for node in layer.nodes)}
    return {"Name": layer.name, "LayerType": layer.type, **nodes} if layer.type else layer.name


def names(layers: Layers) -> list[str]:
    return [_as_dict(layer)["Name"] for layer in layers["Layers"]]


def fuller(exported: Layers | None, printed: Layers | None) -> Layers | None:
    """Returns the exported layers, unless they have only names where the printed ones have types."""

    def has_types(layers: Layers | None) -> bool:
        return any(isinstance(layer, dict) for layer in (layers or {}).get("Layers", []))

    return printed if has_types(printed) and not has_types(exported) else exported or printed


def annotate(profile: list[LayerTime] | None, layers: Layers, nodes: Iterable[str] = ()) -> list[LayerTime] | None:
    """Adds each layer's type and ONNX nodes to a profile.

    Before 8.6 only a layer's name tells its nodes, so the name's parts are looked up in `nodes`, which has them all.
    """
    by_name = {layer["Name"]: layer for layer in map(_as_dict, layers["Layers"])}
    node_names = set(nodes)

    def annotated(time: LayerTime) -> LayerTime:
        layer = by_name.get(time.name, {})
        fused: list[str] | None
        if "Metadata" in layer:
            parts = (
                re.fullmatch(r"\[ONNX Layer: (.*)\]", part) for part in re.split("[\x1e\x1f]", str(layer["Metadata"]))
            )
            fused = list(dict.fromkeys(part[1] for part in parts if part))
        elif node_names and not time.name.startswith("Reformatting"):  # such a layer is named after a neighbour
            fused = [part for part in re.split(r" \+ | \|\| |PWN\(|, |\)", time.name) if part in node_names] or None
        else:
            fused = None
        kind = layer.get("LayerType")
        return replace(time, type=kind if isinstance(kind, str) else time.type, nodes=fused)

    return None if profile is None else [annotated(time) for time in profile]


def uses(layers: Layers, precision: str) -> bool:
    """Tells whether any layer takes or gives a precision. It is true if the layers' types are not known."""
    tensors = [
        tensor
        for layer in map(_as_dict, layers["Layers"])
        for key in ("Inputs", "Outputs")
        for tensor in layer.get(key, [])
    ]
    types = [f"{tensor.get('Format/Datatype', '')} {tensor.get('Datatype', '')}" for tensor in tensors]
    return not types or any(re.search(_TYPE_WORDS[precision], text, re.IGNORECASE) for text in types)

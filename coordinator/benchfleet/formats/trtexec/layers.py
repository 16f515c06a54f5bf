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
    """Raises ValueError. Some versions leave control characters unescaped, and write a bare inf or nan."""
    bare = r'("(?:[^"\\]|\\.)*"?)|(-?\b(?:inf|nan)\b)'
    quoted = re.sub(bare, lambda match: match[1] or f'"{match[2]}"', text, flags=re.DOTALL)
    found = json.loads(quoted, strict=False, parse_constant=str)
    listed = found.get("Layers") if isinstance(found, dict) else None
    if not isinstance(listed, list) or not all(isinstance(_described(layer).get("Name"), str) for layer in listed):
        raise ValueError("it has no list of named layers")
    return dict(found)


def write(layers: Layers) -> str:
    return json.dumps(layers, indent=1) + "\n"


def _described(layer: Any) -> dict[str, Any]:
    """A layer is a bare name unless the engine was built with detailed verbosity."""
    return layer if isinstance(layer, dict) else {"Name": layer}


def of_time(layer: LayerTime) -> dict[str, str] | str:
    """Another engine's layer, as the inspector would describe it."""
    nodes = {} if layer.nodes is None else {"Metadata": "\x1e".join(f"[ONNX Layer: {each}]" for each in layer.nodes)}
    return {"Name": layer.name, "LayerType": layer.type, **nodes} if layer.type else layer.name


def names(layers: Layers) -> list[str]:
    return [_described(layer)["Name"] for layer in layers["Layers"]]


def fuller(exported: Layers | None, printed: Layers | None) -> Layers | None:
    """The file's, unless it has only names where the log has types."""

    def has_types(layers: Layers | None) -> bool:
        return any(isinstance(layer, dict) for layer in (layers or {}).get("Layers", []))

    return printed if has_types(printed) and not has_types(exported) else exported or printed


def annotate(profile: list[LayerTime] | None, layers: Layers, nodes: Iterable[str] = ()) -> list[LayerTime] | None:
    """Adds each layer's type and ONNX nodes. Before 8.6 only its name tells, held against all the `nodes`."""
    by_name, known = {each["Name"]: each for each in map(_described, layers["Layers"])}, set(nodes)

    def annotated(time: LayerTime) -> LayerTime:
        layer = by_name.get(time.name, {})
        fused: list[str] | None
        if "Metadata" in layer:
            parts = (
                re.fullmatch(r"\[ONNX Layer: (.*)\]", part) for part in re.split("[\x1e\x1f]", str(layer["Metadata"]))
            )
            fused = list(dict.fromkeys(part[1] for part in parts if part))
        elif known and not time.name.startswith("Reformatting"):  # which is named for a neighbour
            fused = [part for part in re.split(r" \+ | \|\| |PWN\(|, |\)", time.name) if part in known] or None
        else:
            fused = None
        kind = layer.get("LayerType")
        return replace(time, type=kind if isinstance(kind, str) else time.type, nodes=fused)

    return None if profile is None else [annotated(time) for time in profile]


def uses(layers: Layers, precision: str) -> bool:
    tensors = [
        tensor
        for layer in map(_described, layers["Layers"])
        for key in ("Inputs", "Outputs")
        for tensor in layer.get(key, [])
    ]
    types = [f"{tensor.get('Format/Datatype', '')} {tensor.get('Datatype', '')}" for tensor in tensors]
    return not types or any(re.search(_TYPE_WORDS[precision], each, re.IGNORECASE) for each in types)

"""Reads an ONNX graph as a part of a model that generates tokens. Inputs and outputs are known by their names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import onnx_file

TOKENS = "input_ids", "decoder_input_ids"
LOGITS = "logits"
# The inputs that the loop makes for each step, by their kind.
COMPUTED = {
    **dict.fromkeys(TOKENS, "tokens"),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), "mask"),
    "position_ids": "positions",
    "cache_position": "cache_position",
    "use_cache_branch": "use_cache",
    "num_logits_to_keep": "one",
}
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_UNCHANGED = "Cast", "Reshape", "Unsqueeze", "Squeeze", "Identity", "Flatten"  # ops that pass indices on as they are
_COS_CACHE = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}  # the input that has a row for each position


def is_cache(name: str) -> bool:
    return bool(re.match(r"past(_key_values)?[._](?!sequence_length)", name))


def is_of_encoder(cache: str) -> bool:
    """Tells whether a cache is that of attention to the encoder, which the first step fills for good."""
    return bool(re.search("encoder|cross", cache))


def present_of(cache: str) -> str:
    """Returns the name of the output that gives a cache's next value."""
    return re.sub("^past(_key_values)?", "present", cache)


@dataclass(frozen=True)
class Limits:
    """What a decoder's own weights tell of it. Either limit is None if they do not."""

    vocabulary: int | None
    context: int | None
    bits: int | None  # of the narrowest weights that are packed in blocks
    quantises_activations: bool


def read_limits(path: Path) -> Limits:
    """Finds the tables that tokens and positions index, in the graph and in its branches."""
    parts = list(onnx_file.parts(onnx_file.outline(path)))
    nodes = [part for part in parts if part.DESCRIPTOR.name == "NodeProto"]
    rows = {part.name: part.dims[0] for part in parts if part.DESCRIPTOR.name == "TensorProto" and part.dims}
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _UNCHANGED and node.input}

    def source(name: str) -> str:
        for _ in range(8):
            name = sources.get(name, name)
        return name

    def rows_indexed_by(*inputs: str) -> list[Any]:
        gathers = (node for node in nodes if node.op_type == "Gather" and not any(field.i for field in node.attribute))
        return [rows.get(node.input[0]) for node in gathers if source(node.input[-1]) in inputs]

    rotary = [rows.get(name) for node in nodes if (at := _COS_CACHE.get(node.op_type)) for name in node.input[at:][:1]]
    packed = (field for node in nodes if node.op_type == "MatMulNBits" for field in node.attribute)
    return Limits(
        vocabulary=min(filter(None, rows_indexed_by(*TOKENS)), default=None),
        context=min(filter(None, rows_indexed_by("position_ids", "cache_position") + rotary), default=None),
        bits=min((field.i for field in packed if field.name == "bits"), default=None),
        quantises_activations=any(re.match("(Dynamic)?Quantize|QLinear|QGemm", node.op_type) for node in nodes),
    )

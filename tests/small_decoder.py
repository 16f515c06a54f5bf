"""A small transformer that generates tokens, in the layouts that exporters write, and in numpy without a cache."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import models
from models import T, node, port

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS, START = 96, 48, 32, 2, 2, 5
WORDS = ["<s>", "the", "cat", "sat", "café"]
ENCODED = "encoder_hidden_states"
FAULTS = "wrong positions", "stale cache", "damaged layer"


def _weights():
    random = np.random.RandomState(0)
    parts = "q", "k", "v", "cross_q", "cross_k", "cross_v", "mlp"
    made = {f"{layer}.{part}": random.randn(WIDTH, WIDTH) / WIDTH**0.5 for layer in range(LAYERS) for part in parts}
    tables = {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    made |= {name: random.randn(*shape) * 0.6 for name, shape in tables.items()}
    return {name: values.astype(np.float32) for name, values in made.items()}


WEIGHTS = _weights()


def logits(tokens, encoded=None):
    """Returns the logits of the token after a sequence, from one pass over all of it."""

    def attend(name, x, memory, causal):
        parts = zip("qkv", (x, memory, memory), strict=True)
        q, k, v = ((of @ WEIGHTS[name + part]).reshape(len(of), HEADS, -1).swapaxes(0, 1) for part, of in parts)
        scores = np.exp(q @ k.swapaxes(1, 2) / 4)
        scores = np.tril(scores) if causal else scores
        return (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)

    x = WEIGHTS["tokens"][tokens].astype(float) + WEIGHTS["positions"][: len(tokens)]
    for layer in range(LAYERS):
        x = x + attend(f"{layer}.", x, x, causal=True)
        x = x if encoded is None else x + attend(f"{layer}.cross_", x, encoded, causal=False)
        x = x + np.tanh(x @ WEIGHTS[f"{layer}.mlp"])
    return x[-1] @ WEIGHTS["head"]


def greedy(prompt, count, encoded=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(tokens, encoded).argmax()))
    return tokens[len(prompt) :]


class _Graph:
    """Collects nodes: `g.Add(a, b)` adds one and returns its output's name. What is no name becomes a constant."""

    def __init__(self, prefix=""):
        self.nodes, self.outputs, self._prefix, self.is_branch = [], [], prefix, bool(prefix)

    def __getattr__(self, op):
        def add(*inputs, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            name = f"{self._prefix}{op}_{len(self.nodes)}"
            self.nodes.append(node(op, names, [name], name, **attributes))
            return name

        return add

    def constant(self, values):
        return self.Constant(value=numpy_helper.from_array(np.asarray(values)))

    def give(self, name, tensor, shape):
        self.nodes.append(node("Identity", [tensor], [self._prefix + name]))
        self.outputs.append(port(self._prefix + name, shape=shape))

    def heads(self, x, weights):
        return self.Transpose(self.Reshape(self.MatMul(x, weights), [0, 0, HEADS, -1]), perm=[0, 2, 1, 3])

    def attend(self, x, weights, k, v, allowed=None):
        scores = self.Div(self.MatMul(self.heads(x, weights), self.Transpose(k, perm=[0, 1, 3, 2])), np.float32(4))
        scores = self.Where(self.Cast(allowed, to=T.BOOL), scores, np.float32(-1e4)) if allowed else scores
        mixed = self.Transpose(self.MatMul(self.Softmax(scores), v), perm=[0, 2, 1, 3])
        return self.Add(x, self.Reshape(mixed, [0, 0, -1]))


def _cache_shape(length="past_sequence_length", head=WIDTH // HEADS):
    return ["batch_size", HEADS, length, head]


def _caches(kinds, **sizes):
    names = (f"{layer}{kind}.{part}" for layer in range(LAYERS) for kind in kinds for part in ("key", "value"))
    return [
        port(f"past_key_values.{name}", shape=_cache_shape("encoder_length" if "encoder" in name else "past", **sizes))
        for name in names
    ]


def _step(g, cached=True, cross=False, masked=True, fault=None):
    """Adds the decoder's nodes. Without `masked`, it has no mask or positions among its inputs, as Whisper has none."""
    own, count = ".decoder" * cross, g.Shape("input_ids", start=1)
    past = g.Shape(f"past_key_values.0{own}.key", start=2, end=3) if cached else g.constant([0])
    total = g.Add(past, count)
    positions = "position_ids" if masked else g.Range(g.Squeeze(past), g.Squeeze(total), 1)
    if fault == "wrong positions":  # each step starts from 0
        positions = g.Sub(positions, past)
    allowed = g.Trilu(g.Expand(1, g.Concat(count, total, axis=0)), g.Squeeze(past), upper=0)
    allowed = g.Mul(allowed, g.Unsqueeze("attention_mask", [1, 2])) if masked else allowed
    x = g.Add(g.Gather("tokens", "input_ids"), g.Gather("positions", positions))
    for layer in range(LAYERS):
        both, across = [], []
        for part in "key", "value":
            new, old = g.heads(x, f"{layer}.{part[0]}"), f"past_key_values.{layer}{own}.{part}"
            both.append(kept := g.Concat(old, new, axis=2) if cached else new)
            if fault == "stale cache":  # it grows, by its first entry again
                kept = g.Concat(old, g.Slice(kept, [0], count, [2]), axis=2)
            g.give(f"present.{layer}{own}.{part}", kept, _cache_shape("total"))
        x = g.attend(x, f"{layer}.q", *both, allowed)
        for part in ("key", "value") * cross:
            name = f"{layer}.encoder.{part}"
            across.append(f"past_key_values.{name}" if cached else g.heads(ENCODED, f"{layer}.cross_{part[0]}"))
            if g.is_branch or not cached:
                dummy = g.constant(np.zeros((0, HEADS, 1, WIDTH // HEADS), np.float32))
                g.give(f"present.{name}", dummy if cached else across[-1], [None] * 4)
        x = g.attend(x, f"{layer}.cross_q", *across) if cross else x
        x = g.Add(x, g.Tanh(g.MatMul(x, f"{layer}.mlp")))
    g.give("logits", g.MatMul(x, "head"), ["batch_size", "sequence_length", VOCABULARY])
    return g


def _ids(name="input_ids", length="sequence_length"):
    return port(name, T.INT64, ["batch_size", length])


def _save(g, inputs, path, weights=WEIGHTS):
    used = {name for each in g.nodes for inner in (each, *_inner_nodes(each)) for name in inner.input}
    return models.save(
        models.graph(g.nodes, inputs, g.outputs, **{k: v for k, v in weights.items() if k in used}), path
    )


def _inner_nodes(outer):
    return [inner for field in outer.attribute for inner in field.g.node]


def _merged(**how):
    """Returns one If around the graph for the first step and that for the others."""
    first, later = _step(_Graph("first/"), cached=False, **how), _step(_Graph("later/"), **how)
    branches = [helper.make_graph(each.nodes, "branch", [], each.outputs) for each in (later, first)]
    g = _Graph()
    g.outputs = [helper.make_value_info(each.name.removeprefix("first/"), each.type) for each in first.outputs]
    names = [each.name for each in g.outputs]
    g.nodes = [node("If", ["use_cache_branch"], names, "if", then_branch=branches[0], else_branch=branches[1])]
    return g


def decoder(folder="decoder", layout="plain", fault=None):
    """Writes a folder with the model and its tokenizer, as `plain`, `merged`, `two files` or `genai`."""
    folder, weights = Path(folder), dict(WEIGHTS)
    if fault == "damaged layer":
        weights["1.mlp"] = np.round(weights["1.mlp"] * 2) / 2
    given = [_ids("attention_mask", "past_sequence_length + sequence_length"), _ids(), _ids("position_ids")]
    if layout == "merged":
        inputs = [*given, *_caches([""]), port("use_cache_branch", T.BOOL, [1])]
        _save(_merged(), inputs, folder / "decoder_model_merged.onnx")
    elif layout == "two files":
        _save(_step(_Graph(), cached=False), given, folder / "decoder_model.onnx")
        _save(_step(_Graph()), given + _caches([""]), folder / "decoder_with_past_model.onnx")
    elif layout == "genai":
        _save(_step(_Graph(), masked=False), [_ids(), *_caches([""], head="kv_cache_dim")], folder / "small.onnx")
        described = {"context_length": CONTEXT, "decoder": {"filename": "small.onnx", "head_size": WIDTH // HEADS}}
        (folder / "genai_config.json").write_text(json.dumps({"model": described}))
    else:
        _save(_step(_Graph(), fault=fault), _caches([""]) + given, folder / "model.onnx", weights)
    (folder / "tokenizer.json").write_text(TOKENIZER, encoding="utf-8")
    return str(folder)


def encoder_decoder(folder="seq2seq", merged=True, reads="features"):
    """Writes Optimum's files. The encoder is the tanh of its `features`, or of the embeddings of its `text`."""
    folder, g, how = Path(folder), _Graph(), {"cross": True, "masked": False}
    features = port("input_features", shape=["batch_size", 6, WIDTH])
    hidden = g.Tanh(features.name if reads == "features" else g.Gather("tokens", "input_ids"))
    g.give("last_hidden_state", hidden, shape := ["batch_size", "encoder_length", WIDTH])
    _save(g, [features] if reads == "features" else [_ids(), _ids("attention_mask")], folder / "encoder_model.onnx")
    ids = [_ids(), *[_ids("encoder_attention_mask", "encoder_length")] * (reads == "text")]
    encoded, caches = port(ENCODED, shape=shape), _caches([".decoder", ".encoder"])
    _save(_step(_Graph(), cached=False, **how), [*ids, encoded], folder / "decoder_model.onnx")
    _save(_step(_Graph(), **how), ids + caches, folder / "decoder_with_past_model.onnx")
    if merged:
        inputs = [*ids, encoded, *caches, port("use_cache_branch", T.BOOL, [1])]
        _save(_merged(**how), inputs, folder / "decoder_model_merged.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": START, "max_target_positions": CONTEXT}))
    (folder / "tokenizer.json").write_text(TOKENIZER, encoding="utf-8")
    return str(folder)


def int8(folder):
    """Quantises a plain decoder's products in place, with ONNX Runtime's own tool."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path := Path(folder, "model.onnx"), path, op_types_to_quantize=["MatMul"], reduce_range=True)
    return folder


def int4(folder):
    """Rounds a plain decoder's matrices to four bits in place, each with a DequantizeLinear."""
    model = onnx.load(path := Path(folder, "model.onnx"))
    for tensor in [each for each in model.graph.initializer if "." in each.name]:
        values, name = numpy_helper.to_array(tensor), tensor.name
        scale = np.abs(values).max(axis=0) / 7
        tensor.CopyFrom(helper.make_tensor(f"{name}.q", T.INT4, values.shape, np.round(values / scale).astype(int)))
        model.graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        model.graph.node.insert(0, node("DequantizeLinear", [f"{name}.q", f"{name}.scale"], [name]))
    models.save(model.graph, path, opset=21)
    return folder


# It puts <s> first, and as saved after training it would cut the text short.
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "<s>"},
    },
    ensure_ascii=False,
    indent=1,
)

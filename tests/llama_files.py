"""A tiny GGUF model of the Llama family, and results in llama-bench's JSON."""

import json
import struct
from pathlib import Path

import numpy as np

WIDTH, VOCABULARY, CONTEXT = 64, 96, 256


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def header(tensors=0):
    sizes = {"context_length": CONTEXT, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    sizes |= {"vocab_size": VOCABULARY, "attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    fields = {"general.architecture": "llama", "general.tags": ["a", "b"], "tokenizer.ggml.model": "none"}
    fields |= {f"llama.{key}": value for key, value in sizes.items()}
    pairs = sorted(fields.items())
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, len(pairs)) + b"".join(_text(k) + _value(v) for k, v in pairs)


def gguf(path="tiny.gguf"):
    products = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {"token_embd": (WIDTH, VOCABULARY), **{f"blk.0.{name}": (WIDTH, WIDTH) for name in products}}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    head, values = header(len(shapes)), b""
    for name, shape in shapes.items():
        head += _text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(values))
        values += np.random.RandomState(0).normal(0, 0.1, shape).astype("<f4").tobytes()
    Path(path).write_bytes(head + bytes(-len(head) % 32) + values)
    return path


_BUILD = {"build_commit": "3c585b3", "build_number": 9222, "gpu_info": "", "model_filename": "m.gguf", "n_threads": 2}
TESTS = [
    {**_BUILD, "n_prompt": 100, "n_gen": 0, "n_depth": 0, "avg_ts": 666.7, "samples_ns": [10**8, 3 * 10**8]},
    {**_BUILD, "n_prompt": 0, "n_gen": 10, "n_depth": 64, "avg_ts": 75.0, "samples_ns": [10**8, 2 * 10**8]},
    {**_BUILD, "n_prompt": 6, "n_gen": 4, "avg_ts": 10.0, "samples_ns": [10**9]},
]
RESULTS = json.dumps(TESTS, indent=2)

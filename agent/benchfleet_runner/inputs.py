"""A run's input tensors: read from the files that came with it, or generated from its seed."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Sequence

import numpy as np

from .recorder import Recorder, Tensor
from .sizes import element_count

KEPT_BYTES = 1 << 20

# Types that numpy lacks are generated as zeros and ones: the bit pattern of one, and the bits in a value.
_ONE = {
    "float8_e4m3fn": (0x38, 8),
    "float8_e4m3fnuz": (0x40, 8),
    "float8_e5m2": (0x3C, 8),
    "float8_e5m2fnuz": (0x40, 8),
    "float8_e8m0fnu": (0x7F, 8),
    "float4_e2m1fn": (0x2, 4),
    "int4": (1, 4),
    "uint4": (1, 4),
    "int2": (1, 2),
    "uint2": (1, 2),
}
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def make_all(specs: dict[str, Any], seed: int) -> dict[str, Tensor]:
    return {name: make(name, spec, seed) for name, spec in specs.items()}


def make(name: str, spec: dict[str, Any], seed: int) -> Tensor:
    """Returns the input that the task describes, from its file or generated."""
    if "file" in spec:
        return Tensor(spec["dtype"], spec["shape"], np.fromfile(spec["file"], np.uint8).data)
    return generate(name, spec["dtype"], spec["shape"], seed, spec.get("range"))


def generate(name: str, dtype: str, shape: Sequence[int], seed: int, bounds: Sequence[Any] | None = None) -> Tensor:
    """Generates an input, with the same bytes on every host.

    RandomState's streams, unlike Generator's, are frozen across numpy versions.
    """
    digest = hashlib.sha256(json.dumps([seed, name, dtype, list(shape)]).encode()).digest()
    random = np.random.RandomState(np.frombuffer(digest, "<u4"))
    count = element_count(shape)
    low, high = bounds or ((-1, 1) if "float" in dtype else (0, 1))  # 0 and 1 are valid as indices and as a mask
    values: Any
    if dtype == "string":
        values = np.array(_WORDS, object)[random.randint(0, len(_WORDS), count, np.int64)]
        return Tensor.from_numpy(values.reshape(shape))
    if dtype in _ONE:
        one, bits = _ONE[dtype]
        codes = random.randint(0, 2, count, np.uint8) * np.uint8(one)
        values = np.packbits(np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
    elif dtype == "bfloat16":
        values = (random.uniform(low, high, count).astype("<f4").view("<u4") >> 16).astype("<u2")
    elif np.dtype(dtype).kind == "f":
        values = random.uniform(low, high, count).astype(dtype)
    else:
        values = random.randint(int(low), int(high) + 1, count, np.dtype(dtype))
    return Tensor(dtype, shape, values.view(np.uint8).data)


def record(tensors: dict[str, Tensor], recorder: Recorder, always: bool) -> None:
    """Notes a hash of the inputs, and keeps the values where they are small or `always` is set."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype, list(tensor.shape)]).encode())
        digest.update(tensor.data)
    recorder.conditions(inputs_sha256=digest.hexdigest())
    if always or sum(len(tensor.data) for tensor in tensors.values()) <= KEPT_BYTES:
        for name, tensor in tensors.items():
            recorder.tensor("input", name, tensor)

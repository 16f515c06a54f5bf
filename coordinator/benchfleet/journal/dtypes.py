"""Tensor types. They have numpy's names, or ml_dtypes' where numpy lacks them, and "string"."""

import re
from collections.abc import Sequence
from math import prod

PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}  # first value in the low bits


def is_extended(dtype: str) -> bool:
    """Tells whether a type needs ml_dtypes, since numpy lacks it."""
    return dtype in PACKED_BITS or dtype.startswith(("bfloat", "float8", "float6_"))


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    """Returns a tensor's size in bytes, rounded up for packed types. A string, whose size varies, counts as one."""
    bits = re.search(r"\d+", dtype)
    return (prod(shape) * (int(bits[0]) if bits else 8) + 7) // 8

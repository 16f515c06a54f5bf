"""Tensor types. They have numpy's names, or ml_dtypes' where numpy lacks them, and "string"."""

PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}  # first value in the low bits


def is_extended(dtype: str) -> bool:
    """Tells whether a type needs ml_dtypes, since numpy lacks it."""
    return dtype in PACKED_BITS or dtype.startswith(("bfloat", "float8", "float6_"))

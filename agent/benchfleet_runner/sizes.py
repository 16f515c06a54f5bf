"""Works out the sizes of tensors, without numpy. Runs on Python 3.5."""

import functools
import operator
import re
from typing import Sequence


def element_count(shape: Sequence[int]) -> int:
    return int(functools.reduce(operator.mul, shape, 1))


def byte_size(dtype: str, shape: Sequence[int]) -> int:
    """Returns the bytes of a dense tensor. A type's bits are the first number in its name, and `bool` has 8."""
    bits = re.search(r"\d+", dtype)
    return (element_count(shape) * (int(bits.group()) if bits else 8) + 7) // 8

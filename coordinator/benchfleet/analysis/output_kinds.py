"""Tells what an output is, and what it is made of, from its name and A's values."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["logits", "probabilities", "scores", "embedding", "class_map", "detections", "values"]
Array = NDArray[Any]

APART = 8  # how many times smaller than the rest a part is
FEW = 8  # fewer values than this have no scale of their own


def kind_of(name: str, values: Array) -> Kind:
    """`scores` may or may not be logits, and is held to the rules of both. See `detections` for the last kind."""
    if not values.size or not values.ndim:
        return "values"
    if values.dtype.kind in "iub":
        is_map = values.ndim > 1 and values.size >= FEW**2 and 0 <= values.min() <= values.max() < 256
        is_photograph = is_map and values.dtype.itemsize == 1 and len(np.unique(values)) > 32
        return "class_map" if is_map and not is_photograph else "values"
    if re.search("embed|hidden|feature|pool|latent", name, re.IGNORECASE):
        return "embedding"
    if (classes := values.shape[axis := class_axis(values)]) < 2:
        return "values"
    if values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=0.02):
        return "probabilities"
    if "logit" in name.lower():
        return "logits"
    if values.ndim <= 2 and np.allclose(np.linalg.norm(values, axis=-1), 1, atol=1e-3):
        return "embedding"
    is_score_map = values.ndim > 3 and classes != 3 and values.min() < 0
    return "scores" if values.ndim <= 2 or values.size == classes or is_score_map else "values"


def class_axis(values: Array) -> int:
    """The last; or for a picture, the one that is least like its neighbour, since height and width are alike."""
    if values.ndim < 4:
        return -1
    first, middle, last = map(math.log, values.shape[-3:])
    return -3 if abs(last - middle) <= abs(middle - first) else -1


def parts(a: Array, b: Array, least_width: int = 1) -> Iterator[tuple[str, Array, Array]]:
    """The blocks of far smaller values that were joined to larger ones, each with its index as numpy writes it.

    A dark region of a picture or a sparse map is no such block: there are many of those, or they fade.
    """
    is_picture = a.ndim > 2 and min(a.shape[-2:]) >= 2 * FEW
    if is_picture and 0 <= a.min() <= a.max() <= 1:
        return
    for axis, length in enumerate(a.shape[:-2] if is_picture and a.ndim > 3 else a.shape):
        others, thin = tuple(each for each in range(a.ndim) if each != axis), a.size < FEW * length
        peaks, squares = np.abs(a).max(others), np.mean(a**2, others)
        large = math.sqrt(squares.mean() if thin else squares.max())
        edges = np.flatnonzero(np.diff(peaks * APART < large, prepend=False, append=False)).reshape(-1, 2).tolist()
        blocks = [(start, end) for start, end in edges if (end - start) * a.size >= FEW * length or length <= FEW]
        for start, end in blocks if len(blocks) <= 2 else []:
            peak, beside = peaks[start:end].max(), peaks[[at for at in (start - 1, end) if 0 <= at < length]].max()
            is_joint = beside > APART * peak or (thin and length > FEW)
            if is_joint and peak > 1e-12 * large and end - start >= least_width:
                index, own = f"[{':, ' * axis}{start}:{end}]", [each.take(range(start, end), axis) for each in (a, b)]
                yield index, own[0], own[1]
                yield from ((index + inner, x, y) for inner, x, y in parts(own[0], own[1], least_width))

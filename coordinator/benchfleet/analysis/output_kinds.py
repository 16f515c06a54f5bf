"""Tells what an output is, and what it is made of, from its name and A's values."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

OutputKind = Literal["logits", "probabilities", "scores", "embedding", "class_map", "detections", "values"]
Array = NDArray[Any]

APART = 8  # how many times smaller than the rest a part is
FEW = 8  # fewer values than this have no scale of their own


class OutputPart(NamedTuple):
    """Some of an output's values: those that are left after applying each of `indices` in turn."""

    indices: tuple[tuple[slice, ...], ...] = ()

    def of(self, values: Array) -> Array:
        for index in self.indices:
            values = values[index]
        return values

    def __str__(self) -> str:
        def written(span: slice) -> str:
            if span.start is None:
                return ":"
            return f"{span.start}:{span.stop}:{span.step}" if span.step else f"{span.start}:{span.stop}"

        return "".join(f"[{', '.join(map(written, index))}]" for index in self.indices)


def kind_of(name: str, values: Array) -> OutputKind:
    """Guesses what an output is. `detections.find` recognises the kind `detections`.

    An output of the kind `scores` may or may not be logits, and is held to the rules of both.
    """
    if not values.size or not values.ndim:
        return "values"
    if values.dtype.kind in "iub":
        is_map = values.ndim > 1 and values.size >= FEW**2 and -1 <= int(values.min()) <= int(values.max()) < 256
        return "class_map" if is_map and not _is_photograph(values) else "values"
    if re.search("embed|hidden|feature|pool|latent", name, re.IGNORECASE):
        return "embedding"
    if (classes := values.shape[axis := class_axis(values)]) < 2:
        return "logits" if "logit" in name.lower() and values.ndim <= 2 else "values"
    if values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=0.02):
        return "probabilities"
    if "logit" in name.lower():
        return "logits"
    if values.ndim <= 2 and np.allclose(np.linalg.norm(values, axis=-1), 1, atol=1e-3):
        return "embedding"
    is_score_map = values.ndim > 3 and classes != 3 and values.min() < 0
    return "scores" if values.ndim <= 2 or values.size == classes or is_score_map else "values"


def _is_photograph(values: Array) -> bool:
    """Returns whether the values are bytes of many shades. In a class map, most neighbours are equal."""
    row = values.ravel()
    return values.dtype.itemsize == 1 and len(np.unique(row)) > 32 and bool(np.mean(row[1:] == row[:-1]) < 0.8)


def class_axis(values: Array) -> int:
    """Returns the axis of the classes, which is the last unless the output is an image.

    There it is the one that is least like its neighbour in length, since height and width are alike.
    """
    if values.ndim < 4:
        return -1
    first, middle, last = map(math.log, values.shape[-3:])
    return -3 if abs(last - middle) <= abs(middle - first) else -1


def parts(a: Array, least_width: int = 1) -> Iterator[OutputPart]:
    """Yields the blocks of far smaller values that were joined to larger ones, such as scores beside boxes.

    A dark region of an image or a sparse map is no such block: there are many of those, or they fade.
    """
    is_picture = a.ndim > 2 and min(a.shape[-2:]) >= 2 * FEW
    if is_picture and 0 <= a.min() <= a.max() <= 1:
        return
    for axis in range(a.ndim - 2 if is_picture and a.ndim > 3 else a.ndim):
        for block in _small_blocks(a, axis, least_width):
            part = OutputPart(((*[slice(None)] * axis, block),))
            yield part
            yield from (OutputPart(part.indices + inner.indices) for inner in parts(part.of(a), least_width))


def _small_blocks(a: Array, axis: int, least_width: int) -> Iterator[slice]:
    """Yields the stretches of one axis whose values are far smaller than the rest."""
    length = a.shape[axis]
    others = tuple(other for other in range(a.ndim) if other != axis)
    peaks = np.abs(a).max(others)
    squares = np.mean(a**2, others)
    thin = a.size < FEW * length
    large = math.sqrt(squares.mean() if thin else squares.max())
    edges = np.flatnonzero(np.diff(peaks * APART < large, prepend=False, append=False)).reshape(-1, 2)
    blocks = [(start, end) for start, end in edges.tolist() if (end - start) * a.size >= FEW * length or length <= FEW]
    if len(edges) > 3 and len(steps := set(np.diff(edges[1:], axis=0).flat)) == 1 and least_width == 1:
        yield slice(int(edges[1, 0]), int(edges[-1, 1]), int(steps.pop()))  # such as each keypoint's confidence
        blocks = blocks[:1]
    for start, end in blocks if len(blocks) <= 2 else []:
        peak = peaks[start:end].max()
        beside = peaks[[at for at in (start - 1, end) if 0 <= at < length]].max()
        is_joint = beside > APART * peak or (thin and length > FEW)
        if is_joint and peak > 1e-12 * large and end - start >= least_width:
            yield slice(start, end)

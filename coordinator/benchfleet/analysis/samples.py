"""Measures accuracy against labels, over samples that come one at a time."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape

from ..results import Answer, Metric, RunWarning

BY_CHANCE = 0.002  # how often a model that knows nothing may seem to be off by one class


def scores(values: NDArray[Any]) -> NDArray[np.float64] | None:
    """Returns the values as a vector, or None if they are not a score for each class."""
    is_index = values.dtype.kind in "iu" and values.dtype.itemsize > 2  # such as TopK gives
    is_vector = values.dtype.kind not in "Ob" and not is_index and values.size > 1 and values.size in values.shape
    return values.reshape(-1).astype(np.float64) if is_vector else None


def accuracy(samples: Iterable[Answer], output: str | None) -> dict[str, Metric]:
    """Returns the top-1 and top-5 accuracy. Of equal scores the first class wins, as with argmax.

    Raises ValueError, which names the sample.
    """
    count = 0
    right = {1: 0, 5: 0}
    for sample in samples:
        if output not in sample.outputs and (output or len(sample.outputs) != 1):
            message = f"there is no output {output}" if output else "say which output has the classes"
            raise ValueError(f"data.output: {message}; {suggest(output or '', sample.outputs)}")
        values = sample.outputs[output or next(iter(sample.outputs))]
        label = sample.label or 0
        count += 1
        if values.size == 1 and values.dtype.kind in "iu":  # the class itself
            right = {1: right[1] + (values.item() == label)}
        elif (class_scores := scores(values)) is None or label >= len(class_scores):
            what = f"has the label {label}, but its output is {format_shape(values.shape)} of {values.dtype}"
            is_one_past = class_scores is not None and label == len(class_scores)
            hint = ". If the labels count from 1, subtract 1 from each" if is_one_past else ""
            raise ValueError(f"the sample {sample.name} {what}; it needs a score for each class, counted from 0{hint}")
        elif not np.isnan(class_scores).any():
            rank = int((class_scores > class_scores[label]).sum() + (class_scores[:label] == class_scores[label]).sum())
            right = {top: so_far + (rank < top) for top, so_far in right.items()}
    return {f"top{top}_percent": Metric(100 * hits / count, "%", "higher") for top, hits in right.items()}


def shifted_labels(samples: Iterable[Answer], output: str | None) -> list[RunWarning]:
    """Warns if the outputs fit the labels far better one class up or down. `accuracy` must have accepted them."""
    pairs: Counter[tuple[int, int]] = Counter()  # of a label and the top class
    classes = 0
    for sample in samples:
        values = sample.outputs[output or next(iter(sample.outputs))]
        top = int(values.item() if values.size == 1 else values.astype(np.float64).argmax())
        pairs[sample.label or 0, top] += 1
        classes = max(classes, values.size, top + 1)
    hits = {by: sum(count for (label, top), count in pairs.items() if top == label + by) for by in (-1, 0, 1)}
    by = max((-1, 1), key=hits.__getitem__)
    count = pairs.total()
    stands_out = hits[by] >= max(3, count / 10, 4 * hits[0], 4 * hits[-by])
    if classes < 3 or not stands_out or _by_chance(pairs, by, hits[by], classes) > BY_CHANCE:
        return []
    cause = (
        "If the model's first score is for the background, add 1 to each label."
        if by > 0
        else "If the labels count from 1, or have a background class that the model lacks, subtract 1 from each."
    )
    message = f"The top class is the label {'plus' if by > 0 else 'minus'} 1 for {hits[by]:,} of {count:,} samples"
    return [RunWarning("labels_shifted", f"{message}, and the label itself for {hits[0]:,}. {cause}")]


def _by_chance(pairs: Counter[tuple[int, int]], by: int, hits: int, classes: int) -> float:
    """Returns Chernoff's bound on the chance of so many hits, were each output held against another sample's label."""
    labels, tops = Counter[int](), Counter[int]()
    for (label, top), times in pairs.items():
        labels[label + by] += times
        tops[top] += times
    count = pairs.total()
    crossed = sum(times * tops[label] for label, times in labels.items()) - hits
    chance = max(crossed / (count * (count - 1)), 1 / classes)
    share = hits / count
    if share <= chance:
        return 1
    misses = (1 - share) * math.log((1 - share) / (1 - chance)) if share < 1 else 0
    return math.exp(-count * (share * math.log(share / chance) + misses))

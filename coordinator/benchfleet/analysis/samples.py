"""Accuracy against labels, over samples that come one at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol.words import suggest

from ..results import Answer, Metric
from ..units import format_shape


def scores(values: NDArray[Any]) -> NDArray[np.float64] | None:
    """If it is a score for each class."""
    is_index = values.dtype.kind in "iu" and values.dtype.itemsize > 2  # such as TopK gives
    is_vector = values.dtype.kind not in "Ob" and not is_index and values.size > 1 and values.size in values.shape
    return values.reshape(-1).astype(np.float64) if is_vector else None


def accuracy(answers: Iterable[Answer], output: str | None) -> dict[str, Metric]:
    """Of equal scores the first class wins, as with argmax. Raises ValueError, which names the sample."""
    count, right = 0, {1: 0, 5: 0}
    for answer in answers:
        if output not in answer.outputs and (output or len(answer.outputs) != 1):
            told = f"there is no output {output}" if output else "say which output has the classes"
            raise ValueError(f"data.output: {told}; {suggest(output or '', answer.outputs)}")
        values, label = answer.outputs[output or next(iter(answer.outputs))], answer.label or 0
        count += 1
        if values.size == 1 and values.dtype.kind in "iu":  # the class itself
            right = {1: right[1] + (values.item() == label)}
        elif (found := scores(values)) is None or label >= len(found):
            what = f"has the label {label}, but its output is {format_shape(values.shape)} of {values.dtype}"
            raise ValueError(f"the sample {answer.name} {what}; it needs a score for each class, counted from 0")
        elif not np.isnan(found).any():
            rank = int((found > found[label]).sum() + (found[:label] == found[label]).sum())
            right = {top: so_far + (rank < top) for top, so_far in right.items()}
    return {f"top{top}_percent": Metric(100 * each / count, "%", "higher") for top, each in right.items()}

"""Measures in one number how far a sample's outputs are from A's. Samples and layers are ranked by it."""

import re
from collections.abc import Mapping

from . import detections
from .diff_values import relative_error
from .output_kinds import FEW, Array, OutputPart, kind_of, parts

Outputs = Mapping[str, Array]


class SampleError:
    """A function of B's outputs: the relative L2 error of the output, or the part of one, that differs most.

    Indices count only where there is nothing else, and padding does not count. A detector's chosen detections are
    compared as a set.
    """

    def __init__(self, a: Outputs, mask: Array | None = None) -> None:
        self._mask = mask
        self._a = without_padding(a, mask)
        self._parts = {name: _parts(name, values) for name, values in self._a.items()}
        self._layout = layout = detections.find(self._a)
        if layout and (scores := detections.score_part(layout, self._a)):
            self._parts[layout.boxes].append(scores)

    def __call__(self, b: Outputs) -> float:
        a, b = self._a, without_padding(b, self._mask)
        layout = self._layout
        least = 0.0
        is_set = layout and not detections.is_dense(layout, a) and b.keys() >= set(layout.names)
        if layout and is_set and detections.can_compare(layout, a, b):
            least = detections.unmatched_error(layout, a, b)
            first, second = detections.aligned(layout, a, b, 1)
            a, b = {**a, **first}, {**b, **second}
        shared = [name for name in a if name in b]
        errors = (
            relative_error(part.of(a[name]), part.of(b[name]))
            for name in [name for name in shared if a[name].dtype.kind not in "iubO"] or shared
            for part in [
                OutputPart(),
                *(self._parts[name] if self._a[name].shape == a[name].shape == b[name].shape else ()),
            ]
        )
        return max(least, *errors, 0.0)


def _parts(name: str, values: Array) -> list[OutputPart]:
    if values.dtype.kind != "f" or not values.size or (kind := kind_of(name, values)) == "probabilities":
        return []
    return [
        part for part in parts(values.astype(float), 2 if kind == "embedding" else 1) if part.of(values).size >= FEW
    ]


def attention_mask(inputs: Mapping[str, Array]) -> Array | None:
    """Returns a text model's attention mask, unless the model has a decoder, whose outputs are for other tokens."""
    names = [name for name in inputs if re.search("(attention|input)_mask|decoder", name)]
    return inputs[names[0]] if len(names) == 1 and "decoder" not in names[0] else None


def without_padding(outputs: Outputs, mask: Array | None) -> Outputs:
    """Drops the tokens that `mask` has a 0 for. Nobody reads their values, which may be far off in a sound model."""
    if mask is None or (kept := mask.ravel() != 0).all() or not kept.any():
        return outputs

    def is_by_token(name: str, values: Array) -> bool:
        has_rank = values.ndim == (2 if re.search("start|end", name) else 3)
        return has_rank and values.shape[0] * values.shape[1] == kept.size

    return {
        name: array.reshape(1, kept.size, *array.shape[2:])[:, kept] if is_by_token(name, array) else array
        for name, array in outputs.items()
    }

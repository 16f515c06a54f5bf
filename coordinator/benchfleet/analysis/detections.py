"""Compares a detector's outputs as sets of detections, whose order and number may differ."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .diff_values import relative_error
from .output_errors import SHARES, OutputError
from .output_kinds import FEW, Array, OutputPart, kind_of

MIN_SCORE = 0.005  # about one step of 8 bits
MAX_DETECTIONS = 300  # of an image that are looked for on the other side, the best first
HIGHEST_THRESHOLD = 0.5  # the highest score threshold that a detector is taken to have
_COUNT_NAME = "(?i)num|count|valid"
# In rows that start with the image's number, where the box, score and label are: YOLOv7's order, and Caffe's.
_WITH_IMAGE = (1, 2, 3, 4, 6, 5), (3, 4, 5, 6, 2, 1)


@dataclass(frozen=True)
class Layout:
    """The names of the outputs that hold the detections.

    Where one output holds everything, `axis` has a box's four values and then the rest, and `columns` puts them in that
    order. The output `count` says how many rows of each image are in use.
    """

    boxes: str
    scores: str | None = None
    labels: str | None = None
    axis: int | None = None
    columns: tuple[int, ...] | None = None
    count: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.boxes, self.scores, self.labels, self.count) if name]

    def joined(self, outputs: Mapping[str, Array]) -> Array:
        """Returns the one output that holds everything, with a row for each detection."""
        rows = np.moveaxis(outputs[self.boxes], self.axis or -1, -1)
        return rows[..., self.columns] if self.columns else rows


@dataclass(frozen=True)
class _Image:
    """The detections in one image."""

    boxes: Array  # a row of corners for each
    scores: Array  # a row for each, with a column for each class; or one column, for the class in `labels`
    labels: Array | None


def find(outputs: Mapping[str, Array]) -> Layout | None:
    """Returns the layout of a detector's outputs, or None if they are not a detector's.

    It knows boxes beside scores, logits or labels; and all of them joined, before or after non-maximum suppression.
    """
    numbers = {name: array for name, array in outputs.items() if array.dtype.kind in "fiu"}
    for name, boxes in numbers.items():
        has_form = boxes.dtype.kind == "f" and boxes.ndim in (2, 3)
        if has_form and (layout := _separate_layout(name, numbers) or _joined_layout(name, numbers)):
            images = len(boxes) if boxes.ndim == 3 else 1
            counts = (key for key, array in numbers.items() if array.size == images and re.search(_COUNT_NAME, key))
            return replace(layout, count=next((key for key in counts if key not in layout.names), None))
    return None


def _separate_layout(name: str, outputs: Mapping[str, Array]) -> Layout | None:
    """Returns the layout if the output `name` is boxes, with any scores and labels in other outputs."""
    boxes = outputs[name]
    if boxes.shape[-1] != 4 or not (_are_corners(boxes) or (boxes[..., 2:] >= 0).all()):  # such as raw offsets
        return None
    others = {key: array for key, array in outputs.items() if key != name}
    flat = [key for key, array in others.items() if array.shape == boxes.shape[:-1]]
    wide = [key for key, array in others.items() if array.shape[:-1] == boxes.shape[:-1] and array.shape[-1] > 0]
    labels = next((key for key in flat if _are_labels(key, others[key])), None)
    scores = next((key for key in flat if key != labels and _are_scores(others[key])), None)
    is_named = re.search("box|det|rect", name, re.IGNORECASE)
    several = boxes.shape[-2] != 1
    is_likely = several and (is_named or (boxes.ndim == 3 and kind_of(name, boxes) == "values"))
    if not (scores or labels) and is_likely:
        floats = (key for key in wide if others[key].dtype.kind == "f")
        scores = next((key for key in floats if kind_of(key, others[key]) != "embedding"), None)
    is_found = (scores and (is_named or several)) or (is_likely and _are_corners(boxes))
    return Layout(name, scores, labels) if is_found else None


def _joined_layout(name: str, outputs: Mapping[str, Array]) -> Layout | None:
    """Returns the layout if the output `name` holds boxes and scores together."""
    values = outputs[name]
    for columns in _WITH_IMAGE if values.shape[-1] == 7 and (values[..., 0] == values[..., 0].round()).all() else ():
        if _has_labels(values[..., columns]) and _is_joined(values[..., columns]):
            return Layout(name, axis=-1, columns=columns)
    axes = (axis for axis in (-1, -2) if values.shape[axis] > 4 and _is_joined(np.moveaxis(values, axis, -1)))
    return next((Layout(name, axis=axis) for axis in axes), None)


def _are_scores(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_labels(name: str, values: Array) -> bool:
    is_whole = bool((values == values.round()).all()) and (
        bool(re.search("label|class", name)) or values.max(initial=0) > 1
    )
    return values.dtype.kind in "iu" or is_whole


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[..., 2:4] >= boxes[..., :2]).all())


def _has_labels(rows: Array) -> bool:
    """Returns whether each row is a box's corners, a score and a label."""
    return rows.shape[-1] == 6 and bool((rows[..., 5] == rows[..., 5].round()).all()) and _are_corners(rows)


def _is_joined(rows: Array) -> bool:
    """Returns whether each row is a box that is followed by scores."""
    if _has_labels(rows):
        return _are_scores(rows[..., 4]) and (not rows.size or bool(rows[..., :4].any()))
    if not rows.size or rows[..., 2:4].min() < 0 or not _are_scores(rows[..., 4:]):
        return False
    if np.abs(rows[..., :4]).max(axis=-2).min() > 2:  # in pixels
        return True
    # Boxes in shares of the image stand out only in that every anchor has one, while few have a score.
    is_sparse = rows.shape[-2] >= FEW**2 and np.median(rows[..., 4]) < 0.01 < np.median(rows[..., :4], -2).min()
    return bool(is_sparse) and not np.allclose(rows.sum(-1), 1, atol=0.02)


def _has_objectness(scores: Array) -> bool:
    """Returns whether the first column is YOLOv5's objectness.

    An anchor that finds nothing has a low one, and may have any class scores.
    """
    return scores.shape[-1] > 1 and bool(np.median(scores[..., 0]) < 0.05 < np.median(scores[..., 1:].max(-1)))


def score_part(layout: Layout, outputs: Mapping[str, Array]) -> OutputPart | None:
    """Returns where the scores are, if they are joined to the boxes of anchors."""
    if layout.axis is None or not is_dense(layout, outputs):
        return None
    return OutputPart(((*[slice(None)] * (outputs[layout.boxes].ndim + layout.axis), slice(4, None)),))


def is_dense(layout: Layout, outputs: Mapping[str, Array]) -> bool:
    """Returns whether each row of the outputs is an anchor or a query, rather than a detection that was chosen."""
    if layout.axis is not None:
        return not _has_labels(layout.joined(outputs))
    return layout.scores is not None and outputs[layout.scores].ndim == outputs[layout.boxes].ndim


def can_compare(layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    """Returns whether every value is finite, and the shapes differ in nothing but the number of detections."""
    at = a[layout.boxes].ndim - (1 if layout.axis == -2 else 2)
    names = [name for name in layout.names if name != layout.count]
    others = [[side[name].shape[:at] + side[name].shape[at + 1 :] for name in names] for side in (a, b)]
    counts = {b[name].shape[at : at + 1] for name in names}
    if layout.count and a[layout.count].size != b[layout.count].size:
        return False
    finite = all(np.isfinite(side[name]).all() for side in (a, b) for name in layout.names)
    return finite and others[0] == others[1] and len(counts) == 1 and () not in counts


def _images(layout: Layout, outputs: Mapping[str, Array], like: Mapping[str, Array]) -> Iterator[_Image]:
    """Yields each image's detections. The values of A's outputs, `like`, decide how both sides are read."""

    def batched(side: Mapping[str, Array], name: str) -> Array:
        values = (side[name] if layout.axis is None else layout.joined(side)).astype(np.float64)
        return values if like[layout.boxes].ndim == 3 else values[None]

    boxes, reference = batched(outputs, layout.boxes), batched(like, layout.boxes)
    labels = batched(outputs, layout.labels) if layout.labels else None
    if layout.axis is not None:
        scores, labels = (boxes[..., 4:5], boxes[..., 5]) if _has_labels(reference) else (boxes[..., 4:], None)
        if labels is None and _has_objectness(reference[..., 4:]):
            scores = scores[..., :1] * scores[..., 1:]
    elif layout.scores:
        scores = batched(outputs, layout.scores)
        scores = scores[..., None] if scores.ndim == 2 else scores
        scores = scores if _are_scores(like[layout.scores]) else _from_logits(scores, like[layout.scores])
    else:
        scores = np.ones((*boxes.shape[:2], 1))
    boxes = boxes[..., :4]
    if not _are_corners(reference):
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    for at in range(len(boxes)):
        used = slice(max(int(outputs[layout.count].flat[at]), 0) if layout.count else None)
        yield _Image(boxes[at, used], scores[at, used], None if labels is None else labels[at, used])


def _from_logits(logits: Array, like: Array) -> Array:
    """Converts logits to scores: by a softmax where a class at either end is the background, and else by a sigmoid.

    DETR and SSD have such a background class.
    """
    rows = like.reshape(-1, like.shape[-1])
    background = int(np.bincount(rows.argmax(1)).argmax())
    if rows.shape[1] > 1 and background in (0, rows.shape[1] - 1) and np.median(rows.max(1)) > 0:
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(np.delete(odds / odds.sum(-1, keepdims=True), background, -1))
    return np.asarray(1 / (1 + np.exp(-logits)))


def errors(layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array], share: float) -> list[OutputError]:
    """Returns the worst detections that B lacks, and the worst that it adds. It is empty if neither side has any."""
    differences = []
    dense = is_dense(layout, a)
    for first, second in zip(_images(layout, a, a), _images(layout, b, a), strict=True):
        best = max(first.scores.max(initial=0), second.scores.max(initial=0))
        for side, other, change in ((first, second, "B lacks"), (second, first, "B adds")) if best > MIN_SCORE else ():
            pairs = [(score, kept) for _, _, score, kept in _counterparts(side, other, share)]
            lost = [] if dense else [score for score, kept in pairs if score > MIN_SCORE and not kept]
            score, kept = max((pair for pair in pairs if dense or pair[1]), key=lambda x: x[0] - x[1], default=(0, 0))
            message = f"{change} a detection: its score is {score:.2f}, and {kept:.2f} on the other side"
            message = "every score of B is 0" if second.scores.size and not second.scores.any() else message
            differences.append(OutputError(message, max(score - kept, 0), best, 0.4 * share))
            if not dense:
                worst = max(lost, default=0)
                message = f"{change} a detection: its score is {worst:.2f}"
                threshold = _threshold(first, second) if any(kept for _, kept in pairs) else 1
                differences.append(OutputError(message, worst, best, 0.4 * share, threshold=threshold))
            if len(lost) > 1:
                differences.append(
                    OutputError(f"{change} {{:.0%}} of the detections", len(lost) / len(pairs), None, 0.5)
                )
    return differences


def _threshold(*images: _Image) -> float:
    """Returns the highest usual score threshold that would have kept all these detections."""
    lowest = min(image.scores[image.scores > 0].min(initial=HIGHEST_THRESHOLD) for image in images)
    return math.floor(20 * float(lowest) + 1e-3) / 20


def aligned(
    layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array], share: float
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Pairs up the rows of the outputs that have one for each chosen detection, masks too, and drops the rest."""
    rows = [side[layout.boxes].shape[:-1] for side in (a, b)]
    names = [
        name
        for name in (a.keys() & b.keys()) - {layout.count}
        if all(side[name].shape[: len(shape)] == shape for side, shape in zip((a, b), rows, strict=True))
    ]
    if not names or layout.axis == -2 or is_dense(layout, a):
        return {}, {}
    places = [
        (image * rows[0][-1] + at, image * rows[1][-1] + other)
        for image, sides in enumerate(zip(_images(layout, a, a), _images(layout, b, a), strict=True))
        for at, other, _, kept in _counterparts(*sides, share)
        if kept
    ]

    def taken(side: Mapping[str, Array], number: int) -> dict[str, Array]:
        flat = {name: side[name].reshape(math.prod(rows[number]), *side[name].shape[len(rows[0]) :]) for name in names}
        return {name: array[[place[number] for place in places]] for name, array in flat.items()}

    return taken(a, 0), taken(b, 1)


def unmatched_error(layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array]) -> float:
    """Returns the relative L2 error of the scores that comes from the detections that only one side has."""
    pairs = []
    for first, second in zip(_images(layout, a, a), _images(layout, b, a), strict=True):
        pairs += [(score, score * (kept > 0)) for _, _, score, kept in _counterparts(first, second, 1)]
        pairs += [(0, score) for _, _, score, kept in _counterparts(second, first, 1) if not kept]
    first_scores, second_scores = np.reshape(pairs, (-1, 2)).T
    return relative_error(first_scores, second_scores)


def _counterparts(image: _Image, other: _Image, share: float) -> Iterator[tuple[int, int, float, float]]:
    """Yields each detection's row, the closest matching row of `other`, its score, and the best matching score.

    A row matches if it has the same class at the same place. With no match, the row is -1 and its score is 0.
    """
    slack = 0.01 * share * np.abs(image.boxes).max(initial=0)
    least_overlap = 1 - share**0.5 / 2 if share >= SHARES["tf32"] else 0.999
    best = image.scores.max(1)
    for at in np.argsort(-best)[: min(MAX_DETECTIONS, np.count_nonzero(best > 0))]:
        column, distances = image.scores[at].argmax(), np.abs(other.boxes - image.boxes[at]).max(1)
        same = (_iou(image.boxes[at], other.boxes) >= least_overlap) | (distances <= slack)
        if image.labels is not None and other.labels is not None:
            same &= other.labels == image.labels[at]
        closest = int(np.where(same, distances, np.inf).argmin()) if same.any() else -1
        yield int(at), closest, float(best[at]), float(other.scores[same, column].max(initial=0))


def _iou(box: Array, boxes: Array) -> Array:
    """Returns the intersection over union of `box` with each of `boxes`."""
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    return np.asarray(shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared))

"""Compares a detector's outputs as sets of detections, whose order and number may differ."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from .output_errors import SHARES, Error
from .output_kinds import Array

LEAST_SCORE = 0.005  # about one step of 8 bits
MOST = 300  # detections of an image that are looked for on the other side, the best first


@dataclass(frozen=True)
class Layout:
    """Which outputs hold the detections. Where one holds all, `axis` has a box's four values and then the rest."""

    boxes: str
    scores: str | None = None
    labels: str | None = None
    axis: int | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.boxes, self.scores, self.labels) if name]


@dataclass(frozen=True)
class _Image:
    boxes: Array  # a row of corners for each
    scores: Array  # a row for each, with a column for each class; or one column, for the class in `labels`
    labels: Array | None


def find(outputs: Mapping[str, Array]) -> Layout | None:
    """The usual forms: boxes beside scores, logits or labels; or all joined, before or after suppression."""
    numbers = {name: each for name, each in outputs.items() if each.dtype.kind in "fiu"}
    for name, boxes in numbers.items():
        if boxes.dtype.kind != "f" or boxes.ndim not in (2, 3):
            continue
        if boxes.shape[-1] == 4:
            others = {key: each for key, each in numbers.items() if key != name}
            flat = [key for key, each in others.items() if each.shape == boxes.shape[:-1]]
            wide = [key for key, each in others.items() if each.shape[:-1] == boxes.shape[:-1] and each.shape[-1] > 0]
            labels = next((key for key in flat if _are_labels(key, others[key])), None)
            scores = next((key for key in flat if key != labels and _are_scores(others[key])), None)
            is_named, several = re.search("box|det|rect", name, re.IGNORECASE), boxes.shape[-2] != 1
            if not (scores or labels) and (is_named or boxes.ndim == 3) and several:
                scores = next((key for key in wide if others[key].dtype.kind == "f"), None)
            if (scores and (is_named or several)) or (
                several and (is_named or boxes.ndim == 3) and _are_corners(boxes)
            ):
                return Layout(name, scores, labels)
        for axis in -1, -2:
            if boxes.shape[axis] > 4 and _is_joined(np.moveaxis(boxes, axis, -1)):
                return Layout(name, axis=axis)
    return None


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
    return rows.shape[-1] == 6 and bool((rows[..., 5] == rows[..., 5].round()).all()) and _are_corners(rows)


def _is_joined(rows: Array) -> bool:
    if _has_labels(rows):
        return _are_scores(rows[..., 4]) and (not rows.size or bool(rows[..., :4].any()))
    in_pixels = bool(rows.size) and rows[..., 2:4].min() >= 0 and np.abs(rows[..., :4]).max(axis=-2).min() > 2
    return in_pixels and _are_scores(rows[..., 4:])


def is_dense(layout: Layout, outputs: Mapping[str, Array]) -> bool:
    """Whether each place in the outputs is an anchor or a query, rather than a detection that was chosen."""
    if layout.axis is not None:
        return not _has_labels(np.moveaxis(outputs[layout.boxes], layout.axis, -1))
    return layout.scores is not None and outputs[layout.scores].ndim == outputs[layout.boxes].ndim


def can_compare(layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    """Whether all is finite, and the shapes differ in nothing but the number of detections."""
    at = a[layout.boxes].ndim - (1 if layout.axis == -2 else 2)
    others = [[side[name].shape[:at] + side[name].shape[at + 1 :] for name in layout.names] for side in (a, b)]
    counts = {b[name].shape[at : at + 1] for name in layout.names}
    finite = all(np.isfinite(side[name]).all() for side in (a, b) for name in layout.names)
    return finite and others[0] == others[1] and len(counts) == 1 and () not in counts


def _images(layout: Layout, outputs: Mapping[str, Array], like: Mapping[str, Array]) -> Iterator[_Image]:
    """Both sides are read as A's values, `like`, suggest."""

    def batched(side: Mapping[str, Array], name: str) -> Array:
        values = side[name].astype(np.float64)
        values = values if layout.axis is None else np.moveaxis(values, layout.axis, -1)
        return values if like[layout.boxes].ndim == 3 else values[None]

    boxes, reference = batched(outputs, layout.boxes), batched(like, layout.boxes)
    labels = batched(outputs, layout.labels) if layout.labels else None
    if layout.axis is not None:
        scores, labels = (boxes[..., 4:5], boxes[..., 5]) if _has_labels(reference) else (boxes[..., 4:], None)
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
        yield _Image(boxes[at], scores[at], None if labels is None else labels[at])


def _from_logits(logits: Array, like: Array) -> Array:
    """By a softmax where a class at either end is the background, as in DETR and SSD; else by a sigmoid."""
    rows = like.reshape(-1, like.shape[-1])
    background = int(np.bincount(rows.argmax(1)).argmax())
    if rows.shape[1] > 1 and background in (0, rows.shape[1] - 1) and np.median(rows.max(1)) > 0:
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(np.delete(odds / odds.sum(-1, keepdims=True), background, -1))
    return np.asarray(1 / (1 + np.exp(-logits)))


def errors(layout: Layout, a: Mapping[str, Array], b: Mapping[str, Array], share: float) -> list[Error]:
    """The worst detection that B lacks, and the worst that it adds. Empty if neither side found anything."""
    found = []
    for first, second in zip(_images(layout, a, a), _images(layout, b, a), strict=True):
        best = max(first.scores.max(initial=0), second.scores.max(initial=0))
        if best > LEAST_SCORE:
            for own, other, words in (first, second, "B lacks"), (second, first, "B adds"):
                gap, score, kept = _worst_gap(own, other, share)
                told = f"{words} a detection: its score is {score:.2f}, and {kept:.2f} on the other side"
                told = "every score of B is 0" if second.scores.size and not second.scores.any() else told
                found.append(Error(told, gap, best, 0.4 * share))
    return found


def _worst_gap(own: _Image, other: _Image, share: float) -> tuple[float, float, float]:
    """By how much a detection's score is above that of its class at its place on the other side; and both scores."""
    worst, slack = (0.0, 0.0, 0.0), 0.01 * share * np.abs(own.boxes).max(initial=0)
    least_overlap = 1 - share**0.5 / 2 if share >= SHARES["tf32"] else 0.999
    for at in np.argsort(-own.scores.max(1))[:MOST]:
        box, column = own.boxes[at], own.scores[at].argmax()
        same = (_overlap(box, other.boxes) >= least_overlap) | (np.abs(other.boxes - box).max(1) <= slack)
        if own.labels is not None and other.labels is not None:
            same &= other.labels == own.labels[at]
        score, kept = float(own.scores[at, column]), float(other.scores[same, column].max(initial=0))
        worst = max(worst, (score - kept, score, kept))
    return worst


def _overlap(box: Array, boxes: Array) -> Array:
    """Intersection over union."""
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    return np.asarray(shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared))

"""Gives each sample its label, by name or in order, and refuses labels that are left over. Runs on Python 3.5."""

import re
import unicodedata
from typing import Dict, List, Optional, Set

from .faults import BadData

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def parts(name: str) -> List[str]:
    """Splits a path of any system, and normalises it. macOS may store an accent apart from its letter, and a board's
    locale may be ASCII.
    """
    name = name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
    return unicodedata.normalize("NFC", name).replace("\\", "/").split("/")


def spellings(name: str) -> Set[str]:
    """Returns the names that a labelled sample may have: an image's label fits the array that was made of it."""
    last = parts(name)[-1]
    return {last, re.sub(r"\.\w{1,10}$", "", last)}


class InOrder:
    """Labels that have no names, and go to the samples in order."""

    def __init__(self, labels: List[int]) -> None:
        self._labels = labels
        self._taken = 0
        self._last = ""

    def take(self, sample: str) -> int:
        if self._taken == len(self._labels):
            raise BadData("data.labels: the sample {} has no label; there are only {}".format(sample, self._taken))
        self._taken += 1
        self._last = sample
        return self._labels[self._taken - 1]

    def refuse_rest(self) -> None:
        if self._taken == len(self._labels):
            return
        message = "data.labels: it has {} labels, but the last sample is number {}, {}"
        if len(self._labels) == self._taken + 1 and self._labels[0] == 0:
            message += "; if its first 0 is the heading that pandas writes, save it with header=False"
        raise BadData(message.format(len(self._labels), self._taken, self._last))


class ByName:
    """Labels by their samples' names. One name may have more folders in front than the other."""

    def __init__(self, labels: Dict[str, int], folder: str) -> None:
        self._left = dict(labels)
        self._split = _SPLITS.get(folder.lower())
        self._by_spelling = {}  # type: Dict[str, List[str]]
        for name in labels:
            for spelling in spellings(name):
                self._by_spelling.setdefault(spelling, []).append(name)

    def take(self, sample: str) -> int:
        name = self._label_name(sample)
        if name not in self._left:
            raise BadData("data.labels: the sample {} has no label".format(sample))
        return self._left.pop(name)

    def refuse_rest(self) -> None:
        if self._left:
            message = "data.labels: there is no sample {}; remove the lines of absent samples ({:,}), or set data.limit"
            raise BadData(message.format(min(self._left), len(self._left)))

    def _label_name(self, sample: str) -> Optional[str]:
        *folders, last = parts(sample)
        fitting = [name for name in self._by_spelling.get(last, []) if self._is_in(parts(name)[:-1], folders)]
        closest = [name for name in fitting if parts(name)[:-1] == folders] or fitting
        closest = [name for name in closest if parts(name)[-1] == last] or closest
        if closest[1:]:
            message = "data.labels: both {} and {} could be the sample {}; keep one"
            raise BadData(message.format(min(closest), max(closest), sample))
        if not closest and last in self._by_spelling:
            message = "data.labels: the sample {} has no label; {} is in another folder"
            raise BadData(message.format(sample, min(self._by_spelling[last])))
        return closest[0] if closest else None

    def _is_in(self, named: List[str], folders: List[str]) -> bool:
        """Returns whether a label's folders end as the sample's do.

        A training set's names may be a validation set's too, so the splits must agree.
        """
        splits = [_SPLITS[folder.lower()] for folder in named if folder.lower() in _SPLITS]
        if self._split and splits and self._split not in splits:
            return False
        return all(ours in (theirs, ".") for ours, theirs in zip(reversed(named), reversed(folders)))

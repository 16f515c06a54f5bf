"""Files of labels, as people save them. Runs on Python 3.5."""

import contextlib
import json
import os
import re
from typing import Any, Iterator, Tuple

from .npy import integers, open_arrays, reading


def read_labels(path: str) -> Any:
    """A list in the samples' order, or a dict by name."""
    with reading("data.labels: " + os.path.basename(path)), contextlib.ExitStack() as stack:
        if path.lower().endswith(".npy"):
            return list(integers(open_arrays(path, stack)[""]))
        with open(path, "rb") as file:
            data = file.read()
        # As benchfleet_protocol.files.decode_text, which a runner cannot import.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if path.lower().endswith(".json"):
            found = json.loads(text)
            if not isinstance(found, (dict, list)):
                raise ValueError("expected a list of labels, or an object of them by name")
            pairs = list(found.items()) if isinstance(found, dict) else [("", each) for each in found]
            pairs = [(name, _whole(str(label), label)) for name, label in pairs]
        else:
            pairs = list(_lines(text))
        for name, label in pairs:
            if type(label) is not int:
                raise ValueError("the label of {} is {!r}, not a class's number".format(name or "a sample", label))
        if not any(name for name, _ in pairs):
            return [label for _, label in pairs]
        labels = {}  # type: Any
        for name, label in pairs:
            if not name or labels.setdefault(name, label) != label:
                raise ValueError("{} has two labels".format(name) if name else "only some lines name their sample")
        return labels


def _whole(text: str, otherwise: Any) -> Any:
    """numpy and spreadsheets write 3 as 3.0, or as 3.0e+00."""
    is_number = re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]*)?(e\+?0[0-8])?", text.lower())
    return int(float(text)) if is_number and float(text).is_integer() else otherwise


def _lines(text: str) -> Iterator[Tuple[str, Any]]:
    lines = [line.strip().rstrip(",;") for line in text.splitlines()]
    for at, line in enumerate(line for line in lines if line and not line.startswith(("#", "sep="))):
        *names, word = (word.strip("\"' \t") for word in re.split(r"[\s,;](?=[^\s,;]+$)", line))
        label = _whole(word, word)
        if at or label is not word:  # the first may be a heading
            yield "".join(names).rstrip(",;\"' \t"), label

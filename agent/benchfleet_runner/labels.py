"""Files of labels, as people save them: arrays, JSON, or lines of text. Runs on Python 3.5."""

import collections
import contextlib
import csv
import json
import os
import re
from typing import Any, Dict, Iterator, List, Set, Tuple

from .label_table import LABEL, NAME, Labels, Row, Wanted, files_named, is_number, labels_from_table, stems, words
from .npy import integers, open_arrays, reading

MAX_TITLES = 20
_NO_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".mat", ".pkl", ".pt", ".gz", ".zip")


def read_labels(path: str, wanted: Wanted) -> Labels:
    """Reads a list in the samples' order, or a dict by name. Raises BadData."""
    suffix = os.path.splitext(path)[1].lower()
    with reading("data.labels: " + os.path.basename(path)):
        if suffix in (".npy", ".npz"):
            return _read_array_labels(path)
        if suffix in _NO_TEXT:
            raise ValueError("a {} file cannot be read; save the labels as CSV".format(suffix))
        text = _text(path)
        if suffix == ".jsonl":
            heading, rows = _table_from_json([_json(line) for line in text.splitlines() if line.strip()])
        elif suffix == ".json":
            heading, rows = _table_from_json(_json(text))
        else:
            samples = stems(wanted.files)
            heading, rows = _split_heading(_rows(text, samples), samples)
        return labels_from_table(heading, rows, wanted)


def _read_array_labels(path: str) -> List[int]:
    with contextlib.ExitStack() as stack:
        arrays = open_arrays(path, stack)
        names = [name for name in arrays if len(arrays) == 1 or LABEL.fullmatch(words(name))]
        if len(names) != 1:
            raise ValueError("it has the arrays {}; call the right one label".format(", ".join(sorted(arrays))))
        return list(integers(arrays[names[0]]))


def _text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read()
    # This matches benchfleet_protocol.util.files.decode_text, which a runner cannot import.
    with contextlib.suppress(UnicodeDecodeError):
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if "\0" not in text:
            return text
    raise ValueError("it is not UTF-8 text; save it as UTF-8")


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ValueError("it is not valid JSON: {}".format(error)) from None


def _object(pairs: List[Tuple[str, Any]]) -> Dict[str, Any]:
    """Makes a JSON object, keeping its order. Raises if a key has two different values."""
    members = collections.OrderedDict()  # type: Dict[str, Any]
    for key, value in pairs:
        if members.setdefault(key, value) is not value and members[key] != value:
            raise ValueError("{} has two labels".format(key))
    return members


def _table_from_json(document: Any) -> Tuple[Row, List[Row]]:
    """Makes a table of a list or object of labels, or of the records or columns that pandas writes."""
    if not isinstance(document, (dict, list)):
        raise ValueError("expected a list of labels, or an object of them by name")
    values, heading = list(document.values()) if isinstance(document, dict) else document, []
    if isinstance(document, list) and all(isinstance(value, dict) for value in values):
        heading = sorted({key for record in document for key in record})
        rows = [[record.get(key, "") for key in heading] for record in document]
    elif isinstance(document, list):
        rows = [item if isinstance(item, list) else [item] for item in document]
    elif {"columns", "data"} <= set(document) and all(isinstance(value, list) for value in values):
        heading, rows = document["columns"], _table_from_json(document["data"])[1]
    elif all(isinstance(value, dict) for value in values) and any(LABEL.fullmatch(words(key)) for key in document):
        heading, rows = [""] + list(document), [[at] + [column.get(at, "") for column in values] for at in values[0]]
    elif all(isinstance(column, list) and len(column) == len(values[0]) for column in values) and "0" not in document:
        heading, rows = list(document), [list(row) for row in zip(*values)]
    else:
        heading, rows = ["name", "label"], [list(item) for item in document.items()]
    return [str(title) for title in heading], [[str(field) for field in row] for row in rows]


def _rows(text: str, samples: Set[str]) -> List[Row]:
    """Splits the lines in whichever way finds most of the samples' names, and then most labels."""
    if re.search(r"[,;\t\"]n[0-9]{8}( [0-9]+){4}", text):
        raise ValueError(
            "it has WordNet ids and boxes, as Kaggle's LOC_val_solution.csv does, not classes' numbers; "
            "write NAME,LABEL with each id's line in LOC_synset_mapping.txt, counted from 0"
        )
    lines = [_uncommented(line) for line in text.splitlines()]
    rows, best = [], (-1, -1)  # type: Tuple[List[Row], Tuple[int, int]]
    for split in _splittings(lines):
        table = [row for row in ([field.strip().strip("\"'") for field in row] for row in split) if any(row)]
        named = sum(any(files_named(field, samples) for field in row) for row in table if row[1:])
        labelled = sum(any(map(is_number, row)) for row in table if row[1:])
        if (named, labelled) > best:
            rows, best = table, (named, labelled)
        if 0 < len(table) == named == labelled:
            break
    if len(rows) == 1 and len(rows[0]) > 2 and all(map(is_number, rows[0])):  # as ndarray.tofile writes them
        return [[label] for label in rows[0]]
    return rows


def _uncommented(line: str) -> str:
    """Empties a comment, unless it is a heading, as np.savetxt writes one."""
    if not line.lstrip().startswith(("#", "sep=", "```")):
        return line
    fields = [words(field) for field in re.split(r"[\s,;]+", line)]
    is_heading = "label" in fields and any(NAME.fullmatch(field) for field in fields)
    if not is_heading:
        return ""
    return line if line.startswith(("#,", "#;", "#\t")) else line.lstrip("# ")


def _splittings(lines: List[str]) -> Iterator[List[Row]]:
    """Yields the rows that each way of splitting the lines gives."""
    for delimiter in "\t;,|":
        if any(delimiter in line for line in lines):
            with contextlib.suppress(csv.Error):
                yield list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    lines = [line.strip().rstrip(",;") for line in lines]
    yield [line.split() for line in lines]
    # A name may have spaces and commas in it, without quotes.
    yield [[part.rstrip(",; \t") for part in re.split(r"[\s,;](?=[^\s,;]+$)", line)] for line in lines]
    yield [line.split(None, 1) for line in lines]


def _split_heading(rows: List[Row], samples: Set[str]) -> Tuple[Row, List[Row]]:
    """Separates the heading, which may be empty, from the rows below it. Titles are dropped."""
    top = rows[:MAX_TITLES]
    wordy = [at for at, row in enumerate(top) if not any(map(is_number, row))]
    label_rows = [at for at in wordy if any(LABEL.fullmatch(words(field)) for field in top[at])]
    titles = [at for at in wordy if not any(files_named(field, samples) for field in top[at])]
    is_text = [at in label_rows or at in titles for at in range(len(top))]
    start = label_rows[0] + 1 if label_rows else 0
    if not all(is_text[start:]):
        start = is_text.index(False, start)
    if rows[start + 1 :] and _is_numbered_heading(rows[start], rows[start + 1]):
        return ["" if not field else "column " + field for field in rows[start]], rows[start + 1 :]
    heading = rows[max([at for at in label_rows if at < start], default=start - 1)] if start else []
    body = [row for row in rows[start:] if row != heading]  # files that were joined repeat it
    used = max((at + 1 for row in body for at, field in enumerate(row) if field), default=0)
    if heading and len(heading) == used - 1 and label_rows and all(is_number(row[0]) for row in body):
        heading = [""] + heading if LABEL.fullmatch(words(heading[-1])) else []  # R gives its index no heading
    is_title = used > 1 and not any(heading[1:])
    return heading if used <= len(heading) <= max(map(len, body), default=0) and not is_title else [], body


def _is_numbered_heading(row: Row, below: Row) -> bool:
    """Returns whether the row is a heading of numbers, which pandas writes for columns without names."""
    numbers = [str(at) for at in range(len(row))]
    has_names = not all(is_number(field) for field in below if field)
    return len(row) > 1 and (row == [""] + numbers[:-1] or (row == numbers and has_names))

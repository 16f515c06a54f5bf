"""Finds the columns of names and of labels in a table, or says why it cannot. Runs on Python 3.5."""

import itertools
import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Union

from .label_names import parts, spellings

MAX_COLUMNS = 100

Row = List[str]
Labels = Union[List[int], Dict[str, int]]
# What the labels are for: the samples' files, the output that has the classes, and all the model's outputs.
Wanted = NamedTuple("Wanted", [("files", Sequence[str]), ("output", Optional[str]), ("outputs", Sequence[str])])
Column = NamedTuple("Column", [("place", int), ("heading", str), ("fields", List[str])])

# Headings, as `words` spells them.
LABEL = re.compile(
    r"((true|gt|actual) ?)?(labels?|class|targets?|category|y|gt|(ground ?)?truth)( ?(id|idx|index|no|number|true))?"
)
NAME = re.compile(r"(image|img|file|sample)? ?(name|path|id)|image|img|file|sample")
_INDEX = re.compile(r"|unnamed [0-9]+|index|level 0|row")
_NO_LABEL = re.compile(
    r"\b(pred\w*|top ?[15]|scores?|conf|confidence|prob\w*|logits?|loss|correct|width|height|size|bytes|count"
    r"|fold|split|weight|time\w*|latency|ms|year)\b|^(id|idx)$"
)
_WORDNET = re.compile(r"n[0-9]{8}$")
_CLASS_NAMES = (
    "it looks like a list of the classes' names, not of the samples' labels; write a line NAME,LABEL for each sample"
)


def words(heading: str) -> str:
    """Returns a heading in lower case, with single spaces for its punctuation."""
    return " ".join(re.findall(r"[^\W_]+", heading.lower()))


def stems(files: Sequence[str]) -> Set[str]:
    """Returns the files' names without folders and suffixes."""
    return {parts(os.path.splitext(name)[0])[-1] for name in files}


def _whole(text: str) -> Optional[int]:
    """Returns the text's whole number, or None. numpy and spreadsheets write 3 as 3.0, 3,0 or 3.0e+00."""
    if not re.fullmatch(r"[-+]?[0-9]{1,9}(\.[0-9]*|,0+)?([eE]\+?0[0-8])?", text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def is_number(text: str) -> bool:
    return _whole(text) is not None


def labels_from_table(heading: Row, rows: List[Row], wanted: Wanted) -> Labels:
    """Reads the labels: by name, or in order where no column has names. Raises ValueError."""
    if not any(map(any, rows)):
        raise ValueError("it has no labels")
    if max(map(len, rows)) > MAX_COLUMNS:
        raise ValueError("it has over {} columns; if the labels are one-hot, write their argmax".format(MAX_COLUMNS))
    columns = [
        Column(
            place, (heading[place : place + 1] or [""])[0] if heading else "column {}".format(place + 1), list(fields)
        )
        for place, fields in enumerate(itertools.zip_longest(*rows, fillvalue=""))
        if any(fields) or LABEL.fullmatch(words("".join(heading[place : place + 1])))
    ]
    samples = stems(wanted.files)
    names = _name_column(columns, samples)
    if not names and _lists_classes(columns):
        raise ValueError(_CLASS_NAMES)
    labels = _label_column([column for column in columns if column is not names], wanted)
    if not names:
        _refuse_unknown_names([column for column in columns if column is not labels], wanted)
    numbers = _numbers(labels, names.fields if names else [""] * len(rows))
    if not names:
        return numbers
    by_name = {}  # type: Dict[str, int]
    for name, label in zip(names.fields, numbers):
        if not name or by_name.setdefault(name, label) != label:
            raise ValueError("{} has two labels".format(name) if name else "only some lines name their sample")
    return by_name


def _is_index(column: Column) -> bool:
    return bool(_INDEX.fullmatch(words(column.heading))) and all(map(is_number, column.fields))


def _is_numeric(column: Column) -> bool:
    return 2 * sum(map(is_number, column.fields)) >= len(column.fields)


def _counts_rows(column: Column) -> bool:
    """Returns whether the column numbers the rows, from 0 or 1."""
    numbers = [_whole(field) for field in column.fields]
    return any(numbers == list(range(first, first + len(numbers))) for first in (0, 1))


def files_named(field: str, samples: Set[str]) -> Set[str]:
    """Returns those of the samples' `stems` that the field could mean. NAME[3] is a sample in the file NAME."""
    return samples & {form for name in spellings(field) for form in (name, re.sub(r"\[[0-9]+\]$", "", name))}


def _name_column(columns: List[Column], samples: Set[str]) -> Optional[Column]:
    """Finds the column that names the samples. Numbers do only where they come first, or their heading says so."""
    candidates = [
        column
        for column in columns
        if columns[1:] and not (_is_numeric(column) and LABEL.fullmatch(words(column.heading)))
    ]
    headed = [column for column in candidates if NAME.fullmatch(words(column.heading))]
    texts = [column for column in candidates if not _is_numeric(column)]
    others = [column for column in candidates if not _is_index(column)]
    # An index names the samples only for want of anything better, and then all of them.
    for group in [texts, headed] + ([] if texts or headed else [others[:1], candidates[:1]]):
        named = [[files_named(field, samples) for field in column.fields] for column in group]
        counts = [len({name for row in rows for name in row}) for rows in named]
        best = [at for at, count in enumerate(counts) if count and count == max(counts)]
        if not best or (_is_index(group[best[0]]) and max(counts) < len(samples)):
            continue
        if any(named[at] != named[best[0]] for at in best):
            raise ValueError("{} could each name the samples; keep one".format(_listed([group[at] for at in best])))
        return max((group[at] for at in best), key=lambda column: len(set(column.fields)))
    return None


def _label_column(columns: List[Column], wanted: Wanted) -> Column:
    """Finds the column of labels: by its heading, or as the only one of numbers."""
    columns = [column for column in columns if not _is_index(column)]
    numeric = [column for column in columns if _is_numeric(column)]
    headed = [column for column in columns if column.heading == wanted.output]
    headed = headed or [column for column in columns if LABEL.fullmatch(words(column.heading))]
    likely = [
        column
        for column in numeric
        if re.search("label|class", words(column.heading)) and not _is_other(column, wanted)
    ]
    candidates = [column for column in headed if _is_numeric(column)] or likely or headed[:1]
    if not candidates:  # a first column may only count the rows
        candidates = numeric[1:] if numeric[1:] and numeric[0].place == 0 and _counts_rows(numeric[0]) else numeric
        if len(candidates) == 1 and _is_other(candidates[0], wanted):
            raise ValueError(
                "its numbers are headed {}; if they are labels, head them label".format(candidates[0].heading)
            )
    if not columns:
        raise ValueError("it has no column of labels")
    if any(list(map(_whole, column.fields)) != list(map(_whole, candidates[0].fields)) for column in candidates):
        raise ValueError("{} could each be the labels; head only the right one label".format(_listed(candidates)))
    return (candidates or columns)[0 if candidates else -1]


def _is_other(column: Column, wanted: Wanted) -> bool:
    """Returns whether the heading says that the column has no labels, or the classes of another output."""
    of_other_output = wanted.output and column.heading != wanted.output and column.heading in wanted.outputs
    return bool(of_other_output or _NO_LABEL.search(words(column.heading)))


def _lists_classes(columns: List[Column]) -> bool:
    """Returns whether the table is a list of class names.

    Each row then has a distinct text that is not like a file's name, and no number but its own.
    """
    texts = [column for column in columns if not _is_numeric(column) and all(column.fields)]
    if not texts or not all(_counts_rows(column) for column in columns if _is_numeric(column)):
        return False
    fields = texts[0].fields
    like_files = [field for field in fields if re.search(r"(\.\w{3,4}|[0-9])$", field) and not _WORDNET.match(field)]
    return len(set(fields)) > 0.9 * len(fields) and 2 * len(like_files) < len(fields)


def _refuse_unknown_names(others: List[Column], wanted: Wanted) -> None:
    """Raises if a column seems to name samples, but not ours.

    Labels go by order only where no column says otherwise.
    """
    texts = [
        column for column in others if not _is_numeric(column) and not re.search("label|class", words(column.heading))
    ]
    keys = [column for column in others if column.place == 0 or NAME.fullmatch(words(column.heading))]
    naming = texts + [column for column in keys if _is_numeric(column) and not _counts_rows(column)]
    if naming:
        message = "none of its names is a sample's: it has {}, and the first file is {}; name each sample, "
        message += "or give only the labels, in the samples' order"
        raise ValueError(message.format(naming[0].fields[0][:200], wanted.files[0]))


def _numbers(labels: Column, names: List[str]) -> List[int]:
    has_plain = any(field.isdigit() for field in labels.fields)
    numbers = []
    for name, field in zip(names, labels.fields):
        number = _whole(field)
        message = "the label of {} is {!r}".format(name or "a sample", field[:200])
        if number is None:
            raise ValueError(message + ", not a class's number; give its place among the model's scores, from 0")
        if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", field) and (has_plain or "," in field):
            raise ValueError("{}, which may be {} or {}; write only digits".format(message, number, 1000 * number))
        numbers.append(number)
    return numbers


def _listed(columns: List[Column]) -> str:
    return " and ".join(column.heading or "the index" for column in columns[:4]) + (" and more" if columns[4:] else "")

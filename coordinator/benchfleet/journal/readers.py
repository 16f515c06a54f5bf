"""Reads the settings, traces, profiles, files and tensors in a journal."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from benchfleet_protocol import serde
from benchfleet_protocol.journal import Entry, Journal

from ..results import Answer, Pace, Trace
from . import tensors
from .settings import TaskSettings

_SETTINGS: WeakKeyDictionary[Journal, TaskSettings] = WeakKeyDictionary()  # so that each journal's are parsed once

_POWER_KEYS = "power_w", "energy_mj", "energy_lost"


def settings_of(journal: Journal) -> dict[str, Any]:
    """Returns the task's settings as the flat map that the journal holds."""
    return journal.attempt.settings


def read_settings(journal: Journal) -> TaskSettings:
    """Returns the task's settings, with defaults for those that the journal lacks. An import lacks them all."""
    if journal not in _SETTINGS:
        _SETTINGS[journal] = TaskSettings.from_wire(journal.attempt.settings)
    return _SETTINGS[journal]


def read_trace(journal: Journal) -> Trace | None:
    """Returns the times of every iteration of the timing pass, or None if the journal has none."""
    entries = journal.find("trace")
    if not entries:
        return None
    first = entries[0].header
    phases, cores, streams = first["phases"], first.get("cores"), first.get("streams")
    # Each phase has a start and a duration. A last column, if there is one, tells the core or the stream.
    columns = np.empty(
        (2 * len(phases) + bool(cores or streams), sum(entry.header["rows"] for entry in entries)), np.int64
    )
    row = 0
    for header, body, _ in journal.records(entries):
        columns[:, row : row + header["rows"]] = np.frombuffer(body, "<i8").reshape(len(columns), -1)
        row += header["rows"]
    return Trace(
        start_ns=dict(zip(phases, columns[0 : 2 * len(phases) : 2], strict=True)),
        duration_ns=dict(zip(phases, columns[1::2], strict=True)),
        warmup=sum(entry.header["rows"] for entry in entries if entry.header["warmup"]),
        gaps=[(entry.header["gap"][0], entry.header["gap"][1]) for entry in entries],
        cores=np.array(cores)[columns[-1]] if cores else None,
        streams=columns[-1] if streams else None,
        pace=serde.load(Pace, first["pace"]) if "pace" in first else None,
        token_ns=_read_token_times(journal),
    )


def _read_token_times(journal: Journal) -> NDArray[np.int64] | None:
    """Returns how long each token of each request took. The journal has each request's start and its tokens' stamps."""
    records = journal.records(journal.find("tokens"))
    rows = [np.frombuffer(body, "<i8").reshape(-1, header["columns"]) for header, body, _ in records]
    return np.diff(np.concatenate(rows)) if rows else None


def read_sensor_readings(journal: Journal) -> list[dict[str, Any]]:
    """Returns the sensors' readings. Their `time_ns` is on the trace's clock, or counts from a program's start.

    Power is left out if a neighbour's is part of it, or if its counter lost count.
    """
    first = next(iter(journal.headers("trace") + journal.headers("program")), {})
    origin_ns = first.get("origin_ns", first.get("start_ns", 0))
    readings = [reading for record in journal.records(journal.find("samples")) for reading in json.loads(record.body)]
    is_shared = any(header["values"].get("power_shared") for header in journal.headers("conditions"))
    if is_shared or any("energy_lost" in reading for reading in readings):
        readings = [{key: reading[key] for key in reading if key not in _POWER_KEYS} for reading in readings]
    return [{**reading, "time_ns": reading["time_ns"] - origin_ns} for reading in readings]


def read_profile(journal: Journal) -> tuple[list[dict[str, Any]], NDArray[np.int64]] | None:
    """Returns the layers and their times in nanoseconds, with a row for each layer and a column for each iteration."""
    layers, rows = [], []
    for header, body, _ in journal.records(journal.find("profile")):
        layers += header["layers"]
        rows.append(np.frombuffer(body, "<i8").reshape(-1, header["rows"]))
    return (layers, np.concatenate(rows)) if rows else None


def read_answers(journal: Journal) -> Iterator[Answer]:
    """Yields the outputs of each sample of the data pass, one sample at a time.

    A sample is a line of JSON and then its outputs' bytes. The records may cut that stream anywhere.
    """
    data, header = bytearray(), None
    for entry in journal.find("answers"):  # one by one, since two journals may be read in turns over one link
        for record in list(journal.records([entry])):
            data += record.body
        while True:
            if header is None and (end := data.find(b"\n")) >= 0:
                header = json.loads(data[:end])
                del data[: end + 1]
            if header is None or len(data) < sum(output["size"] for output in header["outputs"]):
                break
            outputs = {}
            for output in header["outputs"]:
                outputs[output["name"]] = tensors.decode(output["dtype"], output["shape"], data[: output["size"]])
                del data[: output["size"]]
            yield Answer(header["name"], header["label"], header["inputs"], outputs, header.get("attention_mask"))
            header = None


class Files(Mapping[str, Iterator[bytes]]):
    """The files that were kept from a program's folder, by name. Each is read in pieces."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._pieces: dict[str, list[Entry]] = {}
        for entry in journal.find("file"):
            if entry.header["name"].startswith("folder/"):
                self._pieces.setdefault(entry.header["name"].removeprefix("folder/"), []).append(entry)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, name: str) -> Iterator[bytes]:
        return (record.body for record in self._journal.records(self._pieces[name]))

    def size(self, name: str) -> int:
        return int(self._pieces[name][0].header["size"])


class Tensors(Mapping[str, NDArray[Any]]):
    """A run's tensors by name. Each is read when asked for, so together they may exceed memory."""

    def __init__(self, journal: Journal, roles: tuple[str, ...]) -> None:
        self._journal = journal
        self._pieces: dict[str, list[Entry]] = {}
        for role in roles:
            for entry in journal.find("tensor"):
                if entry.header["role"] == role:
                    pieces = self._pieces.setdefault(entry.header["name"], [])
                    if not pieces or pieces[0].header["role"] == role:  # an input can be an output too
                        pieces.append(entry)

    def in_graph_order(self) -> list[str]:
        """Returns the names with each output in its place among the layers, not after them all."""
        order = list(self._pieces)
        for name, after in reversed(read_settings(self._journal).engine.get("outputs_before", {}).items()):
            if name in self._pieces and after in self._pieces:
                order.remove(name)
                order.insert(order.index(after), name)
        return order

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> NDArray[Any]:
        data = bytearray()
        for piece in self.pieces(name):
            data += piece
        description = self.describe(name)
        stored = tensors.decode(description["dtype"], description["shape"], data)
        return (stored * description["scale"]).astype(np.float32) if "scale" in description else stored

    def describe(self, name: str) -> dict[str, Any]:
        """Returns a tensor's type and shape as it is stored.

        A tensor with a `scale` is stored as integers, and reading it gives the real values.
        """
        header = self._pieces[name][0].header
        return {
            key: header[key] for key in ("name", "role", "dtype", "shape", "scale", "file", "info") if key in header
        }

    def pieces(self, name: str) -> Iterator[bytes]:
        """Yields a tensor's stored bytes, a record at a time."""
        return (record.body for record in self._journal.records(self._pieces[name]))

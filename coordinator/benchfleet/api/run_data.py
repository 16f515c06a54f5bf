"""Reads a run's raw data from its journal: its trace, its tensors and its outputs per sample."""

from collections.abc import Iterator

from benchfleet_protocol.errors import BadInput

from ..journal.readers import Tensors, read_answers, read_trace
from ..results import Answer, Trace
from ..transport.connection import Connection
from .journals import result_journal


def trace(connection: Connection, id: str) -> Trace:
    if times := read_trace(result_journal(connection, id, enough="trace")):
        return times
    raise BadInput(f"{id} has no trace; `benchfleet show {id}` says why", "no_result")


def tensors(connection: Connection, id: str) -> Tensors:
    return Tensors(result_journal(connection, id, enough="tensor"), ("layer", "output"))


def inputs(connection: Connection, id: str) -> Tensors:
    return Tensors(result_journal(connection, id, enough="tensor"), ("input",))


def answers(connection: Connection, id: str) -> Iterator[Answer]:
    if not (journal := result_journal(connection, id, enough="answers")).find("answers"):
        raise BadInput(f"{id} ran no samples; give it some with `data.files=PATTERN`", "no_result")
    return read_answers(journal)

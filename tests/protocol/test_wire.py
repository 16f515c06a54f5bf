"""Records, journals, messages and tokens: what goes in comes out, and nothing else gets through."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchfleet.results import Progress, RunError
from benchfleet.server.ingest.worker import parse_journal
from benchfleet_protocol import journal, keys, messages, requests, serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Assignment, Assignments, AttemptStatus, Blob, Status, Task
from benchfleet_protocol.transfer import Partial
from helpers import raises

RECORDS = st.lists(
    st.tuples(st.fixed_dictionaries({"kind": st.text(max_size=5), "n": st.integers()}), st.binary(max_size=40)),
    min_size=1,
    max_size=5,
)
TASK = Task("engine", {"a": [1, None]}, {"model/m.onnx": Blob("a" * 64, 1)}, 1.0, 1.0)
EXAMPLES = [
    Assignments("a" * 16, 1, [Assignment("b" * 16, "cuda:0", TASK)], [], 2.0),
    Status("a" * 16, 1, [AttemptStatus("b" * 16, "cpu")]),
    requests.ResolveId("x"),
]


def joined(records):
    return b"".join(journal.encode(*record) for record in records)


@given(RECORDS, st.integers(1, 50))
def test_records_survive_being_cut_anywhere(records, step):
    data, decoder = joined(records), journal.Decoder()
    decoded = [record for at in range(0, len(data), step) for record in decoder.feed(data[at : at + step])]
    assert [(record.header, record.body) for record in decoded] == records


@given(RECORDS, st.data())
def test_a_torn_zeroed_or_altered_journal_keeps_exactly_its_whole_records(records, choose):
    data = joined(records)
    at = choose.draw(st.integers(0, len(data) - 1))
    flipped = bytes([data[at] ^ choose.draw(st.integers(1, 255))]) + data[at + 1 :]
    damaged = data[:at] + choose.draw(st.sampled_from([b"", bytes(len(data) - at + 30), flipped]))
    Path("journal").write_bytes(damaged)
    whole = max(count for count in range(len(records) + 1) if damaged.startswith(joined(records[:count])))
    assert [(record.header, record.body) for record in journal.intact_records(Path("journal"))] == records[:whole]


@given(st.binary(max_size=60) | RECORDS.map(joined))
def test_bytes_that_are_no_journal_are_a_lab_fault(data):
    Path("journal").write_bytes(data)
    assert parse_journal(Path("journal"), "a" * 16).error.fault == "lab"


@given(RECORDS, st.data())
def test_any_records_can_be_read_alone(records, choose):
    Path("journal").write_bytes(joined(records) + b"\1\0")
    opened = journal.Journal.open(Path("journal"))
    wanted = sorted(choose.draw(st.sets(st.integers(0, len(records) - 1))))
    assert [record.body for record in opened.records([opened.entries[n] for n in wanted])] == [
        records[n][1] for n in wanted
    ]


def test_a_newer_journal_is_refused():
    Path("journal").write_bytes(journal.encode({"kind": "attempt", "format": journal.FORMAT + 1}))
    with pytest.raises(journal.DamagedRecord, match="needs a newer benchfleet"):
        journal.Journal.open(Path("journal"))


@pytest.mark.parametrize("message", EXAMPLES)
def test_messages_come_back_whole_and_unknown_fields_are_ignored(message):
    fields = {**msgpack.unpackb(messages.encode(message, 7)), "from_the_future": {"x": 1}}
    assert messages.decode(msgpack.packb(fields)) == (message, 7)


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "a//b", ".", "a/..", "", "a\n/../b"])
def test_a_file_name_cannot_leave_its_folder(name):
    with pytest.raises(serde.Malformed):
        serde.load(Task, {**serde.dump(TASK), "files": {name: {"sha256": "a" * 64, "size": 1}}})


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3) | st.binary(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.sampled_from(EXAMPLES), st.data())
def test_a_message_with_any_field_changed_is_refused_or_well_typed(message, choose):
    table = fields = msgpack.unpackb(messages.encode(message))
    while True:
        key = choose.draw(st.sampled_from(list(table) if isinstance(table, dict) else range(len(table))))
        if not (isinstance(table[key], dict | list) and table[key] and choose.draw(st.booleans())):
            break
        table = table[key]
    table[key] = choose.draw(ANYTHING)
    with contextlib.suppress(messages.Undecodable):
        decoded, ref = messages.decode(msgpack.packb(fields))
        assert messages.decode(messages.encode(decoded, ref)) == (decoded, ref)


@given(st.binary(max_size=40) | ANYTHING.map(msgpack.packb))
def test_noise_is_never_a_message(data):
    with pytest.raises(messages.Undecodable):
        messages.decode(data)


def test_a_token_survives_wrapping_but_not_a_slip():
    credential = keys.Credential("tcp://host:1", keys.new_secret(), keys.new_secret())
    token = credential.token(keys.INVITATION)
    assert keys.Credential.parse(f" {token[:50]}\r\n{token[50:]}", keys.INVITATION, "it") == credential
    for wrong in token[:-3], token[:30] + token[31:], credential.token(keys.LOGIN), "":
        with raises("invalid_value", BadInput):
            keys.Credential.parse(wrong, keys.INVITATION, "it")


def test_a_receiver_takes_repeats_and_overlaps_but_no_holes():
    partial = Partial(Path("part"))
    for offset, data in (0, b"abc"), (0, b"ab"), (5, b"f"), (2, b"cde"):
        partial.append(offset, data)
    assert partial.commit(6, "0" * 64, Path("whole")) == messages.UploadAck(5)
    assert partial.commit(5, hashlib.sha256(b"abcde").hexdigest(), Path("whole")).committed
    partial.append(0, b"wrong")
    assert partial.commit(5, "0" * 64, Path("whole")) == messages.UploadAck(0, damaged=True)
    assert (partial.size, Path("whole").read_bytes()) == (0, b"abcde")


def test_damage_that_leaves_no_trace_in_a_files_size_or_time_still_fails_its_commit():
    partial = Partial(Path("arriving"))
    partial.append(0, b"whole")
    stat = partial.path.stat()
    partial.path.write_bytes(b"wrong")
    os.utime(partial.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert partial.commit(5, hashlib.sha256(b"whole").hexdigest(), Path("committed")).damaged


def test_a_client_takes_states_and_faults_of_a_later_release():
    assert serde.load(Progress, {"state": "paused", "counts": {}, "active": [], "waiting": []}).state == "paused"
    assert serde.load(RunError, {"fault": "network", "message": ""}).fault == "network"


def test_a_sync_acknowledges_the_appends_before_it_and_no_later_one():
    partial = Partial(Path("arriving"))
    first, second = partial.append(0, b"ab"), partial.append(2, b"cd")
    assert partial.size_after(first) == 4
    third = partial.append(4, b"ef")
    assert (partial.size_after(second), partial.size_after(third)) == (4, 6)

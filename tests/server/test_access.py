"""Enrolment, roles, and peers that misbehave."""

import contextlib
import hashlib
import os
import signal
import socket
import subprocess
from dataclasses import replace

import msgpack
import numpy as np
import pytest

import benchfleet
import models
from benchfleet_protocol import messages as m
from benchfleet_protocol import requests as r
from benchfleet_protocol.enrol import enrol, saved_credential
from benchfleet_protocol.errors import AccessRefused, BadInput, LabError
from benchfleet_protocol.keys import INVITATION, Credential, new_secret, public_key
from benchfleet_protocol.link import Link
from helpers import BIN, QUICK, journal_of, raises, until

ID, SHA = "a" * 16, "b" * 64


def link_as(lab, name, role):
    credential, _ = enrol(lab.invite(role), name, role == "agent", lab.folder / name / "login")
    return lab.enter_context(contextlib.closing(Link(credential)))


def refusal(link, message):
    reply = link.call(message, m.Message)
    return reply.code if isinstance(reply, m.Refused) else None


def test_each_way_of_failing_to_join_has_its_own_message(lab):
    lab.serve()
    used, good = lab.invite("agent"), Credential.parse(lab.invite("agent"), INVITATION, "")
    enrol(used, "taken", True, lab.folder / "first")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for token, name, status, words in [
            (used, "b", 6, "used up"),
            (lab.invite("agent", seconds=1e-6), "b", 6, "expired"),
            (good.token(INVITATION), "taken", 2, "the name taken is taken"),
            (replace(good, server_key=public_key(new_secret())).token(INVITATION), "b", 6, "wrong server key"),
            (
                replace(good, address=f"tcp://127.0.0.1:{silent.getsockname()[1]}").token(INVITATION),
                "b",
                6,
                "nothing is listening",
            ),
            (good.token(INVITATION)[:-5], "b", 2, "cut short"),
            (lab.invite("viewer"), "b", 2, "for the role viewer"),
        ]:
            command = [BIN / "benchfleet-agent", "--join", token, "--name", name, "--home", "b"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=30)
            assert (done.returncode, words in done.stderr, token in done.stderr) == (status, True, False), done.stderr
    assert enrol(good.token(INVITATION), "b", True, lab.folder / "second")[1].name == "b"  # no failure spent it
    with raises("access_refused", AccessRefused) as caught:
        Link(replace(good, secret=new_secret()))
    assert "this key" in str(caught.value)
    with pytest.raises(LabError):
        Link(Credential(good.address))  # no CURVE


def test_an_enrolment_whose_reply_was_lost_can_be_repeated_and_an_invitation_can_do_nothing_else(lab):
    lab.serve()
    with contextlib.closing(Link(Credential.parse(lab.invite("admin"), INVITATION, ""))) as link:
        assert refusal(link, r.ListJobs(1)) == "access"
        request = m.Enrol(public_key(new_secret()), "laptop", agent=False)
        assert link.call(request, m.Welcome) == link.call(request, m.Welcome) == m.Welcome("laptop", "admin")
        assert refusal(link, r.ListJobs(1)) == "access"


def test_each_role_is_refused_what_it_may_not_do(lab):
    lab.serve()
    people, writers = {"viewer", "operator", "admin"}, {"operator", "admin"}
    table = [
        (
            people,
            [
                r.ResolveId("a"),
                r.GetJob(ID),
                r.GetSearch(ID),
                r.ListJobs(1),
                r.SearchJobs(1),
                r.ListEndedJobs(1),
                r.ListAudit(1),
                r.GetJobRecord(ID),
                r.QueryRuns("name", 1),
                r.Watch(ID),
                r.GetJournalIndex(ID),
                r.GetOverview(),
                r.ListDevices(),
                m.Get("journal", SHA, 0, 1),
            ],
        ),
        (
            writers,
            [
                r.ClaimBlobs(ID, []),
                r.Submit(ID, m.Blob(SHA, 1)),
                r.Import(ID, ID, m.Blob(SHA, 1), "tensorrt", "name", []),
                r.ImportBundle(m.Blob(SHA, 1), "a.bundle"),
                r.Cancel(ID),
                r.Retry(ID),
                r.Pin(ID, "x"),
                r.Rerun(ID, ID, [], 1),
                r.SaveSearch(ID, ID, m.Blob(SHA, 1)),
                r.ChangeHold("x", "drain"),
                r.DoctorPassed(["x/cpu"]),
            ],
        ),
        (writers, [m.Put("blob", SHA, 0, b""), m.CommitUpload("blob", SHA, 1, SHA)]),
        (
            {"admin"},
            [
                r.Invite("k", "admin", 1, 1),
                r.ListKeys(),
                r.Revoke("x"),
                r.CheckStore(),
                r.Backup(ID, True),
                r.CollectGarbage(1, None, False),
                r.Rebuild(),
                r.PowerCycle(ID, "x"),
                r.ChangeEnvironment(ID, m.EnvironmentTask("remove", "x"), []),
            ],
        ),
        ({"admin", "agent"}, [m.Get("blob", SHA, 0, 1)]),
        ({"admin", "agent", "operator"}, [m.Get("blob", SHA, 0, 1, ID)]),
        ({"agent"}, [m.Put("journal", ID, 0, b""), m.CommitUpload("journal", ID, 1, SHA)]),
        (set(), [m.Assignments(ID, 1, [], [], 1), m.Enrol("k" * 40, "x", False)]),
    ]
    covered = {type(message) for _, group in table for message in group}
    assert covered >= {kind for kind in m.Message.__subclasses__() if kind.__module__ == r.__name__} - {r.Reply}
    for role in "agent", *sorted(people):
        link = link_as(lab, f"some-{role}", role)
        for allowed, group in table:
            assert [refusal(link, message) != "access" for message in group] == [role in allowed] * len(group), (
                role,
                group,
            )
        if role != "agent":
            assert refusal(link, m.Status(ID, 1, [], m.Capabilities([]))) == "access"


def test_an_operator_may_fetch_a_runs_model_and_no_other_file_of_it(lab):
    lab.serve()
    lab.agent("a")
    np.save("x.npy", np.ones((1, 8), np.float32))
    (run,) = lab.admin.run(models.dense(), {**QUICK, "on": "all", "inputs.x.file": "x.npy"}).runs
    files, link = journal_of(lab.admin, run.id).entries[0].header["task"]["files"], link_as(lab, "someone", "operator")
    gets = {name[:5]: m.Get("blob", blob["sha256"], 0, 1, run.attempt_log[0].id) for name, blob in files.items()}
    assert {name: refusal(link, get) for name, get in gets.items()} == {"model": None, "input": "access"}
    assert refusal(link_as(lab, "reader", "viewer"), gets["model"]) == "access"


def test_revoking_cuts_off_a_live_connection_and_a_login_can_live_in_a_variable(lab, monkeypatch):
    admin = lab.serve()
    agent, link = lab.agent("a"), link_as(lab, "leaver", "admin")
    with benchfleet.connect("ci") as ci:
        monkeypatch.setenv("BENCHFLEET_LOGIN", ci.login(lab.invite("viewer"), name="ci", save=False).login)
    with benchfleet.connect("ci") as ci:
        assert len(ci.devices()) == 1
        with raises("access_refused", AccessRefused) as caught:
            ci.drain("a")
    assert "role operator" in str(caught.value)
    assert not (lab.folder / "ci/login").exists()
    assert refusal(link, r.Invite("k" * 40, "admin", 1, 600)) is None
    for name in "leaver", "a":
        admin.revoke(name)
    assert refusal(link, r.ListJobs(1)) == "access"
    assert admin.devices() == []
    keys = admin.keys()
    assert {key.name: key.state for key in keys} == {"a": "revoked", "ci": "active", "leaver": "revoked"}
    until(lambda: "revoked" in agent.log.read_text())


def test_a_peer_that_misbehaves_disturbs_nobody_else(lab):
    admin, agent = lab.serve(), lab.agent("a", holds=[1])
    job = admin.submit(models.relu(), {**QUICK, "on": "a"})
    pid = agent.held_runner()
    attempt, rogue = admin.job(job).runs[0].attempt_log[0].id, link_as(lab, "rogue", "agent")
    blob = hashlib.sha256((lab.folder / "relu.onnx").read_bytes()).hexdigest()
    for message in (
        m.Put("journal", attempt, 0, b"x"),
        m.CommitUpload("journal", attempt, 0, SHA),
        m.Get("blob", blob, 0, 9, attempt),
    ):
        assert rogue.call(message, m.Refused).message == "the attempt is not rogue's"
    with contextlib.closing(Link(saved_credential(agent.home / "agent/login"))) as rightful:
        assert [refusal(rightful, m.Get("blob", id, 0, 9, attempt)) for id in (blob, SHA)] == [None, "access"]
    assert rogue.call(m.Ping(), m.Welcome).name == "rogue"
    rogue.send(
        m.Status(
            ID,
            1,
            [m.AttemptStatus(attempt, "cpu")],
            m.Capabilities([m.DeviceCapabilities("cpu", {"x": {}})]),
            name="a",
            leaving=True,
        )
    )
    assert rogue.answer(0, m.Assignments).stop == [attempt]

    def raw(*frames):
        rogue._socket.send_multipart(frames)
        return rogue.answer(0, m.Refused).message

    assert "too new" in raw(msgpack.packb({"v": 2, "type": "Status"}))
    assert "malformed Put: id" in raw(msgpack.packb({"v": 1, "type": "Put", "kind": "journal", "id": "../x"}))
    assert raw(b"")
    assert raw(b"\xc1")
    assert raw(b"\x91" * 5000)
    assert raw(b"one", b"two")
    for field in b"\xa4type", b"\xa3ref":
        assert raw(b"\x82\xa1v\x01" + field + b"\x91" * 1010 + b"\x01")
    with raises("unreachable") as caught:
        raw(bytes(2 << 20))
    assert "lost" in str(caught.value)

    operator = link_as(lab, "careless", "operator")
    for plan in b"[", b'{"name": "\\ud800", "points": [], "spec": {}}', b'{"name": "x", "points": [], "spec": {}}':
        sha = hashlib.sha256(plan).hexdigest()
        operator.call(m.Put("blob", sha, 0, plan), m.UploadAck)
        operator.call(m.CommitUpload("blob", sha, len(plan), sha), m.UploadAck)
        with pytest.raises(BadInput):
            operator.call(r.Submit(ID, m.Blob(sha, len(plan))), r.Reply)
    assert refusal(operator, m.Put("blob", SHA, 2**40, b"x")) == "input"

    os.kill(pid, signal.SIGCONT)
    assert [(run.state, run.attempts) for run in admin.wait(job).runs] == [("succeeded", 1)]
    lab.assert_sound()

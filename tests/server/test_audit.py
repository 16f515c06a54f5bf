"""The audit log has each act once, with who did it, and nothing of what was refused."""

import json
import sqlite3

import models
from benchfleet.store import audit
from helpers import QUICK, cli, cli_json, raises


def acts(client, **filters):
    return [(entry.by, entry.action, entry.subject) for entry in reversed(client.audit(**filters))]


def test_who_did_what(lab):
    admin = lab.serve(settings='[power]\na = ["true"]')
    lab.agent("a")
    ada, viewer = lab.person("ada", "operator"), lab.person("vic", "viewer")
    owner, before = admin.audit()[-1].by, len(admin.audit())
    old = ada.run(models.relu(), QUICK | {"on": "a"})
    ada.drain("a", "a new fan"), ada.drain("a", "a new fan")
    new = ada.submit("relu.onnx", QUICK | {"on": "a"})
    assert [ada.pin(job, "release").previous for job in (old, new, new)] == [None, old.id, None]
    ada.cancel(new), ada.cancel(new), ada.cancel(old)
    ada.resume("a"), ada.reserve("a"), admin.release("a")
    for refused in lambda: viewer.pin(old, "mine"), lambda: viewer.drain("a"), lambda: ada.revoke("vic"):
        with raises("access_refused"):
            refused()
    admin.power_cycle("a")
    admin.store_gc(older_than=0), admin.store_gc(older_than=0, delete=True)
    token = admin.invite("viewer").token
    admin.revoke("ada"), admin.revoke("ada")

    assert [act[:2] if act[1] == "invite" else act for act in acts(viewer)[before:] if act[1] != "retry"] == [
        ("ada", "drain", "a/cpu"),
        *[("ada", "pin", "release")] * 2,
        ("ada", "cancel", new),
        ("ada", "resume", "a/cpu"),
        ("ada", "reserve", "a/cpu"),
        (owner, "release", "a/cpu"),
        (owner, "power-cycle", "a"),
        (owner, "store gc", old.id),
        (owner, "invite"),
        (owner, "revoke", "ada"),
    ]
    assert admin.audit(1, action="pin")[0].detail == f"job {new}, moved from job {old.id}"
    assert acts(admin, by="vic", since="1h") == [("vic", "login", admin.audit(by="vic")[0].subject)]
    assert acts(admin, subject=new[:8]) == [("ada", "cancel", new)]
    assert acts(admin, until="1h") == []
    lab.server.stop()
    text = json.dumps(cli_json("audit"))
    assert "a new fan" in text and not any(token[at : at + 12] in text for at in range(len(token) - 12))


def test_an_act_whose_entry_cannot_be_written_is_not_done(client, own_home, monkeypatch):
    first, second = (client.run(models.relu(), QUICK) for _ in range(2))
    client.pin(first, "release")
    assert f"Until now that was job {first.id[:8]}" in cli("pin", second.id, "release").stdout

    def fail(*_):
        raise sqlite3.OperationalError("disk is full")

    monkeypatch.setattr(audit, "record", fail)
    with raises("disk_full"):
        client.pin(first, "release")
    assert client.job("release").id == second.id

"""Who may connect: keys, and the invitations that make them."""

from typing import Any

from benchfleet_protocol.errors import AccessRefused, BadInput
from benchfleet_protocol.messages import LOCAL, Enrol, Welcome
from benchfleet_protocol.requests import Invite
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import timestamp

from ..results.fleet import Key
from . import audit
from .database import Store, from_json


def holder(store: Store, key: str) -> Any:
    """Returns the name and role of a key's holder, or None if the key is unknown or revoked."""
    return store.row("SELECT name, role FROM keys WHERE key = ? AND revoked IS NULL", key)


def is_taken(store: Store, name: str) -> bool:
    return store.row("SELECT 1 FROM keys WHERE name = ? AND revoked IS NULL", name) is not None


def admits(store: Store, key: str, now: float) -> bool:
    """Tells whether a key may connect.

    A used-up invitation still may until it expires, to be told so or to get a lost reply again.
    """
    return bool(holder(store, key) or store.row("SELECT 1 FROM invitations WHERE key = ? AND expires > ?", key, now))


def invite(store: Store, request: Invite, by: str, now: float) -> None:
    if request.uses < 1 or request.seconds <= 0:
        raise BadInput("an invitation needs at least one use and some time to be used in", "invalid_value")
    if request.replace is not None:
        agents = [row["name"] for row in store.rows("SELECT DISTINCT name FROM keys WHERE role = 'agent'")]
        if request.replace not in agents:
            raise BadInput(
                f"`replace`: no agent is called {request.replace}; {suggest(request.replace, agents)}", "not_found"
            )
        if request.role != "agent" or request.uses != 1:
            raise BadInput(
                '`replace` makes an invitation for one agent; drop `uses`, and give `role="agent"`', "conflict"
            )
    values = request.key, request.role, request.uses, now + request.seconds, request.replace, by
    insert = "INSERT OR IGNORE INTO invitations (key, role, uses, expires, replaces, by) VALUES (?, ?, ?, ?, ?, ?)"
    if store.db.execute(insert, values).rowcount:
        replacing = f", to replace {request.replace}" if request.replace else ""
        detail = f"role {request.role}, uses {request.uses}, until {timestamp(now + request.seconds)}{replacing}"
        audit.record(store, by, "invite", _invitation_name(request.key), detail)


def enrol(store: Store, invitation_key: str, request: Enrol, owner: str, now: float) -> Welcome:
    """Spends one use of an invitation on a new key. No key may take the name of the home's `owner`."""
    invitation = store.row("SELECT * FROM invitations WHERE key = ? AND expires > ?", invitation_key, now)
    if not invitation:
        raise AccessRefused("the invitation has expired; ask for a new one")
    if request.agent != (invitation["role"] == "agent"):
        command = "benchfleet login" if request.agent else "benchfleet-agent --join"
        raise BadInput(
            f"this invitation is for the role {invitation['role']}; use it with `{command}`", "invalid_value"
        )
    if enrolled := holder(store, request.key):  # the reply was lost
        return _welcome(store, enrolled["name"], enrolled["role"], invitation["replaces"])
    if invitation["uses"] < 1:
        raise AccessRefused(
            "the invitation is used up; ask for a new one, or for one from `benchfleet invite --uses N`"
        )
    if len(request.key) != 40 or store.row("SELECT 1 FROM keys WHERE key = ?", request.key):
        raise AccessRefused("this key cannot be enrolled; try again, which makes a new one")

    name = invitation["replaces"] or request.name
    if invitation["replaces"]:
        store.rows("UPDATE keys SET revoked = ? WHERE name = ? AND role = 'agent' AND revoked IS NULL", now, name)
    if name in (LOCAL, owner) or is_taken(store, name):
        if request.agent:
            remedy = f"--name, or to take its place use `benchfleet invite --replace {name}`"
        else:
            remedy = "`name`, or have it revoked"
        raise BadInput(f"the name {name} is taken; choose another with {remedy}", "conflict")
    insert = "INSERT INTO keys (key, name, role, created) VALUES (?, ?, ?, ?)"
    store.rows(insert, request.key, name, invitation["role"], now)
    store.rows("UPDATE invitations SET uses = uses - 1 WHERE key = ?", invitation_key)
    detail = f"role {invitation['role']}, invited by {invitation['by']}"
    audit.record(store, name, "join" if request.agent else "login", _invitation_name(invitation_key), detail)
    return _welcome(store, name, invitation["role"], invitation["replaces"])


def _welcome(store: Store, name: str, role: Any, replaces: str | None) -> Welcome:
    old = store.row("SELECT offer FROM agents WHERE name = ?", replaces)
    return Welcome(name, role, from_json(old["offer"])["labels"] if old else {})


def _invitation_name(key: str) -> str:
    return "invitation:" + key.encode().hex()[:8]


def listing(store: Store, now: float) -> list[Key]:
    """Lists every key, revoked or not, and then the invitations that are still open."""
    keys = [
        Key(
            row["name"],
            row["role"],
            "revoked" if row["revoked"] else "active",
            key=row["key"],
            created_at=timestamp(row["created"]),
        )
        for row in store.rows("SELECT * FROM keys ORDER BY name, created")
    ]
    return keys + [
        Key(_invitation_name(row["key"]), row["role"], "open", uses=row["uses"], expires_at=timestamp(row["expires"]))
        for row in store.rows("SELECT * FROM invitations WHERE uses > 0 AND expires > ?", now)
    ]


def revoke(store: Store, name: str, by: str, now: float) -> None:
    """Revokes a key with the invitations that its holder made, or one invitation."""
    invitations = {_invitation_name(row["key"]): row["key"] for row in store.rows("SELECT key FROM invitations")}
    names = [row["name"] for row in store.rows("SELECT name FROM keys")]
    if name not in names and name not in invitations:
        raise BadInput(f"no key is called {name}; {suggest(name, dict.fromkeys(names))}", "not_found")
    changes = store.db.total_changes
    store.rows("UPDATE keys SET revoked = ? WHERE name = ? AND revoked IS NULL", now, name)
    store.rows("UPDATE invitations SET expires = 0 WHERE expires AND (by = ? OR key = ?)", name, invitations.get(name))
    if store.db.total_changes > changes:
        audit.record(store, by, "revoke", name)

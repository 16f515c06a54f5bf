"""Who may send what. Every message is checked, so revoking a key takes effect on a live connection."""

import getpass
import os
from dataclasses import dataclass

from benchfleet_protocol import messages, requests
from benchfleet_protocol.errors import AccessRefused, BadInput
from benchfleet_protocol.messages import DeviceId, Message

from ..store import keys
from ..store.database import Store

_TRANSFER = {messages.Put, messages.CommitUpload}
_AGENT = {messages.Ping, messages.Get, messages.Status, *_TRANSFER}
_VIEWER = {
    messages.Ping,
    messages.Get,
    requests.ResolveId,
    requests.GetJob,
    requests.GetSearch,
    requests.ListJobs,
    requests.SearchJobs,
    requests.ListEndedJobs,
    requests.GetJobRecord,
    requests.ListAudit,
    requests.QueryRuns,
    requests.Watch,
    requests.GetOverview,
    requests.GetJournalIndex,
    requests.ListDevices,
}
_OPERATOR = (
    _VIEWER
    | _TRANSFER
    | {
        requests.ClaimBlobs,
        requests.Submit,
        requests.Import,
        requests.ImportBundle,
        requests.Rerun,
        requests.SaveSearch,
        requests.Cancel,
        requests.Retry,
        requests.Pin,
        requests.ChangeHold,
        requests.DoctorPassed,
    }
)
_ADMIN = _OPERATOR | {
    requests.Invite,
    requests.ListKeys,
    requests.Revoke,
    requests.CheckStore,
    requests.Backup,
    requests.CollectGarbage,
    requests.Rebuild,
    requests.PowerCycle,
    requests.ChangeEnvironment,
}
MAY_SEND: dict[str, set[type[Message]]] = {"agent": _AGENT, "viewer": _VIEWER, "operator": _OPERATOR, "admin": _ADMIN}


@dataclass(frozen=True)
class Caller:
    """The sender of a message."""

    name: str
    role: str
    owner: bool = False  # it is the home's owner, or that owner's embedded agent, connected over ipc://


def home_owner() -> Caller:
    """Returns the caller behind every ipc:// connection: this process's user, as an admin."""
    try:
        return Caller(getpass.getuser(), "admin", owner=True)
    except (KeyError, OSError):  # a container's user may have no name
        return Caller(f"uid{os.getuid()}", "admin", owner=True)


def identify(store: Store, key: str) -> Caller:
    """Returns the holder of a key, or raises `AccessRefused`."""
    if holder := keys.holder(store, key):
        return Caller(holder["name"], holder["role"])
    raise AccessRefused(
        "this key has been revoked or is not enrolled; ask the coordinator's admin for a new invitation"
    )


def authorise(caller: Caller, message: Message) -> None:
    """Raises `AccessRefused` unless the caller's role may send this message."""
    if isinstance(message, messages.Status) and caller.owner:
        return
    allowed = type(message) in MAY_SEND[caller.role]
    if isinstance(message, messages.Put | messages.CommitUpload):
        allowed &= caller.owner or (message.kind == "journal") == (caller.role == "agent")
    if isinstance(message, messages.Get):
        wants_model = caller.role == "operator" and message.attempt is not None  # `Transfers.get` checks that it is one
        allowed &= caller.role == "admin" or wants_model or (message.kind == "blob") == (caller.role == "agent")
    if not allowed:
        needed_role = next(
            (role for role in ("operator", "admin") if type(message) in MAY_SEND[role] - MAY_SEND[caller.role]), None
        )
        remedy = f"; it needs the role {needed_role}" if needed_role else ""
        raise AccessRefused(
            f"{caller.name} has the role {caller.role}, which may not do this ({message.wire_name}){remedy}"
        )


def check_attempt(caller: Caller, device: str) -> None:
    """Raises an error unless the caller is the agent of the attempt's device, or the home's owner."""
    if not caller.owner and DeviceId.parse(device).agent != caller.name:
        # Not AccessRefused, which an agent waits out: one that has joined anew must let its old journals go.
        raise BadInput(f"the attempt is not {caller.name}'s")

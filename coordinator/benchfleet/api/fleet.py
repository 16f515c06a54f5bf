"""Lists and holds a fleet's devices, and admits and revokes its members."""

import getpass
import platform
from pathlib import Path
from typing import Any, get_args

from benchfleet_protocol import requests
from benchfleet_protocol.enrol import enrol, stored_invitation
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.keys import INVITATION, LOGIN, Credential, new_secret, public_key
from benchfleet_protocol.messages import Role

from ..results import Device, Overview
from ..results.base import ResultList
from ..results.fleet import Invitation, Login
from ..server.replies import PublicAddress
from ..transport.connection import SLOW_S, Connection, Need


def list_devices(connection: Connection, selector: str) -> ResultList[Device]:
    local = connection.runs_locally
    need = Need.MEASURE if local and connection.served else Need.CONTROL
    return ResultList(connection.fetch(requests.ListDevices(selector, local), list[Device], need))


def change_hold(connection: Connection, request: requests.ChangeHold) -> ResultList[Device]:
    return ResultList(connection.fetch(request, list[Device], Need.CONTROL, SLOW_S))


def overview(connection: Connection, timeout_s: float) -> Overview | None:
    """Returns the state of the fleet, or None if no coordinator serves one."""
    optional: Any = Overview | None
    reply: Overview | None = connection.fetch(requests.GetOverview(), optional, timeout_s=timeout_s)
    return reply


def invite(connection: Connection, role: Role | None, uses: int, expires_s: float, replace: str | None) -> Invitation:
    if not role and not replace:
        raise BadInput("say whom the invitation is for: `role` agent, viewer, operator or admin", "missing_argument")
    if role and role not in get_args(Role):
        raise BadInput(f"`role`: expected agent, viewer, operator or admin, got {role!r}", "invalid_value")
    secret = new_secret()
    request = requests.Invite(public_key(secret), role or "agent", uses, expires_s, replace)
    server = connection.fetch(request, PublicAddress, timeout_s=SLOW_S)
    return Invitation(Credential(server.address, server.server_key, secret).token(INVITATION))


def login(connection: Connection, token: str | None, token_file: Path | None, name: str | None, save: bool) -> Login:
    if token and token_file:
        raise BadInput("give a token or `token_file`, not both", "conflict")
    if not (token := token or stored_invitation(token_file)):
        raise BadInput(
            "no token: give one from `benchfleet invite` as an argument, in `token_file` or BENCHFLEET_INVITATION",
            "missing_argument",
        )
    path = connection.home.login_file if save else connection.home.path / "printed-login"
    name = name or f"{getpass.getuser()}@{platform.node().partition('.')[0]}"[:63]
    credential, welcome = enrol(token, name, False, path)
    if save:
        connection.use_saved_login()
    else:
        path.unlink()
    return Login(welcome.name, welcome.role, credential.address, None if save else credential.token(LOGIN))

"""Commands that run a fleet: the coordinator, its keys and its devices."""

import contextlib
import getpass
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from benchfleet_protocol import requests, serde
from benchfleet_protocol.errors import BadInput, LabError
from benchfleet_protocol.util.files import default_home

from ..results import Device, Job
from .common import Id, Json, Local, ask, connected, emit, explaining_writes, notify, say, seconds
from .measure import follow

if TYPE_CHECKING:
    from ..api.bundle import Bundle

app = typer.Typer()

Selector = Annotated[str, typer.Argument(metavar="SELECTOR", help="Which devices, such as orin-* or class=orin-nx.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Shown to whoever waits for the device.")]


@app.command()
def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Use 0.0.0.0 to admit other hosts.")
    ] = "127.0.0.1:7733",
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address to put in invitations.")
    ] = None,
) -> None:
    """Run the coordinator of a fleet."""
    from ..transport import serve as serving
    from ..transport.home import Home

    serving.serve(Home(default_home()), listen, advertise)


@app.command()
def invite(
    role: Annotated[
        Literal["agent", "viewer", "operator", "admin"] | None, typer.Option(help="What the newcomer may do.")
    ] = None,
    uses: Annotated[int, typer.Option(metavar="N", min=1, max=10**6, help="How many may join with it.")] = 1,
    expires: Annotated[str, typer.Option(metavar="TIME", help="How long it is good for.")] = "24h",
    replace: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Take over this agent's name and labels.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print an invitation for an agent or a person."""
    from benchfleet_protocol.keys import INVITATION, Credential, new_secret, public_key

    if not role and not replace:
        raise BadInput("say whom the invitation is for: --role agent, viewer, operator or admin")
    secret = new_secret()
    server = ask(
        requests.Invite(public_key(secret), role or "agent", uses, seconds("--expires", expires), replace), writes=False
    )
    token = Credential(server["address"], server["server_key"], secret).token(INVITATION)
    say(as_json, {"token": token}, token)


@app.command()
def login(
    token: Annotated[str | None, typer.Argument(metavar="[TOKEN]", help="From `benchfleet invite`.")] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="In place of TOKEN. Default: the variable BENCHFLEET_INVITATION."),
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: USER@HOST.")] = None,
    printed: Annotated[
        bool, typer.Option("--print", help="Print the login for BENCHFLEET_LOGIN, and do not save it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Join a fleet as a person. Later commands go to its coordinator."""
    import platform

    from benchfleet_protocol.enrol import enrol, stored_invitation
    from benchfleet_protocol.keys import LOGIN

    from ..transport.home import Home

    if token and token_file:
        raise BadInput("give TOKEN or --token-file, not both")
    if not (token := token or stored_invitation(token_file)):
        raise BadInput("no token: give one from `benchfleet invite` as TOKEN, in --token-file or BENCHFLEET_INVITATION")
    home = Home(default_home())
    path = home.path / "printed-login" if printed else home.login_file
    credential, welcome = enrol(
        token, name or f"{getpass.getuser()}@{platform.node().partition('.')[0]}"[:63], False, path
    )
    joined = {"name": welcome.name, "role": welcome.role, "address": credential.address}
    if printed:
        path.unlink()
        say(as_json, {**joined, "login": credential.token(LOGIN)}, credential.token(LOGIN))
    else:
        say(as_json, joined, f"Logged in to {credential.address} as {welcome.name}, with the role {welcome.role}.")


@app.command()
def keys(as_json: Json = False) -> None:
    """List the enrolled keys and the open invitations."""
    from ..report.listings import keys_view

    found = ask(requests.ListKeys(), writes=False)
    emit(as_json, found, lambda: keys_view(found))


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `keys` lists it.")], as_json: Json = False
) -> None:
    """Shut a key or an invitation out, at once."""
    ask(requests.Revoke(name))
    say(as_json, {"revoked": name}, f"Revoked {name}.")


def _show_devices(as_json: bool, devices: list[Device]) -> None:
    from ..report.listings import devices_view

    emit(as_json, devices, lambda: devices_view(devices))


@app.command()
def devices(selector: Selector = "all", local: Local = False, as_json: Json = False) -> None:
    """List devices with their state, engines and labels. --json adds the facts that selectors can use."""
    with connected(local) as (client, _):
        _show_devices(as_json, client.devices(selector))


def _change_hold(as_json: bool, change: requests.ChangeHold) -> None:
    _show_devices(as_json, [serde.load(Device, each) for each in ask(change)])


@app.command()
def drain(selector: Selector, reason: Reason = "", as_json: Json = False) -> None:
    """Give devices no new runs. A run under way finishes."""
    _change_hold(as_json, requests.ChangeHold(selector, "drain", reason))


@app.command()
def resume(selector: Selector, as_json: Json = False) -> None:
    """Undo a drain."""
    _change_hold(as_json, requests.ChangeHold(selector, "resume"))


@app.command()
def reserve(
    selector: Selector,
    period: Annotated[str, typer.Option("--for", metavar="TIME", help="For how long.")] = "1h",
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Borrow devices: until the time is up, they run your jobs only."""
    _change_hold(as_json, requests.ChangeHold(selector, "reserve", reason, seconds("--for", period)))


@app.command()
def release(selector: Selector, as_json: Json = False) -> None:
    """End a reservation."""
    _change_hold(as_json, requests.ChangeHold(selector, "release"))


@app.command()
def doctor(
    on: Annotated[
        str | None, typer.Option(metavar="SELECTOR", help="Devices of the fleet. Default: this machine.")
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a zip archive for a bug report.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Check that devices can measure, and measure well. Passing lifts a quarantine."""
    from ..api.doctor import examine
    from ..report.listings import doctor_view

    jobs = []

    def wait(id: str) -> Job:
        jobs.append(follow(client, id))
        if jobs[0].counts.get("cancelled"):  # which says nothing of the devices
            raise KeyboardInterrupt
        return jobs[0]

    with _bundling(bundle, of_this_machine=on is None) as kept, connected(local=on is None) as (client, connection):
        examined = examine(connection, on or "all", wait)
        ok = bool(examined) and all(each.level != "failure" for findings in examined.values() for each in findings)
        document = {"ok": ok, "devices": [{"name": name, "findings": findings} for name, findings in examined.items()]}
        if kept:
            kept.add("findings.json", lambda: document)
            kept.add_devices(client, on or "all", next(iter(jobs), None))
    emit(as_json, document, lambda: doctor_view(examined))
    return 0 if ok else LabError.exit_status


@contextlib.contextmanager
def _bundling(path: Path | None, of_this_machine: bool) -> Iterator["Bundle | None"]:
    """Writes the bundle however the checks end, with the error if they fail."""
    if path is None:
        yield None
        return
    from ..api.bundle import Bundle

    bundle = Bundle()
    try:
        yield bundle
    except Exception as error:
        bundle.note("doctor", error)
        raise
    finally:
        if of_this_machine:
            bundle.add_this_machine(default_home())
        with explaining_writes(path):
            bundle.write(path)
        notify(f"Wrote {path}")


@app.command()
def pin(
    id: Id,
    alias: Annotated[str, typer.Argument(metavar="ALIAS", help="If another job has it, it moves.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the alias away.")] = False,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Give a job an alias. `store gc` spares jobs that have one."""
    from benchfleet_protocol.enrol import check_name

    from ..transport.connection import Need

    with connected(local, id) as (client, connection):
        job = client.job(id).id
        connection.call(requests.Pin(job, check_name(alias), remove), Need.CONTROL)
    say(as_json, {"job": job, "alias": alias}, f"Job {job[:8]} is {'no longer ' if remove else ''}pinned as {alias}.")

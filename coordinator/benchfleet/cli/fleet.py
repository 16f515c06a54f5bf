"""Commands that manage a fleet: its keys and its devices."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..report.listings import devices_view, doctor_view, keys_view
from ..results import Device
from ..results.base import ResultList
from .common import Id, Json, Local, connected, emit, progress_display
from .flags import option, switch

app = typer.Typer()

Selector = Annotated[str, typer.Argument(metavar="SELECTOR", help="Which devices, such as orin-* or class=orin-nx.")]
Reason = Annotated[str, option("TEXT", "Shown to whoever waits for the device.")]


@app.command()
def invite(
    role: Annotated[
        Literal["agent", "viewer", "operator", "admin"] | None, typer.Option(help="What the newcomer may do.")
    ] = None,
    uses: Annotated[int, option("N", "How many may join with it.")] = 1,
    expires: Annotated[str, option("TIME", "How long it is good for.")] = "24h",
    replace: Annotated[str | None, option("AGENT", "Take over this agent's name and labels.")] = None,
    as_json: Json = False,
) -> int:
    """Print an invitation for an agent or a person."""
    with connected() as client:
        invitation = client.invite(role, uses=uses, expires=expires, replace=replace)
    return emit(invitation, as_json, invitation.token)


@app.command()
def login(
    token: Annotated[str | None, typer.Argument(metavar="[TOKEN]", help="From `benchfleet invite`.")] = None,
    token_file: Annotated[
        Path | None, option("FILE", "In place of TOKEN. Default: the variable BENCHFLEET_INVITATION.")
    ] = None,
    name: Annotated[str | None, option("NAME", "Default: USER@HOST.", "--name")] = None,
    printed: Annotated[bool, switch("Print the login for BENCHFLEET_LOGIN, and do not save it.", "--print")] = False,
    as_json: Json = False,
) -> int:
    """Join a fleet as a person. Later commands go to its coordinator."""
    with connected(local=True) as client:  # an earlier login, which may be broken, is not read
        joined = client.login(token, token_file=token_file, name=name, save=not printed)
    text = joined.login or f"Logged in to {joined.address} as {joined.name}, with the role {joined.role}."
    return emit(joined, as_json, text)


@app.command()
def keys(as_json: Json = False) -> int:
    """List the enrolled keys and the open invitations."""
    with connected() as client:
        listed = client.keys()
    return emit(listed, as_json, lambda: keys_view(listed))


@app.command()
def revoke(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `keys` lists it.")], as_json: Json = False
) -> int:
    """Shut a key or an invitation out, at once."""
    with connected() as client:
        return emit(client.revoke(name), as_json, f"Revoked {name}.")


def _emit_devices(devices: ResultList[Device], as_json: bool) -> int:
    return emit(devices, as_json, lambda: devices_view(devices))


@app.command()
def devices(selector: Selector = "all", local: Local = False, as_json: Json = False) -> int:
    """List devices with their state, engines and labels. --json adds the facts that selectors can use."""
    with connected(local) as client:
        return _emit_devices(client.devices(selector), as_json)


@app.command()
def drain(selector: Selector, reason: Reason = "", as_json: Json = False) -> int:
    """Give devices no new runs. A run under way finishes."""
    with connected() as client:
        return _emit_devices(client.drain(selector, reason), as_json)


@app.command()
def resume(selector: Selector, as_json: Json = False) -> int:
    """Undo a drain."""
    with connected() as client:
        return _emit_devices(client.resume(selector), as_json)


@app.command()
def reserve(
    selector: Selector,
    period: Annotated[str, option("TIME", "For how long.", "--for")] = "1h",
    reason: Reason = "",
    as_json: Json = False,
) -> int:
    """Borrow devices: until the time is up, they run your jobs only."""
    with connected() as client:
        return _emit_devices(client.reserve(selector, period, reason), as_json)


@app.command()
def release(selector: Selector, as_json: Json = False) -> int:
    """End a reservation."""
    with connected() as client:
        return _emit_devices(client.release(selector), as_json)


@app.command()
def doctor(
    on: Annotated[str | None, option("SELECTOR", "Devices of the fleet. Default: this machine.")] = None,
    bundle: Annotated[Path | None, option("FILE", "Also write a zip archive for a bug report.")] = None,
    neighbours: Annotated[bool, switch("Also measure what it costs a run to share its host.", "--neighbours")] = False,
    model: Annotated[str | None, option("MODEL", "The ONNX model for that. Default: the demo's.", "--model")] = None,
    margin: Annotated[str | None, option("5%", "The cost that matters. Default: 5%.")] = None,
    pairs: Annotated[int | None, option("N", "The most to run. Default: 40.")] = None,
    as_json: Json = False,
) -> int:
    """Check that devices can measure, and measure well. Passing lifts a quarantine."""
    with connected(local=on is None) as client, progress_display() as on_progress:
        health = client.doctor(
            on, bundle=bundle, neighbours=neighbours, model=model, margin=margin, pairs=pairs, on_progress=on_progress
        )
    return emit(health, as_json, lambda: doctor_view(health))


@app.command("power-cycle")
def power_cycle(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="One with a command under [power].")],
    as_json: Json = False,
) -> int:
    """Run an agent's power command. It gets work again once it is back and `doctor` has passed."""
    with connected() as client:
        return emit(client.power_cycle(agent), as_json, f"Power-cycled {agent}.")


@app.command()
def pin(
    id: Id,
    alias: Annotated[str, typer.Argument(metavar="ALIAS", help="If another job has it, it moves.")],
    remove: Annotated[bool, switch("Take the alias away.", "--remove")] = False,
    local: Local = False,
    as_json: Json = False,
) -> int:
    """Give a job an alias. `store gc` spares jobs that have one."""
    with connected(local) as client:
        pinned = client.pin(id, alias, remove=remove)
    moved = f" Until now that was job {pinned.previous[:8]}." if pinned.previous else ""
    return emit(pinned, as_json, f"Job {pinned.job[:8]} is {'no longer ' if remove else ''}pinned as {alias}.{moved}")

"""The `benchfleet-agent` command."""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol import __version__
from benchfleet_protocol.enrol import enrol, saved_credential
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, require_utf8
from benchfleet_protocol.files import default_home, try_lock, write_private
from benchfleet_protocol.logs import Log, logger

from .config import read_config
from .daemon import Agent


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchfleet-agent", description="Offer this host's devices to a coordinator.")
    parser.add_argument(
        "--join", metavar="TOKEN", help="enrol with an invitation from `benchfleet invite --role agent`"
    )
    parser.add_argument("--home", metavar="DIR", type=Path, help="where agent.toml and the agent's state are")
    parser.add_argument("--name", help="the name to enrol under (default: from agent.toml, else the host's)")
    parser.add_argument("--label", metavar="KEY=VALUE", action="append", default=[], help="a label; it is remembered")
    parser.add_argument("--version", action="version", version=__version__)
    return parser.parse_args()


def _labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if pair.find("=") < 1:
            raise BadInput(f"--label {pair}: expected KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def _make_agent(arguments: argparse.Namespace, home: Path, log: Log) -> Agent:
    folder, config, labels = home / "agent", read_config(home), _labels(arguments.label)
    name = arguments.name or config.name
    memory = folder / "joined.json"
    before: dict[str, Any] = json.loads(memory.read_text()) if memory.exists() else {}
    joined = {**before, "labels": {**before.get("labels", {}), **labels}}

    # A service file may pass the same invitation at every start; only a new one enrols again.
    invitation = arguments.join and hashlib.sha256(arguments.join.encode()).hexdigest()
    if invitation and invitation != joined.get("invitation"):
        _, welcome = enrol(arguments.join, name or platform.node().partition(".")[0], True, folder / "login")
        joined.update(invitation=invitation, name=welcome.name, labels={**welcome.labels, **joined["labels"]})
        log.info("enrolled", name=welcome.name)
    credential = saved_credential(folder / "login")
    if credential is None:
        raise BadInput(
            "this agent has not joined a fleet; pass --join with a token from `benchfleet invite --role agent`"
        )
    if name and name != joined.get("name"):
        log.warning("an agent keeps the name that it enrolled under", name=joined.get("name"), ignored=name)
    if joined != before:
        write_private(memory, json.dumps(joined))
    return Agent(folder, replace(config, labels={**joined["labels"], **config.labels, **labels}), credential, log)


def _serve(arguments: argparse.Namespace, log: Log) -> None:
    require_utf8(sys.argv[1:])
    home = (arguments.home or default_home()).absolute()
    lock = try_lock(home / "agent" / "lock")
    if lock is None:
        raise LabError(f"another agent is running on the home {home}; stop it, or pass another --home")
    with lock:
        agent = _make_agent(arguments, home, log)
        log.info("started", home=str(home), pid=os.getpid(), version=__version__)
        for number in signal.SIGTERM, signal.SIGINT:
            # In a thread, since the handler may interrupt code that holds the locks that `stop` takes.
            signal.signal(number, lambda *_: threading.Thread(target=agent.stop).start())
        agent.run()


def main() -> None:
    arguments, log = _arguments(), logger(sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(arguments, log)
    except (BenchfleetError, OSError) as error:
        log.error("cannot run", reason=str(error))
        sys.exit(getattr(error, "exit_status", LabError.exit_status))

"""The `benchfleet-agent` command."""

import argparse
import contextlib
import hashlib
import json
import math
import os
import platform
import re
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from benchfleet_protocol import __version__
from benchfleet_protocol.enrol import enrol, saved_credential, stored_invitation
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, require_utf8
from benchfleet_protocol.keys import INVITATION
from benchfleet_protocol.util.files import default_home, try_lock, write_private
from benchfleet_protocol.util.logs import Log, logger
from benchfleet_protocol.util.systemd import Notifier
from benchfleet_protocol.util.units import parse_duration

from .config import Config, read_config
from .daemon import Agent


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Hides tokens: argparse repeats what it did not understand, and that may reach a service's log."""
        super().error(re.sub(rf"{INVITATION}[\w-]+", "TOKEN", message))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if seconds := parse_duration(text):
            return seconds
    raise argparse.ArgumentTypeError(f"expected a time such as 90s, 10m or 1h, got {text!r}")


def _arguments() -> argparse.Namespace:
    parser = _Parser(prog="benchfleet-agent", description="Offer this host's devices to a coordinator.")
    token = parser.add_mutually_exclusive_group()
    token.add_argument("--join", metavar="TOKEN", help="enrol with an invitation from `benchfleet invite --role agent`")
    token.add_argument(
        "--token-file",
        metavar="FILE",
        type=Path,
        help="an invitation, read only if the agent has not joined yet (default: the variable BENCHFLEET_INVITATION)",
    )
    parser.add_argument("--home", metavar="DIR", type=Path, help="where agent.toml and the agent's state are")
    parser.add_argument("--name", help="the name to enrol under (default: from agent.toml, else the host's)")
    parser.add_argument("--label", metavar="KEY=VALUE", action="append", default=[], help="a label; it is remembered")
    parser.add_argument(
        "--leave-when-idle",
        metavar="TIME",
        type=_seconds,
        default=math.inf,
        help="for a batch job: leave the fleet and exit after this long without a run",
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser.parse_args()


def _labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if pair.find("=") < 1:
            raise BadInput(f"--label {pair}: expected KEY=VALUE", "invalid_value")
    return dict(pair.split("=", 1) for pair in pairs)


def _within_allotment(config: Config) -> Config:
    """Returns the config with every environment limited to the GPUs that a batch system gave this job."""
    allotted = {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
    environments = {
        name: replace(environment, env=environment.env | allotted) for name, environment in config.environments.items()
    }
    return replace(config, environments=environments)


def _make_agent(arguments: argparse.Namespace, home: Path, log: Log) -> Agent:
    """Returns the agent of this home, after enrolling it if it has a new invitation."""
    folder = home / "agent"
    config = read_config(home)
    labels = _labels(arguments.label)
    name = arguments.name or config.name
    joined_path = folder / "joined.json"
    before: dict[str, Any] = json.loads(joined_path.read_text()) if joined_path.exists() else {}
    joined = {**before, "labels": {**before.get("labels", {}), **labels}}

    # A script may pass the same --join at every start; only a new one enrols again. A stored invitation never does:
    # it is shared by many hosts, and gets renewed for the sake of newcomers.
    has_key = (folder / "login").exists()
    token = arguments.join or (None if has_key else stored_invitation(arguments.token_file))
    invitation = token and hashlib.sha256(token.encode()).hexdigest()
    if token and not (has_key and invitation == joined.get("invitation")):
        _, welcome = enrol(token, name or platform.node().partition(".")[0], True, folder / "login")
        joined.update(invitation=invitation, name=welcome.name, labels={**welcome.labels, **joined["labels"]})
        log.info("enrolled", name=welcome.name)
    credential = saved_credential(folder / "login")
    if credential is None:
        raise BadInput(
            "this agent has not joined a fleet; pass --join with a token from `benchfleet invite --role agent`, "
            "or put that in --token-file or BENCHFLEET_INVITATION",
            "missing_argument",
        )
    if name and name != joined.get("name"):
        log.warning("an agent keeps the name that it enrolled under", name=joined.get("name"), ignored=name)
    if joined != before:
        write_private(joined_path, json.dumps(joined))
    config = replace(config, labels={**joined["labels"], **config.labels, **labels})
    if arguments.leave_when_idle < math.inf:
        config = _within_allotment(config)
    return Agent(folder, config, credential, log, notifier=Notifier.take(), idle_s=arguments.leave_when_idle)


def _serve(arguments: argparse.Namespace, log: Log) -> None:
    require_utf8(sys.argv[1:])
    home = (arguments.home or default_home()).absolute()
    lock = try_lock(home / "agent" / "lock")
    if lock is None:
        raise LabError(f"another agent is running on the home {home}; stop it, or pass another --home", "conflict")
    with lock:
        agent = _make_agent(arguments, home, log)
        log.info("started", home=str(home), pid=os.getpid(), version=__version__)
        for number in signal.SIGTERM, signal.SIGINT:
            # In a thread, since the handler may interrupt code that holds the locks that `stop` takes.
            signal.signal(number, lambda *_: threading.Thread(target=agent.stop).start())
        agent.run()


def main() -> None:
    arguments = _arguments()
    log = logger(sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(arguments, log)
    except (BenchfleetError, OSError) as error:
        log.error("cannot run", reason=str(error))
        sys.exit(getattr(error, "exit_status", LabError.exit_status))

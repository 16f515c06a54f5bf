import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchfleet import BenchfleetError
from benchfleet.api.journals import latest_journal
from benchfleet.cli import run_command
from benchfleet_runner.cuda.driver import is_installed

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
QUICK = {"timing.warmup": "0", "timing.iterations": 3, "options.threads": 1}
QUICK_FLAGS = ["--warmup", "0", "--iterations", "3", "--set", "options.threads=1"]


def needed(variable):
    """What only CI is sure to have: skip without it, but never in CI."""
    if not os.environ.get(variable):
        (pytest.fail if os.environ.get("BENCHFLEET_REQUIRE_ALL") else pytest.skip)(f"{variable} is not set")
    return os.environ[variable]


def start(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [BIN / "benchfleet", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=180)
    finally:
        process.kill()
    return _checked(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), status)


def _checked(done, status):
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert "a bug in benchfleet" not in done.stderr
    return done


def cli_process(*arguments, status=0, **variables):
    """Runs a command in a process of its own, with these environment variables."""
    return finish(start(*arguments, **variables), status)


def cli(*arguments, status=0, **variables):
    """Runs a command in this process, which saves its imports. Environment variables need a process of its own."""
    if variables:
        return cli_process(*arguments, status=status, **variables)
    return _checked(run_cli(*arguments), status)


def run_cli(*arguments):
    words, stdout, stderr = list(map(str, arguments)), io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        return subprocess.CompletedProcess(words, run_command(words), stdout.getvalue(), stderr.getvalue())


@contextlib.contextmanager
def raises(code, kind=BenchfleetError):
    """Expects an error by its code, so that its wording may change."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code, f"{caught.value.code}: {caught.value}"


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def cli_json(*arguments, status=0, **variables):
    return strict_json(cli(*arguments, "--json", status=status, **variables).stdout)


def until(condition, timeout_s=60, every_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting at line {condition.__code__.co_firstlineno}"
        time.sleep(every_s)
    return value


def log_events(path, event):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    entries = (json.loads(line) for line in lines if line.startswith("{"))
    return [entry for entry in entries if event in (None, entry["event"])]


def runner_pid(log, number=1):
    """Waits for an agent's nth runner."""
    return until(lambda: log_events(log, "runner started")[number - 1 :])[0]["pid"]


def process_state(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def alive(pid):
    return process_state(pid) != "Z"


def descendants(pid):
    children = [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def pause(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: process_state(pid) == "T")


def needed_package(name):
    if not is_installed(name):
        (pytest.fail if os.environ.get("BENCHFLEET_REQUIRE_ALL") else pytest.skip)(f"{name} is not installed")


def journal_of(client, run_id):
    """Returns the journal of a run's latest attempt."""
    return latest_journal(client._connection, run_id)

"""A real coordinator with simulated agents, and the bare loops and Dask to hold it against."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import zmq

from benchfleet.store.database import Store
from benchfleet_protocol.keys import new_secret, public_key
from common import BIN, ROOT
from helpers import until
from lab import Lab

AGENTS_PER_PROCESS = 5000  # each takes two descriptors
SECRET = new_secret()
EMPTY_RUN = {"on": "all", "pick": "any", "timing.iterations": 1}


@contextlib.contextmanager
def running(*command: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def write_secrets(folder: Path, count: int) -> list[str]:
    secrets = [new_secret() for _ in range(count)]
    (folder / "secrets").write_text("\n".join(secrets))
    return secrets


@contextlib.contextmanager
def agents(folder: Path, address: str, server_key: str, iterations: int) -> Iterator[list[subprocess.Popen]]:
    """Runs a simulated agent for each secret in the folder, and gives their processes."""
    command = sys.executable, ROOT / "benchmarks/simulated.py", f"tcp://{address}", server_key, folder / "secrets"
    with contextlib.ExitStack() as stack:
        firsts = range(0, len((folder / "secrets").read_text().split()), AGENTS_PER_PROCESS)
        yield [stack.enter_context(running(*command, iterations, first, AGENTS_PER_PROCESS)) for first in firsts]


def connections(pid: int) -> int:
    """Returns about how many peers a process has. This is far cheaper for it than listing thousands of devices."""
    return len(os.listdir(f"/proc/{pid}/fd"))


def wait_until_online(lab: Lab, count: int) -> None:
    until(lambda: connections(lab.server.process.pid) > count, 180, every_s=0.5)
    until(lambda: online(lab) == count, 60, every_s=max(count / 5000, 0.5))


def online(lab: Lab) -> int:
    return sum(device.state != "offline" for device in lab.admin.devices())


def enrol(folder: Path, count: int) -> None:
    with contextlib.closing(Store(folder / "home")) as store, store.transaction():
        for number, secret in enumerate(write_secrets(folder, count)):
            store.rows(
                "INSERT INTO keys (key, name, role, created) VALUES (?, ?, 'agent', 0)",
                public_key(secret),
                f"agent-{number}",
            )


@contextlib.contextmanager
def simulated_fleet(name: str, count: int, iterations: int = 0) -> Iterator[Lab]:
    enrol(folder := Path(name).absolute(), count)
    with Lab(folder) as lab:
        lab.serve(heartbeat=None, lease=None)
        with agents(
            folder, lab.address, public_key((folder / "home/coordinator.key").read_text()), iterations
        ) as lab.simulators:
            wait_until_online(lab, count)
            yield lab


@contextlib.contextmanager
def bare(job: str) -> Iterator[tuple[int, str]]:
    """Runs one of the loops of bare.py, and gives its process id and its address."""
    with running(sys.executable, ROOT / "benchmarks/bare.py", job, SECRET) as process:
        yield process.pid, f"127.0.0.1:{process.stdout.readline().strip()}"


def send_all(address: str, pieces: Iterator[bytes], window: int) -> None:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.curve_serverkey = public_key(SECRET).encode()
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://{address}")
        in_flight = 0
        for piece in pieces:
            if in_flight == window:
                socket.recv()
            socket.send(piece, copy=False)
            in_flight = min(in_flight + 1, window)
        for _ in range(in_flight):
            socket.recv()


@contextlib.contextmanager
def dask(workers: int) -> Iterator[tuple[object, list[int]]]:
    """Runs a Dask cluster on loopback, with no dashboard. Gives its client, and the process id of each worker."""
    from distributed import Client

    quiet = "env", "DASK_LOGGING__DISTRIBUTED=error", BIN / "dask"
    shared = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "dask.json",
    )
    with contextlib.ExitStack() as stack:
        Path("dask.json").unlink(missing_ok=True)
        stack.enter_context(running(*quiet, "scheduler", "--port", 0, *shared))
        until(lambda: Path("dask.json").exists())
        started = [
            stack.enter_context(running(*quiet, "worker", "--no-nanny", "--nthreads", 1, *shared))
            for _ in range(workers)
        ]
        client = stack.enter_context(Client(scheduler_file="dask.json", timeout=120))
        client.wait_for_workers(workers, timeout=300)
        yield client, [worker.pid for worker in started]

"""A fleet of real processes on loopback, and a relay that stands for a poor link."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time

import benchfleet
from benchfleet_agent import cpus
from benchfleet_protocol.keys import INVITATION, Credential, new_secret, public_key
from benchfleet_protocol.requests import CheckStore, Invite
from helpers import BIN, log_events, process_state, runner_pid, until

# Makes an agent's nth runners stop themselves as they start.
HOLD = """
import os, signal, sys
if "run" in sys.argv:
    with open(__file__ + ".launches", "ab") as launches:
        launches.write(b".")
        number = launches.tell()
    if number in {holds}:
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def two_cpus():
    """Returns two of this machine's CPUs, on different physical cores."""
    if len(cores := cpus.physical_cores(cpus.allowed())) < 2:
        cores = [{cpu} for cpu in sorted(cpus.allowed())]
    return [min(core) for core in cores[:2]]


def cpu_sets():
    """Returns the line of agent.toml that offers `cpu:0` and `cpu:1`."""
    return f"cpu_sets = {[str(cpu) for cpu in two_cpus()]}\n"


class Daemon:
    """A coordinator or an agent in a process of its own, with its home and its log."""

    def __init__(self, home, command, **variables):
        self.home, self.command = home, command
        self.log = home.with_suffix(".log")
        self.process = None
        self.variables = {"BENCHFLEET_HOME": str(home), "BENCHFLEET_LOCK_DIR": f"{home}.locks", **variables}
        home.mkdir(exist_ok=True)

    def start(self, ready=None):
        """Starts the process, and waits until it logs the event `ready`."""
        before = len(self.events(ready))
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stderr=log, env={**os.environ, **self.variables})
        if ready:
            until(lambda: self.events(ready)[before:] or self.process.poll() is not None)
            assert self.process.poll() is None, self.log.read_text()
        return self

    def events(self, name=None):
        return log_events(self.log, name)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0

    def held_runner(self, number=1):
        """Waits for one of the agent's `holds`, whose run is then under way until a test sends SIGCONT."""
        pid = runner_pid(self.log, number)
        until(lambda: process_state(pid) == "T")
        return pid


class Lab(contextlib.ExitStack):
    """A coordinator, its agents and its users. All their processes end with it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.daemons = []
        self.callback(self._kill_all)

    def _kill_all(self):
        for daemon in self.daemons:
            if daemon.process and daemon.process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    if daemon is getattr(self, "server", None):  # it has a folder to remove
                        daemon.process.send_signal(signal.SIGCONT)
                        daemon.process.terminate()
                        daemon.process.wait(5)
                daemon.kill()

    def serve(self, lease="30s", settings="", heartbeat="400ms"):
        """Starts the coordinator, and returns its admin's client."""
        self.server = Daemon(self.folder / "home", [BIN / "benchfleet", "serve", "--listen", "127.0.0.1:0"])
        self.daemons.append(self.server)
        times = [f'{key} = "{value}"\n' for key, value in (("heartbeat", heartbeat), ("lease", lease)) if value]
        (self.server.home / "coordinator.toml").write_text("".join(times) + settings)
        self.address = self.server.start("serving").events("serving")[0]["address"]
        self.server.command[-1] = self.address
        self.admin = self.enter_context(benchfleet.connect(self.server.home))
        return self.admin

    def ask(self, request):
        """Sends a request as the admin, and returns the reply's JSON."""
        return self.admin._connection.call(request)

    def invite(self, role, relay=None, replace=None, seconds=600):
        secret = new_secret()
        server = self.ask(Invite(public_key(secret), role, 1, seconds, replace))
        return Credential(relay.address if relay else server["address"], server["server_key"], secret).token(INVITATION)

    def agent(
        self,
        name,
        *flags,
        config="",
        holds=(),
        relay=None,
        token=None,
        ready="connected",
        program=BIN / "benchfleet-agent",
        **variables,
    ):
        """Starts an agent. Its runners with the numbers in `holds` stop themselves, for `held_runner`."""
        command = [program, "--join", token or self.invite("agent", relay), "--name", name, *flags]
        self.daemons.append(agent := Daemon(self.folder / name, command, **variables))
        (agent.home / "agent.toml").write_text(config)
        if holds:
            (agent.home / "sitecustomize.py").write_text(HOLD.format(holds=list(holds)))
            agent.variables["PYTHONPATH"] = str(agent.home)
        return agent.start(ready)

    def person(self, name, role):
        """Enrols a person, and returns their client."""
        from benchfleet_protocol.enrol import enrol

        enrol(self.invite(role), name, False, self.folder / name / "login")
        return self.enter_context(benchfleet.connect(self.folder / name))

    def relay(self):
        return self.enter_context(contextlib.closing(Relay(self.address)))

    def state(self, name):
        return self.admin.devices(name)[0].state

    def assert_sound(self):
        """Checks that the store is consistent, and that every agent has delivered all that it had."""
        until(lambda: not list(self.folder.glob("*/agent/spool/*")))
        assert self.ask(CheckStore())["problems"] == []
        for daemon in self.daemons:
            assert "Traceback" not in daemon.log.read_text(), daemon.log.read_text()


class Relay:
    """Forwards TCP. `passed` counts bytes "up" to the coordinator and "down"; at `limit` a direction stalls."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.passed = {"up": 0, "down": 0}
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        """Ends any cut, stall or rate limit."""
        self.limit = {"up": float("inf"), "down": float("inf")}
        self.bytes_per_s = None
        self._refusing = False

    def stall(self):
        self.limit = {"up": 0, "down": 0}

    def stalled(self, direction):
        return self.passed[direction] >= self.limit[direction]

    def cut(self):
        """Closes every connection, and refuses new ones until `mend`."""
        self._refusing = True
        for connection in list(self._sockets):
            self._drop(connection)

    def close(self):
        self._drop(self._listener)
        self.cut()

    def _drop(self, connection):
        self._sockets.discard(connection)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._join(self._listener.accept()[0], socket.socket())

    def _join(self, near, far):
        self._sockets.update([near, far])
        with contextlib.suppress(OSError):  # a cut may close them at any moment
            if not self._refusing:
                far.connect(self._target)
                for source, sink, direction in (near, far, "up"), (far, near, "down"):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink, direction), daemon=True).start()
                return
        self._drop(near)
        self._drop(far)

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14 if self.bytes_per_s else 1 << 18):
                while self.stalled(direction) and source in self._sockets:
                    time.sleep(0.01)
                if rate := self.bytes_per_s:
                    time.sleep(len(data) / rate)
                sink.sendall(data)
                self.passed[direction] += len(data)
        self._drop(source)
        self._drop(sink)

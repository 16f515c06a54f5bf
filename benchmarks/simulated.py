"""Many agents in one process. Each has its own key, connection and state machine, and runs nothing.

    python simulated.py ADDRESS SERVER_KEY SECRETS_FILE ITERATIONS FIRST COUNT

With 0 iterations they only keep their heartbeat. Otherwise each assignment gets a journal with so long a trace.
"""

import contextlib
import hashlib
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import zmq

from benchfleet_agent.state_machine import AgentStateMachine, Start
from benchfleet_protocol import journal, messages, serde
from benchfleet_protocol.keys import public_key
from benchfleet_protocol.messages import (
    Assignments,
    Capabilities,
    CommitUpload,
    DeviceCapabilities,
    Put,
    Refused,
    Status,
    UploadAck,
)
from benchfleet_protocol.transfer import SMALL
from benchfleet_protocol.util.files import new_id

FACTS = {"os": "Simulated Linux", "kernel": "6.1.0", "arch": "aarch64", "cpu": "Cortex-A78AE", "cores": "8"}
CAPABILITIES = Capabilities(
    [DeviceCapabilities("cpu", {"onnxruntime": {"default": "0"}}, FACTS)], {"class": "simulated"}
)
SPIKE_MS = 50
EVENTS, POLLIN, POLLOUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)  # pyzmq's own are slow to combine


def records(assignment: messages.Assignment, iterations: int) -> bytes:
    """Returns a journal whose iterations take about 1 ms, but for one spike."""
    first = {"format": journal.FORMAT, "attempt": assignment.attempt, "device": assignment.device, "conditions": FACTS}
    durations = np.random.randint(950_000, 1_050_000, iterations)
    durations[np.random.randint(iterations)] = SPIKE_MS * 10**6
    trace = {"kind": "trace", "phases": ["compute"], "rows": iterations, "warmup": False, "gap": [0, 0]}
    return (
        journal.encode({"kind": "attempt", "task": serde.dump(assignment.task), **first})
        + journal.encode(trace, np.concatenate([np.cumsum(durations) - durations, durations]).astype("<i8").tobytes())
        + journal.encode({"kind": "outcome", "error": None, "rebooted": False})
    )


class Agent:
    def __init__(self, context: zmq.Context, address: str, server_key: str, secret: str, iterations: int) -> None:
        self.socket = socket = context.socket(zmq.DEALER)
        socket.curve_serverkey, socket.curve_secretkey = server_key.encode(), secret.encode()
        socket.curve_publickey, socket.immediate = public_key(secret).encode(), True
        socket.reconnect_ivl, socket.reconnect_ivl_max = 1000, 8000
        socket.connect(address)
        self.machine = AgentStateMachine(new_id(), "simulated", CAPABILITIES, [])
        self._iterations = iterations
        self._attempt = ""
        self._connected = False

    def _send(self, message: messages.Message) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send(messages.encode(message, 1), zmq.DONTWAIT)

    def act(self, actions: list) -> None:
        for action in actions:
            if isinstance(action, Status):
                self._send(action)
            elif isinstance(action, Start):
                self._attempt = action.order.attempt
                data = records(action.order, self._iterations)
                commit = CommitUpload("journal", self._attempt, len(data), hashlib.sha256(data).hexdigest())
                if len(data) > SMALL:
                    self._send(Put("journal", self._attempt, 0, data))
                self._send(commit if len(data) > SMALL else replace(commit, data=data))

    def beat(self) -> None:
        self._send(self.machine._status(time.monotonic()))

    def take_turn(self) -> None:
        """Reads what has come, and sends a status if the connection is new or a heartbeat is due."""
        events, now = self.socket.getsockopt(EVENTS), time.monotonic()
        was_connected, self._connected = self._connected, bool(events & POLLOUT)
        if events & POLLIN:
            self.listen()
        if self._connected and not was_connected:
            self.act(self.machine.connected(now))
        elif self._connected and now + 1 >= self.machine.next_heartbeat:
            self.beat()

    def listen(self) -> None:
        while self.socket.getsockopt(EVENTS) & POLLIN:
            message, now = messages.decode(self.socket.recv())[0], time.monotonic()
            if isinstance(message, Assignments):
                self.act(self.machine.ordered(message, now))
            elif isinstance(message, Refused):
                self.machine.not_known(now)
            elif isinstance(message, UploadAck) and message.committed:
                self.act(self.machine.delivered(self._attempt, now))


def main(address: str, server_key: str, secrets: str, iterations: str, first: str, count: str) -> None:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 20_000)
    own = Path(secrets).read_text().split()[int(first) :][: int(count)]
    agents = []
    for secret in own:  # a lab's hosts are not all switched on in one second
        agents.append(Agent(context, address, server_key, secret, int(iterations)))
        time.sleep(0.002)
    poller, by_socket = zmq.Poller(), {agent.socket: agent for agent in agents}
    for agent in agents if int(iterations) else []:  # polling thousands would take a core
        poller.register(agent.socket, zmq.POLLIN)
    due = time.monotonic()
    while True:
        for agent in agents:  # each gets a turn every 2 s, the shortest heartbeat
            due = max(due + 2 / len(agents), time.monotonic() - 0.1)
            while (left := due - time.monotonic()) > 0.02:
                for socket, _ in poller.poll(1000 * left) if poller.sockets else time.sleep(left) or []:
                    by_socket[socket].listen()
            agent.take_turn()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One outgoing connection to the coordinator.

ZeroMQ hides failure: sends to a dead or refusing peer succeed. A Link watches its socket's monitor and raises the
cause instead. It never reconnects; its owner makes a new one and repeats what went unanswered.
"""

import math
import secrets
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import zmq

from . import messages
from .errors import AccessRefused, LabError, Unreachable
from .keys import Credential, public_key
from .messages import MAX_MESSAGE, Message, Refused

M = TypeVar("M", bound=Message)

MAX_FRAME = MAX_MESSAGE + 64  # CURVE's overhead counts
CONNECT_S = 8.0
ANSWER_S = 20.0


class Link:
    """A connection that sends requests and matches replies to them. It is for one thread."""

    def __init__(
        self,
        credential: Credential,
        abandoned: Callable[[], bool] = lambda: False,
        context: "zmq.Context[zmq.Socket[bytes]] | None" = None,
    ) -> None:
        """Connects. Any wait ends in `Unreachable` soon after `abandoned()` turns true."""
        self.where = credential.address.removeprefix("tcp://")
        self._abandoned = abandoned
        self._ref = 0
        self.answered = False
        self._reached = self._ready = False
        socket: zmq.Socket[bytes] = (context or zmq.Context.instance()).socket(zmq.DEALER)
        self._socket = socket
        socket.routing_id = secrets.token_hex(16).encode()  # automatic ids count upward, so others could claim them
        socket.linger = 0
        socket.reconnect_ivl = -1
        socket.maxmsgsize = MAX_FRAME
        socket.ipv6 = "[" in credential.address
        if credential.server_key:
            socket.curve_serverkey = credential.server_key.encode()
            socket.curve_secretkey = credential.secret.encode()
            socket.curve_publickey = public_key(credential.secret).encode()
        self._monitor = socket.get_monitor_socket(addr=f"inproc://monitor-{secrets.token_hex(8)}")
        try:
            self._connect(credential.address)
        except BaseException:
            self.close()
            raise

    def _connect(self, address: str) -> None:
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            raise Unreachable(f"cannot connect to {self.where}: {error.strerror}") from None
        deadline = time.monotonic() + CONNECT_S
        while not self._ready:
            if self._monitor.poll(100):
                self._note_event()
            elif time.monotonic() > deadline or self._abandoned():
                raise Unreachable(f"no answer from {self.where}; check the address, the network and any firewall")

    def _note_event(self) -> None:
        event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)  # pyzmq's parser imports asyncio
        if event == zmq.EVENT_CONNECTED:
            self._reached = True
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._ready = True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise AccessRefused(f"the coordinator at {self.where} refused this key; ask its admin for a new invitation")
        elif event == zmq.EVENT_CONNECT_DELAYED:
            pass
        elif self._ready:
            raise Unreachable(f"the connection to the coordinator at {self.where} was lost")
        elif self._reached:
            raise Unreachable(
                f"the handshake with {self.where} failed: wrong server key, or the link broke; "
                "if the coordinator was set up anew, ask for a new invitation"
            )
        else:
            raise Unreachable(f"nothing is listening at {self.where}; is `benchfleet serve` running there?")

    def close(self, linger_ms: int = 0) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()  # first, or the context's I/O thread can freeze
            self._monitor.close(0)
            self._socket.close(linger_ms)

    def send(self, message: Message) -> int:
        """Sends a message, and returns the `ref` that its reply will carry."""
        self._ref += 1
        data = messages.encode(message, self._ref)
        if len(data) > MAX_MESSAGE:
            raise LabError(f"a {message.wire_name} message is past the limit of 1 MiB", "too_large")
        try:
            self._socket.send(data, zmq.DONTWAIT, copy=False)
        except zmq.Again:
            raise Unreachable(f"the connection to the coordinator at {self.where} was lost") from None
        return self._ref

    def receive(self, timeout_s: float, wake: int | None = None) -> tuple[Message, int] | None:
        """Returns the next message and its `ref`, or None after the timeout or once descriptor `wake` is readable."""
        poller = zmq.Poller()
        for source in (self._socket, self._monitor) if wake is None else (self._socket, self._monitor, wake):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(math.ceil(max(timeout_s, 0) * 1000)))
        if self._socket in ready:
            try:
                return messages.decode(self._socket.recv())
            except messages.Undecodable as error:
                raise LabError(f"the coordinator's answer cannot be read: {error}") from None
        if self._monitor in ready:
            self._note_event()
        return None

    def answer(self, ref: int, kind: type[M], timeout_s: float = ANSWER_S) -> M:
        """Waits for the reply to a request, skipping late replies to earlier ones. A refusal is raised."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not self._abandoned():
            message, reply_ref = self.receive(0.2) or (None, None)
            if reply_ref == ref:
                self.answered = True
                if isinstance(message, kind):
                    return message
                raise message.error() if isinstance(message, Refused) else LabError(f"unexpected answer {message}")
        raise Unreachable(f"the coordinator at {self.where} did not answer within {timeout_s:.0f} s")

    def call(self, message: Message, kind: type[M], timeout_s: float = ANSWER_S) -> M:
        """Sends a request and waits for its reply."""
        return self.answer(self.send(message), kind, timeout_s)

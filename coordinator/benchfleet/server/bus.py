"""The coordinator's sockets: a ROUTER over ipc:// for the home's owner, and one over TCP, with CURVE, for the rest."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import zmq
from zmq.utils import z85

from benchfleet_protocol import messages
from benchfleet_protocol.errors import LabError
from benchfleet_protocol.link import MAX_FRAME
from benchfleet_protocol.messages import Message, Refused
from benchfleet_protocol.util.mailbox import Mailbox

TICK_S = 0.1
HANDSHAKES_PER_TURN = 256
_NOW, _FIRST_FRAME = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)  # pyzmq's own flags are slow to combine


class Route(NamedTuple):
    """One connection. `key` is the peer's public key, proven by the handshake; None over ipc://."""

    id: bytes
    key: str | None


class Bus:
    """The sockets, and the loop that reads and writes them."""

    def __init__(self, endpoint: str) -> None:
        self._context = zmq.Context()  # its own, because a context has one ZAP handler
        self._outbox: Mailbox[tuple[Route, bytes] | None] = Mailbox()
        self._stopping = False
        self._thread = 0  # the id of the thread that serves
        self._owner = self._router()
        self._owner.bind(endpoint)
        self._tcp: zmq.Socket[bytes] | None = None
        self._zap: zmq.Socket[bytes] | None = None

    def _router(self) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        socket.linger = 0
        socket.router_mandatory = True
        socket.maxmsgsize = MAX_FRAME
        socket.rcvhwm = 64
        return socket

    def listen(self, address: str, secret: str) -> int:
        """Opens the TCP socket, and returns its port."""
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")  # first: without a handler CURVE admits any key
        self._tcp = tcp = self._router()
        tcp.curve_secretkey = secret.encode()
        tcp.curve_server = True
        tcp.zap_domain = b"benchfleet"
        tcp.backlog = 4096
        tcp.ipv6 = "[" in address
        # This frees the descriptors of vanished peers. ZMTP heartbeats would too, but libzmq searches all its timers
        # to cancel one, which takes most of a core with thousands of peers.
        tcp.tcp_keepalive, tcp.tcp_keepalive_idle, tcp.tcp_keepalive_intvl, tcp.tcp_keepalive_cnt = 1, 90, 30, 4
        try:
            tcp.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise LabError(
                f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}; choose another with `listen`"
            ) from None
        return int(tcp.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, route: Route, message: Message, ref: int = 0) -> None:
        """Queues a message for the loop to send. Safe from any thread."""
        self._outbox.put((route, messages.encode(message, ref)), ring=threading.get_ident() != self._thread)

    def stop(self) -> None:
        self._stopping = True
        self._outbox.put(None)

    def serve(
        self,
        admits: Callable[[str], bool],
        receive: Callable[[Route, Message, int], None],
        unreachable: Callable[[Route], None],
        tick: Callable[[], None],
    ) -> None:
        """Runs the loop until `stop`.

        It asks `admits` about each key that connects, gives each message to `receive`, tells `unreachable` of a
        connection that has closed, and calls `tick` every `TICK_S`.
        """
        self._thread = threading.get_ident()
        poller = zmq.Poller()
        next_tick = 0.0
        for source in self._owner, self._tcp, self._zap, self._outbox.fileno():
            if source is not None:
                poller.register(source, zmq.POLLIN)
        while not self._stopping:
            ready = dict(poller.poll(int(max(next_tick - time.monotonic(), 0) * 1000) + 1))
            if time.monotonic() >= next_tick:
                tick()
                next_tick = time.monotonic() + TICK_S
            if self._zap in ready:
                self._authenticate(admits)
            for socket in self._owner, self._tcp:
                if socket is not None and socket in ready:
                    self._read(socket, receive)
            for route, data in filter(None, self._outbox.drain(rung=self._outbox.fileno() in ready)):
                self._write(route, data, unreachable)

    def _authenticate(self, admits: Callable[[str], bool]) -> None:
        """Answers the waiting handshakes. They go before messages, or a fleet that returns at once would time out."""
        assert self._zap
        for _turn in range(HANDSHAKES_PER_TURN):
            try:
                version, request, _, _, _, mechanism, *credentials = self._zap.recv_multipart(_NOW)
            except zmq.Again:
                return
            key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            status = b"200" if key and admits(key.decode()) else b"400"
            self._zap.send_multipart([version, request, status, b"", key, b""])

    def _read(self, socket: "zmq.Socket[bytes]", receive: Callable[[Route, Message, int], None]) -> None:
        for _ in range(64):  # then the other sockets get a turn
            try:
                frames = [socket.recv(_NOW, copy=False)]
            except zmq.Again:
                return
            while frames[-1].more:
                frames.append(socket.recv(copy=False))
            if len(frames) > 1:
                route = Route(frames[0].bytes, str(frames[1].get("User-Id")) if socket is self._tcp else None)
                self._decode(route, frames[1:], receive)

    def _decode(self, route: Route, frames: list[zmq.Frame], receive: Callable[[Route, Message, int], None]) -> None:
        try:
            if len(frames) != 1:
                raise messages.Undecodable("a message has one frame")
            message, ref = messages.decode(frames[0].buffer)
        except messages.Undecodable as error:
            self.send(route, Refused(error.code, str(error)), error.ref)
        except Exception as error:  # whatever one peer's bytes do to the decoder, the others are still served
            self.send(route, Refused("malformed", f"the message cannot be read: {type(error).__name__}"))
        else:
            receive(route, message, ref)

    def _write(self, route: Route, data: bytes, unreachable: Callable[[Route], None]) -> None:
        socket = self._tcp if route.key and self._tcp else self._owner
        try:
            socket.send(route.id, _FIRST_FRAME)
            socket.send(data, _NOW, copy=False)
        except zmq.Again:
            pass  # a peer that does not read will ask again
        except zmq.ZMQError:
            unreachable(route)

    def close(self) -> None:
        self._context.destroy(0)
        self._outbox.close()

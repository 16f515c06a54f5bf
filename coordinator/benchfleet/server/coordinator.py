"""Puts a coordinator together, and takes each message from the bus to the part that handles it."""

import contextlib
import socket
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError
from benchfleet_protocol.keys import Credential, new_secret, public_key
from benchfleet_protocol.messages import LOCAL, CommitUpload, Enrol, Get, Message, Ping, Put, Refused, Status, Welcome
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import write_private
from benchfleet_protocol.util.logs import Log

from ..store import keys
from ..store.database import INDEX, Store, error_code, explain, is_corrupt, to_json
from . import access
from .bus import Bus, Route
from .config import KEY_FILE, read_settings
from .handlers import RequestHandler
from .ingest.ingester import ResultIngester
from .ingest.pool import WorkerPool
from .ingest.transfers import Transfers
from .ingest.worker_process import WorkerProcess
from .power import PowerControl
from .scheduling.durable import DurableScheduler
from .services import Services

DEFAULT_PORT = 7733
REQUESTS_PER_PEER = 64


class Coordinator:
    """The coordinator of one home. With `fleet` it serves enrolled agents, and otherwise only a command's own."""

    def __init__(self, home: Path, log: Log, interpreter: WorkerProcess, fleet: bool = False) -> None:
        self._log = log
        self._fleet = fleet
        self._owner = access.home_owner()
        settings = read_settings(home)
        with contextlib.ExitStack() as stack:
            self.store = stack.enter_context(contextlib.closing(Store(home)))
            if fleet:
                stack.callback(self._save_deleted_index)
            # A socket's path must be short, and whoever can reach this one is admin.
            parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
            self.endpoint = f"ipc://{stack.enter_context(scratch.folder(Path(parent)))}/bus"
            self._bus = bus = stack.enter_context(contextlib.closing(Bus(self.endpoint)))
            try:
                self._durable = DurableScheduler(
                    self.store, settings, fleet, lambda send: bus.send(cast(Route, send.route), send.message), log
                )
            except sqlite3.Error as error:
                raise LabError(f"cannot open the store in {home}: {explain(error)}", error_code(error)) from None
            self._durable.start()
            workers = WorkerPool(interpreter, settings.interpret_timeout_s, log)
            ingester = ResultIngester(self.store, self._durable, workers, log)
            self._transfers = stack.enter_context(contextlib.closing(Transfers(self.store, settings, ingester)))
            self._threads = stack.enter_context(ThreadPoolExecutor(64))
            stack.callback(workers.close)  # before the threads are waited for, which may be waiting for these two
            stack.callback(self._durable.close)
            power = stack.enter_context(contextlib.closing(PowerControl(self._durable, settings, home.absolute(), log)))
            self._services = Services(self.store, self._durable, self._transfers, ingester, power)
            self._handler = RequestHandler(self._services)
            if fleet:
                stack.callback((stop := threading.Event()).set)
                self._threads.submit(self._handler.maintenance.keep_tidy, stop, log)
            self._resources = stack.pop_all()
        self._pending: dict[Route, int] = {}  # how many requests each peer has under way
        self._callers: dict[str, access.Caller] = {}  # by key
        self._callers_at_write = 0
        self._counting = threading.Lock()

    def listen(self, listen: str, advertise: str | None) -> str:
        """Opens the TCP port. Returns the address that invitations will give."""
        host, port = split_address(listen, DEFAULT_PORT)
        key_file = self.store.home / KEY_FILE
        if not key_file.exists():
            write_private(key_file, new_secret())
        secret = key_file.read_text().strip()
        everywhere = host in ("", "*", "0.0.0.0", "[::]")
        try:
            interface = (host or "*") if everywhere or host.startswith("[") else socket.gethostbyname(host)
        except OSError as error:
            raise BadInput(f"`listen` {listen}: {error.strerror}", "invalid_value") from None
        port = self._bus.listen(f"{interface}:{port or '*'}", secret)
        if advertise:
            host, port = split_address(advertise, port)
        elif everywhere:
            host = socket.gethostname()
        self._services.public = Credential(f"tcp://{host}:{port}", public_key(secret))
        return f"{host}:{port}"

    def serve(self, alive: Callable[[], object] = lambda: None) -> None:
        """Runs the bus loop until `stop`, and calls `alive` from it several times a second."""

        def tick() -> None:
            self._tick()
            alive()

        if self._fleet:
            self._services.power.start()
        self._bus.serve(self._admits, self._receive, self._unreachable, tick)

    def stop(self) -> None:
        """Makes `serve` return. Safe in a signal handler."""
        self._bus.stop()

    def close(self) -> None:
        self._resources.close()

    def _save_deleted_index(self) -> None:
        if self.store.is_deleted():
            raise LabError(f"{INDEX} was deleted from {self.store.home}. {self.store.write_back()}", "damaged")

    def _admits(self, key: str) -> bool:
        try:
            admitted = keys.admits(self.store, key, time.time())
        except sqlite3.Error as error:
            self._log.error("cannot read the keys", reason=explain(error))
            return False
        if not admitted:
            self._log.warning("key refused", key=key)
        return admitted

    def _tick(self) -> None:
        self._durable.check_failure()
        if self._fleet and self.store.is_deleted():
            self.stop()
        if not self._durable.stalled:  # agents get no replies meanwhile, so their silence is no fault of theirs
            self._durable.apply(lambda scheduler, now: scheduler.tick(now))

    def _unreachable(self, route: Route) -> None:
        self._durable.apply(lambda scheduler, _: scheduler.unreachable(route))

    def _receive(self, route: Route, message: Message, ref: int) -> None:
        try:
            if isinstance(message, Enrol) and (invitation := route.key):
                return self._reply_later(self._threads, route, ref, lambda: self._enrol(invitation, message))
            caller = self._identify(route.key) if route.key else self._owner
            access.authorise(caller, message)
        except (BenchfleetError, sqlite3.Error) as error:
            return self._bus.send(route, self._refusal(error), ref)
        transfers = self._transfers
        match message:
            case Status():
                name = self._embedded_name(message) if caller.owner else caller.name
                self._durable.apply(lambda scheduler, now: scheduler.status(name, route, message, now, caller.owner))
            case Ping():
                self._bus.send(route, Welcome(caller.name, cast(Any, caller.role)), ref)
            case Put():
                self._reply_later(transfers.thread_for(message.id), route, ref, lambda: transfers.put(caller, message))
            case CommitUpload():
                self._reply_later(
                    transfers.thread_for(message.id), route, ref, lambda: transfers.commit(caller, message)
                )
            case Get():
                self._reply_later(transfers.thread_for(message.id), route, ref, lambda: transfers.get(caller, message))
            case _:
                self._reply_later(
                    self._threads,
                    route,
                    ref,
                    lambda: transfers.large_replies.reply(to_json(self._handler.handle(caller, message)) or "null"),
                )

    def _identify(self, key: str) -> access.Caller:
        """Returns a key's holder. Keys change only by a direct write, so the cache holds until the next one."""
        if self._callers_at_write != (writes := self._durable.writes):
            self._callers_at_write = writes
            self._callers = {}
        if key not in self._callers:
            self._callers[key] = access.identify(self.store, key)
        return self._callers[key]

    def _embedded_name(self, status: Status) -> str:
        """Returns the name that an embedded agent asks for, unless an enrolled key has it."""
        return LOCAL if keys.is_taken(self.store, status.name) else status.name

    def _enrol(self, invitation: str, request: Enrol) -> Welcome:
        welcome = self._durable.write(
            lambda: keys.enrol(self.store, invitation, request, self._owner.name, time.time())
        )
        self._log.info("enrolled", name=welcome.name, role=welcome.role)
        return welcome

    def _reply_later(self, threads: Executor, route: Route, ref: int, work: Callable[[], Any]) -> None:
        """Runs `work` in a thread, and replies with what it returns: a message, or the future of one."""
        if self._count(route, +1) > REQUESTS_PER_PEER:
            self._count(route, -1)
            return self._bus.send(route, Refused("lab", "too many requests at once"), ref)

        def reply(done: "Future[Any]") -> None:
            error = LabError("the coordinator is shutting down") if done.cancelled() else done.exception()
            if error is None and isinstance(done.result(), Future):
                return cast("Future[Any]", done.result()).add_done_callback(reply)
            self._count(route, -1)
            self._bus.send(route, self._refusal(error) if error else done.result(), ref)

        threads.submit(work).add_done_callback(reply)

    def _count(self, route: Route, change: int) -> int:
        """Changes a peer's count of requests under way, and returns it."""
        with self._counting:
            if count := self._pending.pop(route, 0) + change:
                self._pending[route] = count
            return count

    def _refusal(self, error: BaseException) -> Refused:
        if isinstance(error, BenchfleetError):
            return Refused.because(type(error)(str(error)[:4000].encode(errors="replace").decode(), error.code))
        expected = isinstance(error, OSError | sqlite3.OperationalError) or is_corrupt(error)
        self._log.error("request failed", reason=str(error), exc_info=None if expected else error)
        return Refused(
            "lab", f"on the coordinator: {explain(error) if expected else repr(error)}"[:1000], error_code(error)
        )


def split_address(address: str, default_port: int) -> tuple[str, int]:
    """Splits HOST[:PORT], where HOST may be an IPv6 address in brackets."""
    host, colon, port = address.removeprefix("tcp://").rpartition(":")
    if not colon or port.endswith("]"):
        return address, default_port
    if not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"{address}: expected HOST:PORT", "invalid_value")
    return host, int(port)

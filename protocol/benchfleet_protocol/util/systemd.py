"""Readiness and the watchdog, as in sd_notify(3). Without systemd, all of it does nothing."""

import contextlib
import math
import os
import socket
import time


class Notifier:
    """Tells systemd how this daemon is doing."""

    def __init__(self, address: str = "", watchdog_s: float = math.inf) -> None:
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._every_s = watchdog_s / 4
        self._fed = -math.inf

    @staticmethod
    def take() -> "Notifier":
        """Takes systemd's variables out of the environment, so that no child speaks for this process."""
        address, period, pid = (os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"))
        watched = period.isdecimal() and int(period) > 0 and pid in ("", str(os.getpid()))
        return Notifier(address, int(period) / 1e6 if watched else math.inf)

    def starting(self, seconds: float) -> None:
        """Asks systemd to allow the start this much more time."""
        self._send(f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")

    def ready(self) -> None:
        self._send("READY=1")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def feed(self) -> float:
        """Feeds the watchdog, and returns how soon to call again. Call it from the loop that is to be watched."""
        if self._every_s == math.inf:
            return math.inf
        if (now := time.monotonic()) >= self._fed + self._every_s:
            self._fed = now
            self._send("WATCHDOG=1")
        return self._fed + self._every_s - now

    def _send(self, state: str) -> None:
        if self._address:  # a busy or absent systemd must not hold up the loop
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

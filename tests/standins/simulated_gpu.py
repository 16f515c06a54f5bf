"""A stand-in for a GPU and its driver.

Time is virtual. Work starts when its stream, the events that it waits for and its engine (copy in, compute or copy out)
allow. Two accesses to a buffer that no stream, event or host wait puts in order are a race, and fail.
"""

import os

import numpy as np

CALL_NS = int(os.environ.get("STANDIN_CALL_NS", 1000))  # of host time, for each call


def count_call():
    """Adds a byte to the file STANDIN_CALLS, for each call of the driver or of a TensorRT context."""
    if path := os.environ.get("STANDIN_CALLS"):
        with open(path, "ab") as file:
            file.write(b".")


class Race(AssertionError):
    pass


class Point:
    """A moment in a stream: its time, and how many operations of each stream are known to precede it."""

    def __init__(self, ns=0, seen=()):
        self.ns, self.seen = ns, dict(seen)

    def join(self, other):
        self.ns = max(self.ns, other.ns)
        for stream, count in other.seen.items():
            self.seen[stream] = max(count, self.seen.get(stream, 0))

    def follows(self, stream, count):
        return self.seen.get(stream, 0) >= count


class Event:
    def __init__(self, spin):
        self.spin, self.point = spin, None


class Gpu:
    name, version = "simulated", "0"

    def __init__(self, h2d_ms=0.01, d2h_ms=0.01):
        self.host, self.streams, self.memory = Point(), {}, {}
        self.copy_ms = {"h2d": h2d_ms, "d2h": d2h_ms}
        self.waits, self.launches = set(), 0
        self._engines = dict.fromkeys(("h2d", "compute", "d2h"), 0)
        self._accesses, self._arriving, self._captured = {}, [], None

    # The host's clock, in place of the module `time`

    def perf_counter_ns(self):
        return self.host.ns

    def sleep(self, seconds):
        self.host.ns += round(seconds * 1e9)

    # What engines do

    def launch(self, stream, ms, reads, writes, compute):
        """`compute` does to `memory` what the kernel would."""
        if self._captured is not None:
            return self._captured.append((stream, ms, reads, writes, compute))
        self.launches += 1
        self._work(stream, "compute", ms() if callable(ms) else ms, reads, writes)
        compute()

    def _next(self, stream):
        self.host.ns += CALL_NS
        point = self.streams[stream]
        point.join(self.host)
        point.seen[stream] = point.seen.get(stream, 0) + 1
        return point

    def _work(self, stream, engine, ms, reads, writes):
        point = self._next(stream)
        point.ns = self._engines[engine] = max(point.ns, self._engines[engine]) + round(ms * 1e6)
        for buffer, writing in [*((address, False) for address in reads), *((address, True) for address in writes)]:
            earlier = self._accesses.setdefault(buffer, {})
            for (other, wrote), count in earlier.items():
                if (writing or wrote) and not point.follows(other, count):
                    raise Race(f"{engine} on stream {stream} races with stream {other} for the buffer {buffer:#x}")
            earlier[stream, writing] = point.seen[stream]
        return point

    def _reach(self, point):
        self.host.join(point)
        for arrival in list(self._arriving):
            stream, count, host, data = arrival
            if self.host.follows(stream, count):
                host[:] = data
                self._arriving = [other for other in self._arriving if other is not arrival]

    # The driver interface

    def stream(self):
        self.streams[len(self.streams) + 1] = Point()
        return len(self.streams)

    def handle(self, stream):
        return stream

    def event(self, spin):
        return Event(spin)

    def record(self, event, stream):
        assert self._captured is None, "an event in a graph has no time"
        point = self._next(stream)
        event.point = Point(point.ns, point.seen)

    def wait(self, stream, event):
        self._next(stream).join(event.point)

    def synchronize(self, event):
        self.waits.add("spin" if event.spin else "block")
        self._reach(event.point)

    def finish(self, stream):
        self._reach(self.streams[stream])

    def elapsed_ms(self, start, end):
        self.host.ns += CALL_NS
        assert all(self.host.follows(*count) for event in (start, end) for count in event.point.seen.items()), (
            "not ready"
        )
        return float(np.float32((end.point.ns - start.point.ns) / 1e6))

    def allocate(self, size):
        assert size > 0 and self._captured is None
        address = (len(self.memory) + 1) << 32
        self.memory[address] = np.full(size, 0xFF, np.uint8)
        return address

    def pinned(self, size):
        assert size > 0
        return np.full(size, 0xFF, np.uint8)

    def upload(self, address, host, stream):
        self._work(stream, "h2d", self.copy_ms["h2d"], [host.ctypes.data], [address])
        self.memory[address][: host.nbytes] = host

    def download(self, host, address, stream):
        """The host sees the bytes only once it has waited for them."""
        point = self._work(stream, "d2h", self.copy_ms["d2h"], [address], [host.ctypes.data])
        host[:] = 0xFF
        self._arriving.append((stream, point.seen[stream], host, self.memory[address][: host.nbytes].copy()))

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        captured, self._captured = self._captured, None
        return lambda: [self.launch(*call) for call in captured] and None

    def capture(self, stream, enqueue):
        self.begin_capture()
        enqueue()
        return self.end_capture()

    def close(self):
        pass


GPU = Gpu()  # the one that the stand-in packages share

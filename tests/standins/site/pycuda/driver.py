"""A stand-in for pycuda.driver, on the simulated GPU."""

from types import SimpleNamespace

from simulated_gpu import GPU

Error = RuntimeError
event_flags = SimpleNamespace(DEFAULT=0, BLOCKING_SYNC=1)
mem_alloc = GPU.allocate


def init():
    pass


def Device(ordinal):
    return SimpleNamespace(retain_primary_context=lambda: SimpleNamespace(push=init, pop=init))


class Stream:
    def __init__(self):
        self.handle = GPU.stream()

    def wait_for_event(self, event):
        GPU.wait(self.handle, event.own)

    def synchronize(self):
        GPU.finish(self.handle)


class Event:
    def __init__(self, flags):
        self.own = GPU.event(not flags)

    def record(self, stream):
        GPU.record(self.own, stream.handle)

    def synchronize(self):
        GPU.synchronize(self.own)

    def time_since(self, start):
        return GPU.elapsed_ms(start.own, self.own)


def pagelocked_empty(shape, dtype):
    return GPU.pinned(shape[0]).view(dtype)


def memcpy_htod_async(address, host, stream):
    GPU.upload(address, host, stream.handle)


def memcpy_dtoh_async(host, address, stream):
    GPU.download(host, address, stream.handle)

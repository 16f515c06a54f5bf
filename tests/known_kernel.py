"""A script for a real GPU: the loop around a kernel that takes a known time, with no engine in between.

python known_kernel.py DRIVER KERNEL_US TIMING_JSON JOURNAL
"""

import contextlib
import ctypes
import io
import json
import sys

import numpy as np

from benchfleet.engines.setup import Timing
from benchfleet_runner.cuda import loop, streams
from benchfleet_runner.cuda.driver import open_driver
from benchfleet_runner.recorder import Recorder, Tensor

X = np.arange(1 << 18, dtype=np.uint32)

# Waits by the GPU's own clock, and only then reads x, so that an upload which came too early or late would show.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry wait_and_add(.param .u64 x, .param .u64 y, .param .u64 ns) {
    .reg .u64 from, to, until, now, offset; .reg .u32 index, value; .reg .pred early;
    ld.param.u64 from, [x]; ld.param.u64 to, [y]; ld.param.u64 until, [ns];
    mov.u64 now, %globaltimer; add.u64 until, until, now;
again:
    mov.u64 now, %globaltimer; setp.lt.u64 early, now, until; @early bra again;
    mov.u32 index, %tid.x; mul.wide.u32 offset, index, 4; add.u64 from, from, offset; add.u64 to, to, offset;
    ld.global.u32 value, [from]; add.u32 value, value, 1; st.global.u32 [to], value;
    ret;
}
"""
THREADS = 256


def main(name, kernel_us, timing, path):
    timing = Timing(**json.loads(timing))
    settings = {"driver": name, "timing": timing.effective(), "cuda": timing.cuda()}
    with contextlib.closing(open_driver(settings, 0)) as driver, open(path, "wb") as pipe:
        cuda, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        assert cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
        assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"wait_and_add") == 0

        class Query:
            def __init__(self, set_number, stream):
                self.stream = stream
                self.y = driver.allocate(4 * THREADS)
                self.inputs = {"x": driver.allocate(X.nbytes)}
                self.values = [ctypes.c_uint64(value) for value in (self.inputs["x"], self.y, int(kernel_us) * 1000)]
                self.arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, self.values))

            def enqueue(self):
                stream = ctypes.c_void_p(driver.handle(self.stream))
                assert cuda.cuLaunchKernel(kernel, 1, 1, 1, THREADS, 1, 1, 0, stream, self.arguments, None) == 0

            def capture(self):
                return driver.capture(self.stream, self.enqueue)

            def outputs(self):
                return [streams.Output("y", "uint32", [THREADS], self.y, 4 * THREADS)]

            bind = host_outputs = dict

        recorder = Recorder(pipe, io.BytesIO(b"go\n"))
        _, outputs = loop.measure(driver, Query, {"x": Tensor.from_numpy(X)}, settings, recorder)
        recorder.tensor("output", "y", outputs["y"])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A stand-in for TI's `tidl` module, with its signatures and its bad habits. Runs on Python 3.5.

It owns the clock, so that times are exact: a frame takes 100 ms on an EVE and 300 ms on a DSP, in equal parts for each
layer, and starting one costs the host 1 ms. STANDIN_FAULT names something that goes wrong.
"""

import collections
import ctypes
import enum
import os
import re
import signal
import struct
import sys
import time
import weakref

__version__ = os.environ.get("STANDIN_VERSION", "01.05.01")
DeviceType = enum.IntEnum("DeviceType", "DSP EVE", start=0)
DeviceId = enum.IntEnum("DeviceId", "ID0 ID1 ID2 ID3", start=0)
NEEDED_HEAP = 20061184

_FAULT = os.environ.get("STANDIN_FAULT") if sys.argv[1:2] == ["run"] else os.environ.get("STANDIN_PROBE_FAULT")
_COUNTS = {
    DeviceType.EVE: int(os.environ.get("STANDIN_EVES", 4)),
    DeviceType.DSP: int(os.environ.get("STANDIN_DSPS", 2)),
}
_clock = [time.perf_counter()]
_readings = collections.Counter()


def _read_clock():
    """Time stands still, but for a caller that spins on it."""
    _readings[_clock[0]] += 1
    if _readings[_clock[0]] > 100:
        _clock[0] += 1e-5
    return _clock[0]


time.perf_counter = _read_clock
time.sleep = lambda seconds: _clock.append(_clock.pop() + seconds)


class TidlError(Exception):
    def __init__(self, reason):
        super().__init__("TIDL Error: [src/execution_object.cpp, Wait, 617]: " + reason)


def _die(words, status=6):
    """TI's runtime turns an abort into exit(6). No `finally` runs."""
    os.write(2, words.encode() + b"\n")
    os._exit(status)


def _slowdown():
    """STANDIN_ALTERNATE lists factors, which successive executors take in turn."""
    factors = os.environ.get("STANDIN_ALTERNATE", "1").split(",")
    with open(os.environ["STANDIN_HEAP"] + ".turns", "a") as turns:
        turns.write("." * (len(factors) > 1))
        return float(factors[turns.tell() % len(factors)])


def _network(path):
    """Each layer's type, group, inputs, and outputs as (dataId, C, H, W)."""
    with open(path, "rb") as file:
        data = file.read()
    if len(data) not in ((483364,) if __version__ < "01.03" else (483364, 484384)) or _FAULT == "size":
        _die("ERROR: Wrong network binary size: {}".format(len(data)))
    header, record = (32, 1892) if len(data) == 484384 else (36, 1888)
    for start in range(header, header + record * struct.unpack_from("<i", data)[0], record):
        kind, reads, writes = struct.unpack_from("<3i", data, start + 200)
        inputs = [struct.unpack_from("<i", data, start + 212 + 52 * at)[0] for at in range(reads)]
        outputs = [struct.unpack_from("<i36x3i", data, start + 1044 + 52 * at) for at in range(writes)]
        yield kind, struct.unpack_from("<i", data, start + 1880)[0], inputs, outputs


def values(frame, number, size, kind=1, history=0):
    """What the tensor of this dataId holds. A softmax is sure of one class."""
    seed = sum(frame) + history
    if kind == 7:
        return bytes(255 * (index == seed % size) for index in range(size))
    return (bytes((seed + 7 * number + index) % 256 for index in range(256)) * (size // 256 + 1))[:size]


def data_q(number, kind=1):
    return 255 * 256 if kind == 7 else 64 * number


class Configuration:
    __slots__ = ("_groups", "_keys", "enable_layer_dump", "network_heap_size", "param_heap_size", "run_full_net")

    def __init__(self):
        self._keys, self._groups, self.enable_layer_dump, self.run_full_net = {}, {}, False, False
        self.network_heap_size, self.param_heap_size = 64 << 20, 9 << 20

    @property
    def layer_index_to_layer_group_id(self):
        return dict(self._groups)

    @layer_index_to_layer_group_id.setter
    def layer_index_to_layer_group_id(self, groups):
        self._groups = dict(groups)

    def read_from_file(self, path):
        valid = r"(in(Width|Height|NumChannels)|quant(HistoryParam[12]|Margin)) = \d+"
        valid += r'|\w+BinFile = ".+"|enableTrace = (true|false)'
        with open(path) as file:
            for number, line in enumerate(file.read().splitlines(), 1):
                if not re.fullmatch(valid, line) or _FAULT == "config":
                    print("cfg: parsing failed on line {}: {}".format(number, line))
                    return False
                self._keys[line.split(" = ")[0]] = line.split(" = ")[1].strip('"')
        self.enable_layer_dump = self._keys.get("enableTrace") == "true"
        return (
            all(os.path.exists(self._keys.get(key, "")) for key in ("netBinFile", "paramsBinFile"))
            and "inWidth" in self._keys
        )


class Executor:
    _held = 0

    @staticmethod
    def get_num_devices(kind):
        fatal = {
            "root": "Failed to open file /dev/mem",
            "daemon": "The TI Multicore Tools daemon (/usr/bin/ti-mctd) is not running.",
        }
        if _FAULT in fatal:
            _die("TIOCL FATAL: " + fatal[_FAULT], 1)
        return _COUNTS[kind]

    def __init__(self, kind, ids, configuration, group):
        if type(ids) is not set or not all(isinstance(device_id, DeviceId) for device_id in ids):
            raise TypeError("__init__(): incompatible constructor arguments")
        if max(ids) >= _COUNTS[kind] or _FAULT == "abort":
            _die("python3: src/ocl_device.cpp:187: Assertion `device_ids.size() <= n' failed.")
        reasons = {
            "init": "Initialization failed on device",
            "headers": "TIDL API headers inconsistent with OpenCL",
            "gone": "OpenCL EVE device not found",
        }
        if _FAULT in reasons:
            raise TidlError(reasons[_FAULT])
        if _FAULT == "opencl":
            _die("ERROR: [ Line: 241] CL_OUT_OF_RESOURCES", 251)
        self.layers = list(_network(configuration._keys["netBinFile"]))
        computing = [at for at, layer in enumerate(self.layers) if layer[0]]
        own = [
            at
            for at in computing
            if configuration.run_full_net or configuration._groups.get(at, self.layers[at][1]) == group
        ]
        self.seconds = (0.1 if kind == DeviceType.EVE else 0.3) * len(own) / len(computing) * _slowdown()
        self.group, self.dumps = group, configuration.enable_layer_dump
        self.remembers = configuration._keys.get("quantHistoryParam1") != "0"

        heap = int(os.environ.get("TIDL_NETWORK_HEAP_SIZE_EVE", configuration.network_heap_size))
        self._hold(configuration.param_heap_size + heap * len(ids))
        needed = NEEDED_HEAP * (3 if self.dumps else 1)
        if heap < needed or configuration.param_heap_size < 1 << 20:
            if heap < needed:
                print("TIDL Device Error: Network heap must be >= {} bytes, {} not sufficient.".format(needed, heap))
            raise TidlError("Memory allocation failed on device")
        self._objects = [_ExecutionObject(self, "{}{}".format(kind.name, int(device_id))) for device_id in sorted(ids)]

    def _hold(self, size):
        """In a file, where the stand-in for ti-mct-heap-check sees it."""
        self._size = size
        Executor._held += size
        with open(os.environ["STANDIN_HEAP"], "w") as file:
            file.write("{} {}\n".format(os.getpid(), Executor._held))
        if Executor._held > int(os.environ.get("STANDIN_CMEM", 160)) << 20 or _FAULT == "cmem":
            _die("python3: T* tidl::malloc_ddr(size_t) [with T = char]: Assertion `val != nullptr' failed.")

    def __del__(self):
        self._hold(-getattr(self, "_size", 0))

    def get_num_execution_objects(self):
        return len(self._objects)

    def at(self, index):
        return self._objects[index] if index < len(self._objects) else _die("Assertion `index < size' failed.")


class _Taker:
    """What execution objects and pipelines share."""

    _input = _output = _ends = None

    def get_input_buffer(self):
        return self._input

    def get_output_buffer(self):
        return self._output

    def set_frame_index(self, index):
        assert -(2**31) <= index < 2**31

    def get_device_name(self):
        return "+".join(core.name for core in self._route())

    def process_frame_start_async(self):
        assert self._ends is None, "a frame was started over another"
        _clock[0] += 0.001
        ends = _clock[0]
        for core in self._route():
            ends = core.free_at = max(ends, core.free_at) + core.executor().seconds
            core.frame, core.history = bytes(self._input), core.frames * core.executor().remembers
            core.frames += 1
        first = self._route()[0]
        layers = first.executor().layers
        made = {output[0]: (layer[0], output[1] * output[2] * output[3]) for layer in layers for output in layer[3]}
        self._result = b"".join(
            values(first.frame, data_id, made[data_id][1], made[data_id][0], first.history) for data_id in layers[-1][2]
        )
        self._ends = ends
        return True

    def process_frame_wait(self):
        if self._ends is None:
            return False
        if _FAULT == "hang":
            ctypes.PyDLL(None).sleep(3600)  # with the GIL held
        if _FAULT == "dsp":
            _die("TIOCL FATAL: Communication to a DSP has been lost", 1)
        if _FAULT == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if _FAULT == "frame":
            error = TidlError("Process call failed on device")
            if isinstance(self, ExecutionObjectPipeline):
                _die("terminate called after throwing an instance of 'tidl::Exception'\n  what():  {}".format(error))
            raise error
        _clock[0], self._ends = max(_clock[0], self._ends), None
        self._output[:] = self._result
        return True


class _ExecutionObject(_Taker):
    def __init__(self, executor, name):
        self._executor, self.name, self.free_at, self.frames, self.pipelines = weakref.ref(executor), name, 0, 0, 0

    def executor(self):
        return self._executor() or os.kill(os.getpid(), signal.SIGSEGV)

    def _route(self):
        return [self]

    def get_process_time_in_ms(self):
        return 1000 * self.executor().seconds if self.pipelines <= 1 else 12345.0  # that of some other frame

    def write_layer_outputs_to_file(self, filename_prefix="trace_dump_"):
        executor = self.executor()
        if not (executor.dumps and os.path.isdir(os.path.dirname(filename_prefix) or ".")) or _FAULT == "silent":
            return
        for kind, _, _, outputs in executor.layers[1:]:
            for number, channels, height, width in outputs:
                stem = "{}{}_{}x{}".format(filename_prefix, number + 100 * (_FAULT == "numbers"), width, height)
                with open(stem + ".bin", "wb") as file:
                    file.write(values(self.frame, number, channels * height * width, kind, self.history))
                if __version__ >= "01.03.01":
                    with open(stem + ".info", "w") as file:
                        file.write("dataQ: {}\nminValue: 0\nmaxValue: 9\n".format(data_q(number, kind)))


class ExecutionObjectPipeline(_Taker):
    def __init__(self, objects):
        groups = [core.executor().group for core in objects]
        if groups != list(range(groups[0], groups[0] + len(groups))):
            raise TidlError("Non-consecutive layersGroupIds in ExecutionObjectPipeline")
        self._objects = list(objects)
        for core in objects:
            core.pipelines += 1

    def _route(self):
        return self._objects


def allocate_memory(takers):
    assert len({type(taker) for taker in takers}) == 1
    for taker in takers:
        layers = taker._route()[0].executor().layers
        sizes = {output[0]: output[1] * output[2] * output[3] for layer in layers for output in layer[3]}
        taker._input, taker._output = (
            bytearray(sizes[layers[0][3][0][0]]),
            bytearray(sum(map(sizes.get, layers[-1][2]))),
        )


def free_memory(takers):
    for taker in takers:
        if taker._input is None or taker._ends is not None:
            _die("double free or corruption")
        taker._input = taker._output = None

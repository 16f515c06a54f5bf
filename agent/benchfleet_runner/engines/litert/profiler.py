"""Runs a model under the profiler of LiteRT's C API, through ctypes. Its Python API has none."""

from __future__ import annotations

import contextlib
import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import ai_edge_litert

from ...faults import Fault

_CPU, _HOST_MEMORY, _WRITE = 1, 1, 1  # an accelerator, a type of buffer, and a way to lock one
_OPERATOR, _DELEGATE_KERNELS = 2, (4, 8)  # types of event
_KEEP = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)  # the destructor of a text that Python owns


class Event(NamedTuple):
    """The time of one of LiteRT's kernels, whose `place` is its operator's, or of one of XNNPACK's in a partition."""

    name: str
    is_xnnpack: bool
    place: int
    ns: int


class _EventData(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("type", c_int),
        ("start_us", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory", c_size_t * 6),
        ("index", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class _Layout(ctypes.Structure):
    _fields_ = (("rank", c_uint32), ("sizes", c_int * 8), ("strides", c_uint32 * 8))


class _TensorType(ctypes.Structure):
    _fields_ = (("element", c_int), ("layout", _Layout))


def cannot_profile(why: str, advice: str = "run without collect.profile") -> Fault:
    return Fault(f"the layers cannot be timed: {why}; {advice}")


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


class Profiler:
    """The model compiled for the CPU with the run's threads and kernels, and with its inputs bound."""

    def __init__(self, settings: Any, arrays: dict[int, Any], resources: contextlib.ExitStack) -> None:
        """`arrays` has the inputs and outputs of an inference, by their tensors' indexes."""
        try:
            self._library = ctypes.CDLL(os.path.join(os.path.dirname(ai_edge_litert.__file__), "libLiteRt.so"))
        except OSError as error:
            raise cannot_profile(f"LiteRT's C library cannot be loaded ({error})") from None
        self._resources = resources
        self._environment = self._create("Environment", 0, None)
        model = self._create("ModelFromFile", self._environment, os.fsencode(settings["model"]), kind="Model")
        options, threads_before = settings["options"], _threads()
        self._compiled = self._create("CompiledModel", self._environment, model, self._options(options))
        if options["xnnpack"] and len(_threads() - threads_before) + 1 != options["threads"]:
            raise cannot_profile(f"LiteRT's profiler did not start {options['threads']} threads")
        self._number = c_size_t(settings["signature"])
        self._signature = self._get("GetModelSignature", model, self._number)
        self._inputs, self._outputs = self._buffers("Input", arrays), self._buffers("Output", arrays)
        self._profiler = self._get("CompiledModelGetProfiler", self._compiled)

    def _call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, f"LiteRt{name}", None)
        if function is None:
            raise cannot_profile(f"this LiteRT has no function LiteRt{name}", "upgrade it")
        status = function(*arguments)
        if status:
            raise cannot_profile(f"LiteRt{name} failed with status {status}, of which the run's log may say more")

    def _get(self, name: str, *arguments: Any, result: Any = c_void_p) -> Any:
        """Calls a function whose last argument takes its result."""
        value = result()
        self._call(name, *arguments, byref(value))
        return value

    def _create(self, name: str, *arguments: Any, kind: str | None = None) -> Any:
        handle = self._get(f"Create{name}", *arguments)
        self._resources.callback(getattr(self._library, f"LiteRtDestroy{kind or name}"), handle)
        return handle

    def _options(self, given: dict[str, Any]) -> Any:
        kernels = "xnnpack" if given["xnnpack"] else "builtin"
        cpu = f'num_threads = {given["threads"]}\nkernel_mode = "{kernels}"\n'.encode()
        # The CPU's options have had two identifiers, and LiteRT passes over one that it does not know.
        self._texts = {b"runtime_options_string": b"enable_profiling = true\n", b"cpu_options": cpu, b"xnnpack": cpu}
        options = self._create("Options")
        self._call("SetOptionsHardwareAccelerators", options, _CPU)
        for identifier, text in self._texts.items():
            self._call("AddOpaqueOptions", options, self._get("CreateOpaqueOptions", identifier, text, _KEEP))
        return options

    def _tensors(self, side: str) -> list[Any]:
        """Returns the signature's tensors of one side, Input or Output."""
        count = self._get(f"GetNumSignature{side}s", self._signature, result=c_size_t).value
        places = [c_size_t(at) for at in range(count)]
        names = {self._get(f"GetSignature{side}Name", self._signature, at, result=c_char_p).value for at in places}
        if len(names) < count:
            raise cannot_profile(f"LiteRT's profiler finds {side.lower()}s by name, and some share one", "rename them")
        return [self._get(f"GetSignature{side}TensorByIndex", self._signature, at) for at in places]

    def _buffers(self, side: str, arrays: dict[int, Any]) -> Any:
        """Returns a buffer for each tensor of one side, with a copy of its array. Running takes their shapes."""
        tensors = self._tensors(side)
        buffers = (c_void_p * len(tensors))()
        for at, tensor in enumerate(tensors):
            array = arrays[self._get("GetTensorIndex", tensor, result=c_uint32).value]
            described = self._get("GetRankedTensorType", tensor, result=_TensorType)
            described.layout = _Layout(array.ndim, array.shape)
            arguments = self._environment, _HOST_MEMORY, byref(described), c_size_t(array.nbytes)
            buffers[at] = buffer = self._create("ManagedTensorBuffer", *arguments, kind="TensorBuffer")
            memory = c_void_p()
            self._call("LockTensorBuffer", buffer, byref(memory), _WRITE)
            ctypes.memmove(memory, array.tobytes(), array.nbytes)
            self._call("UnlockTensorBuffer", buffer)
        return buffers

    def run(self) -> list[Event]:
        """Runs one inference, and returns the events of the main graph. That of a loop or a branch covers its body."""
        self._call("StartProfiler", self._profiler)  # which drops the earlier events
        buffers = c_size_t(len(self._inputs)), self._inputs, c_size_t(len(self._outputs)), self._outputs
        self._call("RunCompiledModel", self._compiled, self._number, *buffers)
        self._call("StopProfiler", self._profiler)
        count = self._get("GetNumProfilerEvents", self._profiler, result=c_int).value
        events = (_EventData * count)()
        self._call("GetProfilerEvents", self._profiler, count, events)
        return [
            Event(event.tag.decode(errors="replace"), event.type != _OPERATOR, event.index, 1000 * event.elapsed_us)
            for event in events
            if event.type in (_OPERATOR, *_DELEGATE_KERNELS) and not event.subgraph
        ]

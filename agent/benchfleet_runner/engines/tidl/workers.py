"""TI's executors, and the execution objects or pipelines that take frames. Runs on Python 3.5."""

import gc
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any, List, Optional

from ...faults import Fault
from .allocation import Allocation

if TYPE_CHECKING:
    from .settings import TidlSettings

QUANTISATION = "quantHistoryParam1", "quantHistoryParam2", "quantMargin"
# Workers that an error interrupted. They are kept so that their buffers are never freed.
_ABANDONED = []  # type: List[Any]


class Worker:
    """An execution object or pipeline, which holds one frame at a time. `cores` are its execution objects."""

    def __init__(self, handle: Any, cores: List[Any], timed: bool) -> None:
        self._handle = handle
        self.cores = cores
        self.timed = timed
        self.name = str(handle.get_device_name())
        self.input = memoryview(handle.get_input_buffer()).cast("B")
        self.output = memoryview(handle.get_output_buffer()).cast("B")

    def start(self, index: int) -> None:
        self._handle.set_frame_index(index % 2**31)
        if not self._handle.process_frame_start_async():
            raise Fault("{} did not take a frame".format(self.name))

    def wait(self) -> None:
        if not self._handle.process_frame_wait():
            raise Fault("{} lost a frame".format(self.name), "lab")

    def device_ns(self) -> Optional[int]:
        """Returns the last frame's time on the cores.

        It is None if two workers share a core, which may then report the other's frame.
        """
        return round(float(sum(core.get_process_time_in_ms() for core in self.cores)) * 1e6) if self.timed else None

    def release_handles(self) -> None:
        """Drops every reference to TI's objects."""
        self.input.release()
        self.output.release()
        self._handle, self.cores = None, []


def _configuration(tidl: Any, settings: "TidlSettings", allocation: Allocation, dump: bool) -> Any:
    """Makes TIDL's configuration. It goes through a file, which is the only way to set the quantisation keys."""
    channels, height, width = settings["frames"]["shape"][1:]
    keys = {"inNumChannels": channels, "inHeight": height, "inWidth": width, "enableTrace": "true" if dump else "false"}
    keys.update(netBinFile='"{}"'.format(settings["network"]), paramsBinFile='"{}"'.format(settings["parameters"]))
    keys.update(dict.fromkeys(QUANTISATION, 0) if dump else settings["quantisation"])
    with open("tidl_config.txt", "w") as file:
        file.writelines("{} = {}\n".format(*item) for item in sorted(keys.items()))
    configuration = tidl.Configuration()
    if not configuration.read_from_file("tidl_config.txt"):
        raise Fault("TIDL {} refuses the configuration; `benchfleet logs` has its reason".format(tidl.__version__))
    configuration.network_heap_size, configuration.param_heap_size = allocation.network_heap, allocation.param_heap
    configuration.run_full_net = not allocation.pipeline
    if allocation.pipeline:
        groups = {index: 2 if index in settings["dsp_layers"] else 1 for index in settings["layers"]}
        configuration.layer_index_to_layer_group_id = groups
    return configuration


class Workers:
    """A run's workers and their executors, without which an execution object is a dangling pointer."""

    def __init__(
        self, tidl: Any, settings: "TidlSettings", allocation: Allocation, frame_bytes: int, dump: bool = False
    ) -> None:
        configuration = _configuration(tidl, settings, allocation, dump)
        kinds = (
            (tidl.DeviceType.EVE, allocation.eves, 1),
            (tidl.DeviceType.DSP, allocation.dsps, 2 if allocation.pipeline else 1),
        )
        self._executors = [
            tidl.Executor(kind, {tidl.DeviceId(number) for number in range(count)}, configuration, group)
            for kind, count, group in kinds
            if count
        ]
        cores = [
            [executor.at(index) for index in range(executor.get_num_execution_objects())]
            for executor in self._executors
        ]
        if allocation.pipeline:
            routes = [
                [kind[index % len(kind)] for kind in cores] for index in range(max(allocation.eves, allocation.dsps))
            ]
        else:
            routes = [[core] for kind in cores for core in kind]
        routes *= 2 if allocation.double_buffer else 1
        bare = not (allocation.pipeline or allocation.double_buffer)
        self._tidl = tidl
        self._handles = [route[0] if bare else tidl.ExecutionObjectPipeline(route) for route in routes]
        tidl.allocate_memory(self._handles)
        unshared = max(Counter(id(core) for route in routes for core in route).values()) == 1
        self.all = [Worker(handle, route, unshared) for handle, route in zip(self._handles, routes)]
        if len(self.all[0].input) != frame_bytes:
            raise Fault(
                "TIDL takes frames of {} bytes, but the network file declares {}".format(
                    len(self.all[0].input), frame_bytes
                )
            )

    def close(self) -> None:
        """Frees the device's memory. No call does that: it goes with the last reference to an executor."""
        if sys.exc_info()[0]:  # frames may be in flight, and freeing their buffers would crash
            _ABANDONED.append(self)
            return
        for worker in self.all:
            worker.release_handles()
        self._tidl.free_memory(self._handles)
        del self._handles[:]
        del self._executors[:]
        gc.collect()

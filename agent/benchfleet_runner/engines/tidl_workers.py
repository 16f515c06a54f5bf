"""TI's executors, and the execution objects or pipelines that take frames. Runs on Python 3.5."""

import gc
import sys
from collections import Counter
from typing import Any, Dict, List, Optional

from ..recorder import Fault
from .tidl_plan import Plan

QUANTISATION = "quantHistoryParam1", "quantHistoryParam2", "quantMargin"
_ABANDONED = []  # type: List[Any]


class Worker:
    """Holds one frame at a time. `cores` are its execution objects."""

    def __init__(self, handle: Any, cores: List[Any], timed: bool) -> None:
        self._handle, self.cores, self.timed = handle, cores, timed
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
        """Of the last frame. A core that two workers share may be telling of the other's."""
        return round(float(sum(core.get_process_time_in_ms() for core in self.cores)) * 1e6) if self.timed else None

    def forget(self) -> None:
        self.input.release()
        self.output.release()
        self._handle, self.cores = None, []


def _configuration(tidl: Any, settings: Dict[str, Any], plan: Plan, dump: bool) -> Any:
    """Through a file, which is the only way to the quantisation keys."""
    channels, height, width = settings["frames"]["shape"][1:]
    keys = {"inNumChannels": channels, "inHeight": height, "inWidth": width, "enableTrace": "true" if dump else "false"}
    keys.update(netBinFile='"{}"'.format(settings["network"]), paramsBinFile='"{}"'.format(settings["parameters"]))
    keys.update(dict.fromkeys(QUANTISATION, 0) if dump else settings["quantisation"])
    with open("tidl_config.txt", "w") as file:
        file.writelines("{} = {}\n".format(*each) for each in sorted(keys.items()))
    configuration = tidl.Configuration()
    if not configuration.read_from_file("tidl_config.txt"):
        raise Fault("TIDL {} refuses the configuration; `benchfleet logs` has its reason".format(tidl.__version__))
    configuration.network_heap_size, configuration.param_heap_size = plan.network_heap, plan.param_heap
    configuration.run_full_net = not plan.pipeline
    if plan.pipeline:
        groups = {index: 2 if index in settings["dsp_layers"] else 1 for index in settings["layers"]}
        configuration.layer_index_to_layer_group_id = groups
    return configuration


class Workers:
    """Owns the executors, without which an execution object is a dangling pointer."""

    def __init__(self, tidl: Any, settings: Dict[str, Any], plan: Plan, frame_bytes: int, dump: bool = False) -> None:
        configuration = _configuration(tidl, settings, plan, dump)
        kinds = (tidl.DeviceType.EVE, plan.eves, 1), (tidl.DeviceType.DSP, plan.dsps, 2 if plan.pipeline else 1)
        self._executors = [
            tidl.Executor(kind, {tidl.DeviceId(number) for number in range(count)}, configuration, group)
            for kind, count, group in kinds
            if count
        ]
        cores = [[each.at(index) for index in range(each.get_num_execution_objects())] for each in self._executors]
        if plan.pipeline:
            routes = [[kind[index % len(kind)] for kind in cores] for index in range(max(plan.eves, plan.dsps))]
        else:
            routes = [[core] for kind in cores for core in kind]
        routes *= 2 if plan.double_buffer else 1
        bare = not (plan.pipeline or plan.double_buffer)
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
        """There is no call that gives the device's memory back: it goes with the last reference to an executor."""
        if sys.exc_info()[0]:  # frames may be in flight, and freeing their buffers would crash
            _ABANDONED.append(self)
            return
        for worker in self.all:
            worker.forget()
        self._tidl.free_memory(self._handles)
        del self._handles[:]
        del self._executors[:]
        gc.collect()

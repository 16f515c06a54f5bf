"""The contract of an engine's runner side. docs/engines.md is its guide. Runs on Python 3.5.

The names in `__all__` are public, for plug-ins.
"""

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, List, Optional, Tuple

from . import profiling
from .faults import Absent, Fault
from .profiling import Layer
from .recorder import Recorder, Tensor

if TYPE_CHECKING:
    from .request import Request
    from .timing import DeviceTimers  # noqa: F401

__all__ = ["Absent", "Fault", "Graph", "Layer", "Session", "Tensor"]

Tensors = Dict[str, Tensor]


class Graph:
    """One ONNX file of a model that generates tokens, loaded for inputs of any length."""

    def runner(self, carried: List[str], read: Optional[str]) -> Callable[[Dict[str, Any]], Tuple[List[Any], Any]]:
        """Returns a function that runs one step, and gives the `carried` outputs and the one to `read`.

        The one that is read is a numpy array. The carried ones are the library's own tensors, which stay on the device.
        They must last through the graph's next step. Each input is a numpy array, or such a tensor.
        """
        raise NotImplementedError

    def keep(self, tensor: Any) -> Any:
        """Returns a carried output in a form that outlasts any number of steps."""
        return tensor


class Session:
    """One model in one library, for one run. `passes.run` calls its methods, and does the timing and the recording.

    An engine implements `load`, `bind` and `outputs`, and `profile` and `dump` if its client side declares them.
    """

    in_process = True  # false where another process does the work, so that this one's memory and load time say nothing
    why_not_dumped = "the engine does not have them"

    def __init__(self, request: "Request", recorder: Recorder) -> None:
        self.request = request
        self.recorder = recorder
        self.device = request.get("device", "cpu")
        self.settings = request["settings"]  # type: Any
        self.resources = contextlib.ExitStack()  # closed when the run ends, however it does
        self.timers = None  # type: Optional[DeviceTimers]

    def start(self) -> None:
        """Does what comes before loading and is not part of its time, such as choosing the device or building."""

    def load(self) -> None:
        """Loads the model at `settings["model"]`. Its time is the metric `load_s`."""
        raise NotImplementedError

    def bind(self, inputs: Tensors) -> Callable[[], object]:
        """Returns a function that runs one inference on these inputs, and waits for it. That function is timed."""
        raise NotImplementedError

    def outputs(self) -> Tensors:
        """Returns the outputs of the last inference, by name. They need only last until the next."""
        raise NotImplementedError

    def profile(self, inputs: Tensors) -> Callable[[], Iterable[Layer]]:
        """Returns a function that runs one inference, and gives the time of each layer in it."""
        raise NotImplementedError

    def dump(self, inputs: Tensors) -> Iterable[Tuple[str, Tensor]]:
        """Runs one inference, and yields the tensors of `layers()` and then the outputs, each with its name."""
        raise NotImplementedError

    def load_graphs(self, files: List[str], trial: Callable[[Dict[str, Graph]], None]) -> Dict[str, Graph]:
        """Loads a model that generates tokens, in place of `load`. `trial` generates two, for checks of the load."""
        raise NotImplementedError

    def layers(self) -> List[str]:
        """Returns the names of the tensors to dump."""
        return list(self.settings["dump"])

    def inputs(self) -> Tensors:
        """Returns the run's inputs, from their files or generated, and records them."""
        from . import inputs

        tensors = inputs.make_all(self.settings["inputs"], self.settings["seed"])
        inputs.record(tensors, self.recorder, always=self.settings["keep_inputs"])
        return tensors

    def infer(self, inputs: Tensors) -> Tensors:
        """Runs one sample of the data pass, and returns its outputs."""
        self.bind(inputs)()
        return self.outputs()

    def measure(self, inputs: Tensors) -> int:
        """Times inferences, and returns how many. An engine that has several under way at once replaces this loop."""
        from . import timing

        step = self.bind(inputs)
        with self.recorder.quiet("timing"):
            return timing.measure(step, self.settings["timing"], self.recorder, self.timers)

    def measure_layers(self, inputs: Tensors, iterations: int) -> None:
        """Times the layers of up to so many inferences. A profiler that reports only at its end replaces this loop."""
        profiling.measure(self.profile(inputs), iterations, self.recorder)

    def fault(self, what: str, error: Exception) -> Fault:
        """Returns the Fault for an exception of the library. `what` says what failed."""
        return Fault("{}: {}".format(what, " ".join(str(error).split()) or type(error).__name__))

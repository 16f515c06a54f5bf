"""OpenVINO's session. The profile and the dump each compile the model again, since they change what is run."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import openvino as ov

from ... import onnx_nodes, session
from ...kernel_nodes import Graph
from ...session import Fault, Session, Tensor, Tensors
from . import compiling, narrowing, profiler
from .graph import MergedGraph, OpenVinoGraph, branches

VERSION = ov.__version__.partition("-")[0]


class OpenVinoSession(Session):
    """An ONNX or IR model on one device, compiled for the inputs' shapes."""

    why_not_dumped = "OpenVINO does not keep them when it reads the model"

    def start(self) -> None:
        self.recorder.conditions(engine_version=VERSION)
        self._core = ov.Core()
        self._target = compiling.target(self._core, self.device)
        self._shapes = {name: spec["shape"] for name, spec in self.settings["inputs"].items()}
        self._request: Any = None

    def load(self) -> None:
        self._model = self._read(self._shapes)
        self._timed = self._compile(self._model)

    def load_graphs(self, files: list[str], trial: object) -> dict[str, session.Graph]:
        """Compiles each graph for inputs of any length."""
        graphs: dict[str, session.Graph] = {}
        for file in files:
            compiled = [self._compile(model) for model in branches(self._core.read_model(file))]
            parts = list(map(OpenVinoGraph, compiled))
            graphs[file], self._timed = MergedGraph(*parts) if parts[1:] else parts[0], compiled[-1]
        self._record_what_ran()
        return graphs

    def _read(self, shapes: dict[str, list[int]]) -> Any:
        """Reads the model, and gives its inputs these shapes. A size of -1 is left open."""
        model = self._core.read_model(self.settings["model"])
        places = {name: _place(model.inputs, name) for name in shapes}
        self._inputs = {name: at for name, at in places.items() if at is not None}  # it drops those that nothing reads
        model.reshape({at: ov.PartialShape(shapes[name]) for name, at in self._inputs.items()})
        self._outputs = {name: _place(model.outputs, name) for name in self.settings["output_names"]}
        return model

    def _compile(self, model: Any, profile: bool = False) -> Any:
        return compiling.compile_model(self._core, model, self._target, self.settings["options"], profile)

    def _bind(self, compiled: Any, inputs: Tensors) -> Callable[[], object]:
        self._request = compiled.create_infer_request()
        for name, at in self._inputs.items():
            if narrowing.overflows(inputs[name].numpy()):
                raise Fault(f"the input {name} has values past 32 bits, in which OpenVINO computes integers")
            tensor = self._request.get_input_tensor(at)
            tensor.shape = list(inputs[name].shape)
            tensor.data[...] = inputs[name].numpy()
        return functools.partial(self._request.infer, share_outputs=True)  # or each call would copy the outputs

    def bind(self, inputs: Tensors) -> Callable[[], object]:
        is_timed_shape = all(list(inputs[name].shape) == shape for name, shape in self._shapes.items())
        return self._bind(self._timed if is_timed_shape else self._any_shape, inputs)

    @functools.cached_property
    def _any_shape(self) -> Any:
        """The model compiled for samples of any size along the axes that they are free to vary."""
        shapes = {}
        for name, shape in self._shapes.items():
            sample = self.settings["data"]["ports"][name]
            free = [axis + len(shape) - len(sample["shape"]) for axis in sample["free"]]
            shapes[name] = [-1 if axis in free else size for axis, size in enumerate(shape)]
        return self._compile(self._read(shapes))

    def measure(self, inputs: Tensors) -> int:
        if names := narrowing.narrowed(self._model):
            message = f"OpenVINO computes in 32 bits where the model has 64, as in {names[0]}, so outputs may be wrong."
            self.recorder.warning("precision_narrowed", f"{message} Compare them with onnxruntime's.")
        del self._model
        iterations = super().measure(inputs)
        self._record_what_ran()
        return iterations

    def _record_what_ran(self) -> None:
        precision, used = self.settings["options"]["precision"], compiling.precisions(self._timed)
        self.recorder.conditions(
            execution_device=self._target, precision=precision, kernel_precisions=dict(sorted(used.items())), tf32=False
        )
        if self.device == "cpu":
            pinning = bool(self._timed.get_property("ENABLE_CPU_PINNING"))
            self.recorder.conditions(threads=compiling.threads(self._timed), pinning=pinning)
        if used and precision != "fp32" and not used[precision.replace("fp", "f")]:
            message = f"No kernel computes in {precision}, so OpenVINO probably has none for this model's layers."
            self.recorder.warning("precision_unused", message)

    def outputs(self) -> Tensors:
        return {name: _tensor(self._request.get_output_tensor(at)) for name, at in self._outputs.items()}

    def profile(self, inputs: Tensors) -> profiler.Profiler:
        self._timed = self._request = None  # a device may have no room for two
        path, model = self.settings["model"], self._read(self._shapes)
        graph = Graph(onnx_nodes.read(path), inputs) if path.endswith(".onnx") else profiler.graph_of(model)
        compiled = self._compile(model, profile=True)
        self._bind(compiled, inputs)
        return profiler.Profiler(self._request, graph, compiling.kernels(compiled), not self.device.startswith("npu"))

    def dump(self, inputs: Tensors) -> Iterator[tuple[str, Tensor]]:
        self._timed = self._request = None
        model = self._read(self._shapes)
        ports = {name: port for op in model.get_ordered_ops() for port in op.outputs() for name in port.get_names()}
        names = [name for name in self.layers() if name in ports and _is_readable(ports[name].get_element_type())]
        added = model.add_outputs([ports[name] for name in names])
        places = [model.get_result_index(port) for port in added]
        self._bind(self._compile(model), inputs)()
        for name, at in zip(names, places):
            yield name, _tensor(self._request.get_output_tensor(at))
        yield from self.outputs().items()

    def fault(self, what: str, error: Exception) -> Fault:
        """Leaves out the places in OpenVINO's source that the error passed through."""
        text = re.sub(r"Exception from \S+|Check '.*?' failed at \S+|FrontEnd API failed with \w+:", "", str(error))
        text = " ".join(text.replace(os.getcwd(), ".").split())
        if unknown := re.search(r"No conversion rule found for operations: ([\w.,\- ]+?)(?: --| To |$)", text):
            return Fault(f"OpenVINO does not support the operators {unknown[1]}; run the model on onnxruntime")
        return Fault(f"{what}: {text}")


def _place(ports: Sequence[Any], name: str) -> int | None:
    """Finds an input or output by its tensor's name, or else by its operation's."""
    by_tensor = (at for at, port in enumerate(ports) if name in port.get_names())
    by_operation = (at for at, port in enumerate(ports) if name == port.get_node().get_friendly_name())
    return next(by_tensor, next(by_operation, None))


def _is_readable(kind: Any) -> bool:
    return bool(kind == ov.Type.boolean or (kind.bitwidth >= 8 and (kind.is_integral() or kind.bitwidth >= 16)))


def _tensor(tensor: Any) -> Tensor:
    values = Tensor.from_numpy(np.asarray(tensor.data))
    return values._replace(dtype="bfloat16") if tensor.element_type == ov.Type.bf16 else values

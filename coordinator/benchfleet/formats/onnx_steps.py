"""An ONNX model that runs one node at a time on this machine's CPU, so that any tensor can be replaced."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..analysis.attribution import StepFailed
from . import onnx_dependence
from .onnx_shapes import model_like


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output))


def _distinct_reads(node: onnx.NodeProto) -> list[str]:
    return list(dict.fromkeys(onnx_dependence.reads(node)))


def needed(nodes: Iterable[onnx.NodeProto], tensors: Iterable[str]) -> list[onnx.NodeProto]:
    """Returns the nodes that the tensors depend on, each after the nodes that it reads."""
    return _needed({name: node for node in nodes for name in node.output}, tensors)


def _needed(writers: Mapping[str, onnx.NodeProto], tensors: Iterable[str]) -> list[onnx.NodeProto]:
    ordered = []
    seen = set()
    pending = [(name, False) for name in reversed(list(tensors))]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            ordered.append(writers[name])
        elif name in writers and name not in seen:
            seen.update(writers[name].output)
            pending += [(name, True), *((tensor, False) for tensor in reversed(_distinct_reads(writers[name])))]
    return ordered


class Model:
    """An ONNX model as a list of steps. External weights stay in their files until a step needs them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.proto = onnx.load_model_from_string(path.read_bytes())
        graph = self.proto.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.outputs = [tensor.name for tensor in graph.output]
        self.inputs = {
            tensor.name: tensor for tensor in graph.input if tensor.name not in {*self.weights, *self.sparse}
        }
        self.constants: dict[str, onnx.NodeProto] = {}  # the writer of each tensor that no input affects
        self.steps = list(self._steps(needed(graph.node, self.outputs)))

    def _steps(self, nodes: list[onnx.NodeProto]) -> Iterator["Step"]:
        varying = set(self.inputs)
        for node in nodes:
            if (inputs := [name for name in _distinct_reads(node) if name in varying]) or set(node.output) & set(
                self.outputs
            ):
                varying.update(node.output)
                yield Step(self, node, inputs)
            else:
                self.constants.update(dict.fromkeys(node.output, node))

    def with_constants(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Returns the nodes, after those that compute the constants that they read."""
        return _needed(self.constants, [name for node in nodes for name in _distinct_reads(node)]) + nodes


class Step:
    """One node, with the constants that it reads. Its session is made for the types that it is first given."""

    def __init__(self, model: Model, node: onnx.NodeProto, inputs: list[str]) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._session: Any = None
        self.node = node
        self.name = name_of(node)
        self.type = node.op_type
        self.inputs = inputs
        self.outputs = [name for name in node.output if name]

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feed = {name: values[name] for name in self.inputs}
        try:
            with self._lock:
                self._session = self._session or self._open(feed)
            return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's have no common base
            raise StepFailed(f"{self.name} ({self.type}): {' '.join(str(error).split())[:300]}") from None

    def _open(self, feed: dict[str, Any]) -> Any:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        model = self._model
        nodes = model.with_constants([self.node])
        used = dict.fromkeys(name for node in nodes for name in _distinct_reads(node))
        graph = onnx.helper.make_graph(
            nodes,
            "step",
            [model.inputs.get(name) if value is None else _value_info(name, value) for name, value in feed.items()],  # type: ignore[misc]
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [model.weights[name] for name in used if name in model.weights],
            sparse_initializer=[model.sparse[name] for name in used if name in model.sparse],
        )
        serialised = model_like(model.proto, graph).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # several impacts are found at once instead
        options.enable_cpu_mem_arena = False  # or each step would keep its outputs' memory
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # to fold constants
        options.log_severity_level = 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.path.parent))
        return onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])


def _value_info(name: str, value: Any) -> onnx.ValueInfoProto:
    dtype = (value[0] if value else np.zeros(0, np.float32)).dtype if isinstance(value, list) else value.dtype
    make = (
        onnx.helper.make_tensor_sequence_value_info if isinstance(value, list) else onnx.helper.make_tensor_value_info
    )
    return make(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)

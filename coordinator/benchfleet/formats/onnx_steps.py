"""An ONNX model that runs one node at a time on this machine's CPU, so that any tensor can be replaced."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..analysis.attribution import StepFailed


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output))


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    found = [name for name in node.input if name]
    for graph in (each for attribute in node.attribute for each in [attribute.g, *attribute.graphs] if each.node):
        own = {each.name for each in [*graph.input, *graph.initializer]}
        own |= {name for inner in graph.node for name in inner.output}
        found += [name for inner in graph.node for name in reads(inner) if name not in own]
    return list(dict.fromkeys(found))


def needed(nodes: Iterable[onnx.NodeProto], tensors: Iterable[str]) -> list[onnx.NodeProto]:
    """Those that the tensors depend on, each after the nodes that it reads."""
    return _needed({name: node for node in nodes for name in node.output}, tensors)


def _needed(writers: Mapping[str, onnx.NodeProto], tensors: Iterable[str]) -> list[onnx.NodeProto]:
    ordered, seen, pending = [], set(), [(name, False) for name in reversed(list(tensors))]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            ordered.append(writers[name])
        elif name in writers and name not in seen:
            seen.update(writers[name].output)
            pending += [(name, True), *((each, False) for each in reversed(reads(writers[name])))]
    return ordered


class Model:
    """External weights stay in their files until a step needs them."""

    def __init__(self, path: Path) -> None:
        self.path, self.proto = path, onnx.load_model_from_string(path.read_bytes())
        graph = self.proto.graph
        self.weights = {each.name: each for each in graph.initializer}
        self.sparse = {each.values.name: each for each in graph.sparse_initializer}
        self.outputs = [each.name for each in graph.output]
        self.inputs = {each.name: each for each in graph.input if each.name not in {*self.weights, *self.sparse}}
        self.constants: dict[str, onnx.NodeProto] = {}  # the writer of each tensor that no input affects
        self.steps = list(self._steps(needed(graph.node, self.outputs)))

    def _steps(self, nodes: list[onnx.NodeProto]) -> Iterator["Step"]:
        varying = set(self.inputs)
        for node in nodes:
            if (inputs := [name for name in reads(node) if name in varying]) or set(node.output) & set(self.outputs):
                varying.update(node.output)
                yield Step(self, node, inputs)
            else:
                self.constants.update(dict.fromkeys(node.output, node))

    def with_constants(self, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        return _needed(self.constants, [name for node in nodes for name in reads(node)]) + nodes


class Step:
    """One node, with the constants that it reads. Its session is made for the types that it is first given."""

    def __init__(self, model: Model, node: onnx.NodeProto, inputs: list[str]) -> None:
        self._model, self.node, self._lock = model, node, threading.Lock()
        self._session: Any = None
        self.name, self.type, self.inputs = name_of(node), node.op_type, inputs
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

        model, nodes = self._model, self._model.with_constants([self.node])
        used = dict.fromkeys(name for node in nodes for name in reads(node))
        graph = onnx.helper.make_graph(
            nodes,
            "step",
            [model.inputs.get(name) if value is None else _port(name, value) for name, value in feed.items()],  # type: ignore[misc]
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [model.weights[name] for name in used if name in model.weights],
            sparse_initializer=[model.sparse[name] for name in used if name in model.sparse],
        )
        versions = {"opset_imports": model.proto.opset_import, "ir_version": max(model.proto.ir_version, 4)}
        made = onnx.helper.make_model(graph, functions=model.proto.functions, **versions)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # several impacts are found at once instead
        options.enable_cpu_mem_arena = False  # or each step would keep its outputs' memory
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # to fold constants
        options.log_severity_level = 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.path.parent))
        return onnxruntime.InferenceSession(made.SerializeToString(), options, ["CPUExecutionProvider"])


def _port(name: str, value: Any) -> onnx.ValueInfoProto:
    dtype = (value[0] if value else np.zeros(0, np.float32)).dtype if isinstance(value, list) else value.dtype
    make = (
        onnx.helper.make_tensor_sequence_value_info if isinstance(value, list) else onnx.helper.make_tensor_value_info
    )
    return make(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)

"""Writes any set of an ONNX model's nodes as a model of its own. It never runs one, since that may crash."""

import contextlib
import posixpath
import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from benchfleet_protocol.errors import BadInput

from . import onnx_dependence, onnx_file
from .onnx_file import FindSibling
from .onnx_shapes import model_like
from .onnx_steps import name_of, needed

Values = Mapping[str, Any]  # arrays, by tensor


class SplittableModel:
    """A model whose nodes are numbered, each after those that it reads. Constant nodes count as weights."""

    def __init__(self, path: Path, find_sibling: FindSibling) -> None:
        self._model = model = onnx_file.outline(path)
        self._find_sibling = find_sibling
        self._file = onnx_file.Weights(path, find_sibling)
        graph = model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._outputs = {tensor.name: tensor for tensor in graph.output}
        self.inputs = {
            tensor.name: tensor for tensor in graph.input if tensor.name not in {*self._weights, *self._sparse}
        }
        computing = [node for node in graph.node if not self._take_as_weight(node)]
        self.nodes = needed(computing, [*self._outputs, *(name for node in computing for name in node.output if name)])
        self.names = list(map(name_of, self.nodes))
        self.writers = {name: number for number, node in enumerate(self.nodes) for name in node.output if name}
        self._reads = [list(dict.fromkeys(onnx_dependence.reads(node))) for node in self.nodes]
        self.parents = [{self.writers[name] for name in reads if name in self.writers} for reads in self._reads]
        self._readers: dict[str, set[int]] = defaultdict(set)
        for number, reads in enumerate(self._reads):
            for name in reads:
                self._readers[name].add(number)
        self._varying = onnx_dependence.varying(self.nodes, self.inputs)
        self._inferred = _inferred_types(model)
        types = {name: tensor.type.WhichOneof("value") for name, tensor in self._inferred.items()}
        self._containers = {name for name in self.writers if types.get(name) not in (None, "tensor_type")}
        self._is_dynamic = any(None in _fixed_sizes(tensor) for tensor in self.inputs.values())

    def _take_as_weight(self, node: onnx.NodeProto) -> bool:
        is_weight = (node.op_type, [attribute.name for attribute in node.attribute]) == ("Constant", ["value"])
        if is_weight := is_weight and len(node.output) == 1 and node.output[0] not in self._outputs:
            self._weights[node.output[0]] = node.attribute[0].t
            node.attribute[0].t.name = node.output[0]
        return is_weight

    def given_names(self) -> set[str]:
        """Returns the names of nodes and tensors, but for those that are also an operator's."""
        return {*self.names, *self.writers, *self.inputs, *self._weights} - {node.op_type for node in self.nodes}

    def cut_tensors(self, nodes: Collection[int]) -> list[str]:
        """Returns the tensors that these nodes read from other nodes."""
        return [name for name in self._read_by(nodes) if name in self.writers and self.writers[name] not in nodes]

    def with_containers_inside(self, nodes: frozenset[int]) -> frozenset[int]:
        """Adds the nodes that are needed for no sequence or map to be cut, since most engines take only tensors."""
        groups = [{self.writers[name], *self._readers[name]} for name in self._containers]
        while cut := [group for group in groups if group & nodes and group - nodes]:
            nodes = nodes.union(*cut)
        return nodes

    def _read_by(self, nodes: Collection[int]) -> list[str]:
        return list(dict.fromkeys(name for number in sorted(nodes) for name in self._reads[number]))

    def _leaving(self, nodes: Collection[int]) -> list[str]:
        """Returns the tensors that leave these nodes, and the outputs of a node that nothing reads."""
        tensors = []
        for number in sorted(nodes):
            outputs = [name for name in self.nodes[number].output if name]
            used = [name for name in outputs if name in self._outputs or self._readers[name]]
            tensors += [
                name
                for name in used or outputs
                if not used or name in self._outputs or self._readers[name].difference(nodes)
            ]
        return tensors

    def write(
        self,
        nodes: Collection[int],
        values: Values,
        path: Path,
        standalone: bool = False,
        outputs: Collection[str] = (),
    ) -> dict[str, Any]:
        """Writes these nodes as a model, and returns its inputs. `values` has every tensor that enters them.

        A weight or shape that was computed enters as a weight, since engines fold those. External weights are linked,
        unless the model is to be `standalone`. Those of `outputs` that the nodes give are added to its outputs.
        """
        read, cut = self._read_by(nodes), self.cut_tensors(nodes)
        entering = {name: self._typed(name, values[name]) for name in read if name in self.inputs or name in cut}
        folded = [name for name in cut if self._is_folded(name, nodes)]
        feed = {name: array for name, array in entering.items() if name not in folded}
        tensors = (name for name in self._leaving(nodes) if not (outputs and name in self._containers))
        leaving = list(dict.fromkeys([*tensors, *(name for name in outputs if self.writers[name] in nodes)]))
        inner = {name for name, number in self.writers.items() if number in nodes}.difference(leaving)
        graph = helper.make_graph(
            [self.nodes[number] for number in sorted(nodes)],
            "part",
            [self.inputs.get(name) or self._input(name, array) for name, array in feed.items()],
            [self._output(name, values) for name in leaving],
            [self._weights[name] for name in read if name in self._weights]
            + [numpy_helper.from_array(entering[name], name) for name in folded],
            value_info=[tensor for tensor in self._model.graph.value_info if tensor.name in inner],
            sparse_initializer=[self._sparse[name] for name in read if name in self._sparse],
        )
        self._save(_without_unused_functions(model_like(self._model, graph)), path, standalone)
        return feed

    def write_trivial(self, path: Path) -> None:
        """Writes a model with this one's IR version and opsets, and none of its nodes."""
        x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "part", [x], [y])
        path.write_bytes(model_like(self._model, graph).SerializeToString())

    def _is_folded(self, name: str, nodes: Collection[int]) -> bool:
        """Tells whether no input's values affect a tensor, though they do affect each of these nodes that reads it."""
        readers = (self.nodes[number] for number in self._readers[name] if number in nodes)
        return name not in self._varying and all(self._varying.intersection(node.output) for node in readers)

    def _typed(self, name: str, array: Any) -> Any:
        """Returns a tensor's values in the model's type for it, which an engine may have narrowed."""
        declared = self._inferred[name].type.tensor_type.elem_type if name in self._inferred else 0
        return array.astype(helper.tensor_dtype_to_np_dtype(declared), copy=False) if declared else array

    def _input(self, name: str, array: Any) -> onnx.ValueInfoProto:
        """Describes a tensor at a cut. A size that is open in the model stays so, or an engine would go another way."""
        sizes = _fixed_sizes(self._inferred[name]) if name in self._inferred else []
        if not self._is_dynamic:
            return _described(name, array, array.shape)
        known = sizes if len(sizes) == array.ndim else [None] * array.ndim
        return _described(name, array, [size and real for size, real in zip(known, array.shape, strict=True)])

    def _output(self, name: str, values: Values) -> onnx.ValueInfoProto:
        declared = self._outputs.get(name) or self._inferred.get(name) or onnx.ValueInfoProto(name=name)
        if name in values and not declared.type.tensor_type.HasField("shape"):
            array = self._typed(name, values[name])
            return _described(name, array, [None] * array.ndim)
        return declared

    def _save(self, model: onnx.ModelProto, path: Path, standalone: bool) -> None:
        self._file.fill(model, external=False)
        if standalone:
            with contextlib.suppress(BadInput):  # past 2 GiB, the weights stay in files of their own
                self._file.fill(model)
        places = filter(None, map(onnx_file.place_of, onnx_file.parts(model)))
        for location in {posixpath.normpath(place.location or "") for place in places}:
            (copy := path.parent / location).parent.mkdir(parents=True, exist_ok=True)
            if standalone:
                shutil.copyfile(self._find_sibling(location), copy)
            else:
                copy.symlink_to(self._find_sibling(location).absolute())
        path.write_bytes(model.SerializeToString())


def _described(name: str, array: Any, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _fixed_sizes(tensor: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.type.tensor_type.shape.dim]


def _without_unused_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drops the functions that nothing calls. They may hold weights, and the model is to be sent to others."""
    unused = {(function.domain, function.name, function.overload): function for function in model.functions}
    callers: list[Any] = [model.graph]
    for caller in callers:
        calls = (part for part in onnx_file.parts(caller) if isinstance(part, onnx.NodeProto))
        callers += [unused.pop(key) for call in calls if (key := (call.domain, call.op_type, call.overload)) in unused]
    for function in unused.values():
        model.functions.remove(function)
    return model


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    return {tensor.name: tensor for tensor in [*model.graph.value_info, *model.graph.output]}

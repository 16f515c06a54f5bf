"""Puts layers of the float model A into its quantised or fp16 form B, and drops what is then dead."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from benchfleet_protocol.errors import BadInput

from ..analysis.attribution import Segment
from .onnx_dependence import reads, subgraphs
from .onnx_steps import needed

PREFIX = "float/"  # of A's tensors
LARGE = 1 << 30  # bytes of weights, past which they get a file of their own


@dataclass(frozen=True)
class TensorLink:
    """How B holds one of A's tensors."""

    name: str
    dtype: np.dtype[Any]
    a_dtype: np.dtype[Any]
    scale: Sequence[float] | None = None  # and the zero point


class LayerReplacer:
    """Writes copies of B in which some layers are A's."""

    def __init__(self, a: Path, b: Path, links: Mapping[str, TensorLink]) -> None:
        """Loads both models. `links` has each of A's inputs and matched tensors."""
        self._b = onnx.load(b)
        self._links = links
        self._a = _in_opset_of(self._b, a)
        self._writers = {name: node for node in self._b.graph.node for name in node.output}
        self._readers = defaultdict(list)
        for node in self._b.graph.node:
            self._readers[next(iter(node.input), "")].append(node)

    def write(self, segments: Sequence[Segment], path: Path) -> None:
        """Writes B with these layers of A in it. They read each other directly, and everything else from B."""
        constants: list[onnx.TensorProto] = []
        fed = {name for segment in segments for name in segment.inputs} - {segment.tensor for segment in segments}
        nodes = [_prefixed(node) for node in self._a.graph.node]
        for node in nodes:
            node.output[:] = [f"{name}/unused" if name.removeprefix(PREFIX) in fed else name for name in node.output]
        nodes += [_conversion(self._links[name], name, constants, into_a=True) for name in sorted(fed)]
        replacing = [node for segment in segments for node in self._outputs(segment.tensor, constants)]
        replaced = {node.output[0] for node in replacing}

        model = onnx.ModelProto()
        model.CopyFrom(self._b)
        for node in model.graph.node:
            node.output[:] = [f"{name}/replaced" if name in replaced else name for name in node.output]
        kept = needed([*model.graph.node, *nodes, *replacing], [tensor.name for tensor in model.graph.output])
        self._fill(model.graph, kept, constants)
        is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGE
        path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # or it would be appended to
        onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")

    def _outputs(self, tensor: str, constants: list[onnx.TensorProto]) -> Iterator[onnx.NodeProto]:
        """Yields nodes that give A's value to all that read it in B, in whichever of its forms."""
        link = self._links[tensor]
        yield _conversion(link, tensor, constants, into_a=False)
        if (writer := self._writers[link.name]).op_type != "DequantizeLinear":
            return
        quantiser = self._writers.get(writer.input[0])
        if quantiser is None:
            return
        if quantiser.op_type != "QuantizeLinear":  # an integer operator, whose other readers want integers
            yield make_node("QuantizeLinear", [link.name, *writer.input[1:]], writer.input[:1])
            return
        others = [node for reader in self._readers[quantiser.input[0]] for node in self._readers[reader.output[0]]]
        forms = {node.output[0] for node in others if node.op_type == "DequantizeLinear"}
        forms |= {quantiser.input[0]} - {other.name for name, other in self._links.items() if name != tensor}
        yield from (make_node("Identity", [link.name], [name]) for name in sorted(forms - {link.name}))

    def _fill(self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto], constants: list[onnx.TensorProto]) -> None:
        """Replaces the graph's nodes, and keeps only the weights and inputs that they use."""
        used = {name for node in nodes for name in reads(node)} | {tensor.name for tensor in graph.output}
        dead = {tensor.name for tensor in graph.initializer} - used
        weights = [tensor for tensor in [*graph.initializer, *constants] if tensor.name in used]
        inputs = [tensor for tensor in graph.input if tensor.name not in dead]
        filled = onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, weights)
        filled.sparse_initializer.extend(graph.sparse_initializer)
        for tensor in self._a.graph.initializer:
            if PREFIX + tensor.name in used:
                filled.initializer.append(tensor)
                filled.initializer[-1].name = PREFIX + tensor.name
        names: set[str] = set()
        for (
            node
        ) in filled.node:  # A's nodes keep their names, so that profiles still match, unless B still has that name
            while node.name and node.name in names:
                node.name = PREFIX + node.name
            names.add(node.name)
        graph.CopyFrom(filled)


def _in_opset_of(b: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Loads A in B's opset, which quantisers raise. B gains the domains and functions that only A has."""
    a = onnx.load(path, load_external_data=False)
    current, wanted = ({opset.domain or "ai.onnx": opset.version for opset in model.opset_import} for model in (a, b))
    if current["ai.onnx"] != wanted["ai.onnx"]:
        try:
            a = onnx.version_converter.convert_version(a, wanted["ai.onnx"])
        except RuntimeError as error:
            raise BadInput(f"A cannot be converted to B's opset, {wanted['ai.onnx']}: {error}", "unsupported") from None
    onnx.load_external_data_for_model(a, str(path.parent))
    b.opset_import.extend(opset for opset in a.opset_import if (opset.domain or "ai.onnx") not in wanted)
    defined = {(function.domain, function.name) for function in b.functions}
    b.functions.extend(function for function in a.functions if (function.domain, function.name) not in defined)
    b.ir_version = max(b.ir_version, a.ir_version, 4)
    return a


def _conversion(link: TensorLink, tensor: str, constants: list[onnx.TensorProto], into_a: bool) -> onnx.NodeProto:
    """Returns a node that converts B's form of a tensor into A's, or the reverse. It adds its scale to `constants`."""
    source, target = (link.name, PREFIX + tensor) if into_a else (PREFIX + tensor, link.name)
    if link.dtype == link.a_dtype:
        return make_node("Identity", [source], [target])
    if link.scale is None or link.dtype.kind not in "iu":
        return make_node(
            "Cast", [source], [target], to=np_dtype_to_tensor_dtype(link.a_dtype if into_a else link.dtype)
        )
    names = [f"{PREFIX}{tensor}/{suffix}" for suffix in ("scale", "zero_point")]
    values = np.array(link.scale[0], link.a_dtype), np.array(link.scale[1], link.dtype)
    constants += map(onnx.numpy_helper.from_array, values, names)
    return make_node("DequantizeLinear" if into_a else "QuantizeLinear", [source, *names], [target])


def _prefixed(node: onnx.NodeProto) -> onnx.NodeProto:
    """Returns a copy of a node of A, with PREFIX before each tensor's name, in its subgraphs too."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for names in copy.input, copy.output:
        names[:] = [name and PREFIX + name for name in names]
    for graph in (graph for graph in subgraphs(copy) if graph.node):
        for inner in graph.node:
            inner.CopyFrom(_prefixed(inner))
        for tensor in *graph.input, *graph.output, *graph.initializer, *graph.value_info:
            tensor.name = PREFIX + tensor.name
    return copy

"""Loads a model into LiteRT's interpreter, and moves tensors in and out."""

from __future__ import annotations

import warnings
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

from ...faults import Fault
from ...recorder import Tensor
from .placement import Node, Placement


class Model:
    """An interpreter that is ready for inputs of these shapes."""

    def __init__(self, settings: Any, shapes: dict[str, list[int]], library: str | None, keep: bool = False) -> None:
        """`library` is the path of the delegate's. Without `keep`, tensors share memory and overwrite each other."""
        options = settings["options"]
        self.shapes, self._inputs, self._tensors = shapes, settings["input_tensors"], settings["tensors"]
        kernels = OpResolverType.BUILTIN if options["xnnpack"] else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that keeping every tensor takes memory
            self.interpreter = Interpreter(
                settings["model"],
                num_threads=options["threads"],
                experimental_op_resolver_type=kernels,
                experimental_preserve_all_tensors=keep,
            )
        self.types: dict[str, Any] = {}
        declared = {details["index"]: details for details in self.interpreter.get_input_details()}
        for name, index in self._inputs.items():
            self.types[name] = declared[index]["dtype"]
            if list(declared[index]["shape"]) != shapes[name]:
                self.interpreter.resize_tensor_input(index, shapes[name], strict=True)

        # Each delegate appends its partitions to the nodes. XNNPACK comes last, when the tensors are allocated.
        operators = self._nodes_from(0)
        if library:
            self._apply_delegate(options["delegate"], library, options["delegate_options"])
        named = self._nodes_from(len(operators))
        self.interpreter.allocate_tensors()
        xnnpack = self._nodes_from(len(operators) + len(named))
        if xnnpack and not options["xnnpack"]:
            raise Fault("this LiteRT applies a delegate of its own, though options.xnnpack is false")
        outputs = [self._tensors[name] for name in settings["output_names"]]
        self.placement = Placement(operators, named, xnnpack, outputs, settings["unpackers"])
        self.placement.check(options["delegate"])

    def _nodes_from(self, first: int) -> list[Node]:
        graph = self.interpreter._interpreter  # no public method lists the nodes
        return [
            Node(graph.NodeName(at), graph.NodeInputs(at).tolist(), graph.NodeOutputs(at).tolist())
            for at in range(first, graph.NumNodes())
        ]

    def _apply_delegate(self, name: str, library: str, options: dict[str, str]) -> None:
        """Does what `experimental_delegates` would, but after the inputs have their shapes.

        A later resizing would apply the delegate anew, together with XNNPACK, and mix up their partitions.
        """
        try:
            delegate = load_delegate(library, options)
        except (OSError, AttributeError, ValueError) as error:
            raise Fault(f"the delegate {name} cannot be loaded: {' '.join(str(error).split())}") from None
        self.interpreter._delegates.append(delegate)  # which then outlives the interpreter
        self.interpreter._interpreter.ModifyGraphWithDelegate(delegate._get_native_delegate_pointer())

    def feed(self, arrays: dict[str, Any]) -> None:
        for name, index in self._inputs.items():
            self.interpreter.set_tensor(index, arrays[name])

    def read(self, name: str) -> Tensor:
        """Returns a copy of an output, or of a tensor that is kept."""
        return Tensor.from_numpy(self.interpreter.get_tensor(self._tensors[name]))

    def read_layer(self, name: str) -> Tensor | None:
        """Returns a copy of a tensor that is kept, or None if it holds no numbers that can be trusted."""
        index, placement = self._tensors[name], self.placement
        is_dead = placement.writer.get(index) not in placement.used
        if index in placement.hidden or (is_dead and (placement.named or placement.xnnpack)):
            return None
        try:
            array = self.interpreter.get_tensor(index)
        except ValueError:
            return None
        return Tensor.from_numpy(array) if array.dtype.kind in "biuf" else None

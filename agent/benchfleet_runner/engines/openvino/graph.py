"""Runs the steps of a model that generates tokens, without copying its cache."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import openvino as ov

from ...session import Graph

USE_CACHE = "use_cache_branch"
Run = Callable[[Dict[str, Any]], Tuple[List[Any], Any]]


def branches(model: Any) -> list[Any]:
    """Returns a merged decoder as its first step and its later ones, and any other model alone.

    OpenVINO cannot compile the If around the two, whose outputs have no fixed rank. A constant condition removes it.
    """
    if not any(USE_CACHE in port.get_names() for port in model.inputs):
        return [model]
    copies = [model.clone(), model.clone()]
    for copy, is_later in zip(copies, (False, True)):
        condition = copy.input(USE_CACHE)
        for reader in condition.get_target_inputs():
            reader.replace_source_output(ov.op.Constant(np.array([is_later])).output(0))
        copy.remove_parameter(condition.get_node())
    return copies


class MergedGraph(Graph):
    """The two branches of a merged decoder."""

    def __init__(self, first: Graph, later: Graph) -> None:
        self._branches = first, later

    def runner(self, carried: list[str], read: str | None) -> Run:
        first, later = (branch.runner(carried, read) for branch in self._branches)
        return lambda feed: later(feed) if feed[USE_CACHE][0] else first(feed)


class OpenVinoGraph(Graph):
    """Two requests that take turns, so that the outputs of one are the inputs of the other."""

    def __init__(self, compiled: Any) -> None:
        self._inputs = {name: at for at, port in enumerate(compiled.inputs) for name in port.get_names()}
        self._outputs = {name: at for at, port in enumerate(compiled.outputs) for name in port.get_names()}
        self._requests = itertools.cycle([compiled.create_infer_request() for _ in range(2)])

    def runner(self, carried: list[str], read: str | None) -> Run:
        places = [self._outputs[name] for name in carried]

        def run(feed: dict[str, Any]) -> tuple[list[Any], Any]:
            request = next(self._requests)
            for name, value in feed.items():
                if name in self._inputs:  # it drops those that nothing reads
                    tensor = (
                        ov.Tensor(value, shared_memory=bool(value.size)) if isinstance(value, np.ndarray) else value
                    )
                    request.set_input_tensor(self._inputs[name], tensor)
            request.infer(share_outputs=True)
            logits = request.get_output_tensor(self._outputs[read]).data if read else None
            return [request.get_output_tensor(at) for at in places], logits

        return run

    def keep(self, tensor: Any) -> Any:
        return ov.Tensor(tensor.data)  # a copy

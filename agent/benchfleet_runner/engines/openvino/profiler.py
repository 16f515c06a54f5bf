"""Turns OpenVINO's performance counters into a time for each layer and inference, under the model's own names."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from ...kernel_nodes import Graph
from ...onnx_nodes import Node
from ...profiling import Layer

MICROSECOND = timedelta(microseconds=1)


class Profiler:
    """Runs one inference at each call, and returns its layers."""

    def __init__(self, request: Any, graph: Graph, kernels: dict[str, dict[str, str]], averages: bool) -> None:
        """`averages` says that the device's counters are means over all its inferences, as on a CPU or a GPU."""
        self._request, self._graph, self._kernels, self._averages = request, graph, kernels, averages
        self._count = 0
        self._totals_us: dict[str, int] = {}
        self._origins: dict[str, tuple[str, list[str]]] = {}

    def __call__(self) -> list[Layer]:
        self._request.infer(share_outputs=True)
        self._count += 1
        counters = [counter for counter in self._request.profiling_info if counter.status.name == "EXECUTED"]
        if any(counter.node_name not in self._origins for counter in counters):
            self._origins.update(origins(self._graph, [counter.node_name for counter in counters], self._kernels))
        return [self._layer(counter) for counter in counters]

    def _layer(self, counter: Any) -> Layer:
        name, nodes = self._origins[counter.node_name]
        time_us = counter.real_time // MICROSECOND
        if not self._averages:
            return Layer(name, 1000 * time_us, counter.node_type, nodes)
        # The mean is rounded to a microsecond, so the nth time is known only to n of them.
        before_us, self._totals_us[counter.node_name] = self._totals_us.get(counter.node_name, 0), self._count * time_us
        return Layer(name, 1000 * (self._count * time_us - before_us), counter.node_type, nodes, 1000 * self._count)


def origins(graph: Graph, executed: list[str], kernels: dict[str, dict[str, str]]) -> dict[str, tuple[str, list[str]]]:
    """Returns a name for each kernel that ran, and the model's nodes that it covers.

    OpenVINO lists only some of those. A MatMul with its bias is listed as the Add alone, and the graph gives the rest.
    """
    named = [_place(graph, kernel) for kernel in executed]
    owners = {at: number for number, at in enumerate(named) if at is not None}
    for number, kernel in enumerate(executed):
        for name in kernels.get(kernel, {}).get("originalLayersNames", "").split(","):
            if (at := _place(graph, name)) is not None:
                owners.setdefault(at, number)
    covered = graph.node_names(owners)
    names = {}
    for number, (kernel, at) in enumerate(zip(executed, named)):
        nodes = covered.get(number, [])
        own = None if at is None else graph.nodes[at].name or graph.nodes[at].outputs[0]
        names[kernel] = own if own and own in nodes else nodes[-1] if nodes else kernel, nodes
    return names


def _place(graph: Graph, name: str) -> int | None:
    """Returns the place of the node that an OpenVINO operation is called after, as /conv/Conv/WithoutBiases is."""
    for candidate in name, name.rpartition("/")[0]:
        at = graph.by_name.get(candidate, graph.writer.get(candidate))
        if candidate and at is not None:
            return at
    return None


def graph_of(model: Any) -> Graph:
    """Returns the graph of an IR model. An operation's name stands for its outputs."""
    nodes = [
        Node(
            op.friendly_name,
            op.get_type_name(),
            [port.get_node().friendly_name for port in op.input_values()],
            [op.friendly_name],
        )
        for op in model.get_ordered_ops()
        if op.get_type_name() not in ("Constant", "Parameter", "Result")
    ]
    return Graph(nodes, [parameter.friendly_name for parameter in model.get_parameters()])

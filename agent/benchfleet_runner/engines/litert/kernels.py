"""Shares the operators of one partition out among XNNPACK's kernels, which tell only their kind and their order.

XNNPACK keeps the operators' order, and has one kernel for each product: a convolution or a matrix multiplication.
So those are paired first. What lies between two of them is paired where its kinds agree, and else is one layer.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .placement import Placement
from .profiler import cannot_profile

WITHOUT_XNNPACK = "with options.xnnpack=false every operator is timed on its own"
# How the name of each operator's kernel starts.
_PRODUCTS = {
    "CONV_2D": ("Convolution", "Fully Connected", "Dynamic Fully Connected"),
    "DEPTHWISE_CONV_2D": ("Convolution",),
    "TRANSPOSE_CONV": ("Deconvolution",),
    "Convolution2DTransposeBias": ("Deconvolution",),
    "FULLY_CONNECTED": ("Fully Connected", "Dynamic Fully Connected", "Batch Matrix Multiply"),
    "BATCH_MATMUL": ("Batch Matrix Multiply", "Fully Connected", "Dynamic Fully Connected"),
}
_OTHERS = {
    "ADD": ("Add (",),
    "SUB": ("Subtract (",),
    "MUL": ("Multiply (",),
    "DIV": ("Divide (",),
    "SQUARED_DIFFERENCE": ("Squared Difference (",),
    "SQUARE": ("Square (",),
    "SQRT": ("Square Root (",),
    "RSQRT": ("Reciprocal Square Root (",),
    "GELU": ("GELU (", "ApproxGELU ("),
    "HARD_SWISH": ("HardSwish (",),
    "LOGISTIC": ("Sigmoid (",),
    "TANH": ("TanH (",),
    "SOFTMAX": ("Softmax (",),
    "MEAN": ("Mean (",),
    "SUM": ("Sum (",),
    "MAX_POOL_2D": ("Max Pooling (",),
    "AVERAGE_POOL_2D": ("Average Pooling (",),
    "RESIZE_BILINEAR": ("Resize Bilinear (",),
    "TRANSPOSE": ("Transpose (",),
}
_ACTIVATIONS = "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"
_CONVERSIONS = "QUANTIZE", "DEQUANTIZE", "CAST"
_PREPARES_PRODUCT = r"Pack|Convert \(.*Q(DU?|P)8"  # kernels that pack or quantise its input


@dataclass
class Group:
    """Operators by their places in the model, and the kernels that compute them by theirs in the partition."""

    operators: list[int] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)
    fused: list[int] = field(default_factory=list)  # the activations and paddings that have no kernel


class Partition:
    """The operators of a partition, and the names of the kernels that ran for it."""

    def __init__(self, placement: Placement, operators: list[int], kernels: list[str]) -> None:
        self._placement, self._operators, self._kernels = placement, operators, kernels
        self._types = {at: placement.operators[at].type for at in operators}

    def groups(self) -> list[Group]:
        """Returns groups with every kernel in one, and never two products. Raises if that cannot be done."""
        whole = Group(self._operators, list(range(len(self._kernels))))
        pieces = self._split(whole, _PRODUCTS)
        if pieces is None or (self._may_be_reordered() and not self._is_chain(pieces[1::2])):
            raise cannot_profile("XNNPACK's kernels cannot be matched with the model's operators", WITHOUT_XNNPACK)
        groups: list[Group] = []
        fused: list[int] = []
        for between, product in zip(pieces[::2], [*pieces[1::2], Group()]):
            fused += self._take_fused(between)
            while product.kernels and between.kernels and self._prepares_product(between):
                product.kernels.append(between.kernels.pop())
            groups += [*(self._split(between, _OTHERS) or [between]), product]
        groups = self._with_own_activations([group for group in groups if group.kernels])
        self._give_fused(fused, groups)
        return groups

    def _split(self, group: Group, kinds: dict[str, tuple[str, ...]]) -> list[Group] | None:
        """Pairs the operators and kernels of these kinds in order, or returns None if they do not agree.

        The pairs are every second group, and the others have what comes before, between and after them.
        """
        starts = tuple(start for names in kinds.values() for start in names)
        operators = [n for n, at in enumerate(group.operators) if self._types[at] in kinds]
        kernels = [n for n, at in enumerate(group.kernels) if self._kernels[at].startswith(starts)]
        if len(operators) != len(kernels):
            return None
        pieces, operator_from, kernel_from = [], 0, 0
        for operator, kernel in zip(operators, kernels):
            if not self._kernels[group.kernels[kernel]].startswith(kinds[self._types[group.operators[operator]]]):
                return None
            pieces.append(Group(group.operators[operator_from:operator], group.kernels[kernel_from:kernel]))
            pieces.append(Group([group.operators[operator]], [group.kernels[kernel]]))
            operator_from, kernel_from = operator + 1, kernel + 1
        return [*pieces, Group(group.operators[operator_from:], group.kernels[kernel_from:])]

    def _may_be_reordered(self) -> bool:
        """Tells whether XNNPACK appended a kernel when it optimised. What needs that kernel may then come later."""
        conversions = sum(kind in _CONVERSIONS for kind in self._types.values())
        converts = sum(name.startswith("Convert") and not re.match(_PREPARES_PRODUCT, name) for name in self._kernels)
        is_dequantised = "DEQUANTIZE" in self._types.values()
        return converts > conversions or any(
            name.startswith("Pack") or (is_dequantised and re.match("Batch Matrix.*QC8W", name))
            for name in self._kernels
        )

    def _is_chain(self, products: list[Group]) -> bool:
        """Tells whether each product needs the one before, so that they can run in only one order."""
        places = [product.operators[0] for product in products]
        nodes, leading_to = self._placement.operators, self._placement.leading_to
        return all(before in leading_to(nodes[after].inputs) for before, after in zip(places, places[1:]))

    def _take_fused(self, group: Group) -> list[int]:
        """Removes the activations and the paddings, if the group has no kernel that could be theirs."""
        fused: list[int] = []
        for kinds, starts in (_ACTIVATIONS, ("Clamp", "Invalid Unary", "Unary")), (("PAD",), ("Constant Pad",)):
            if not any(self._kernels[at].startswith(starts) for at in group.kernels):
                fused += [at for at in group.operators if self._types[at] in kinds]
        group.operators = [at for at in group.operators if at not in fused]
        return fused

    def _prepares_product(self, between: Group) -> bool:
        """Tells whether the group's last kernel is a part of the product that follows."""
        name = self._kernels[between.kernels[-1]]
        flattens = name.startswith("Static Reshape") and all(self._types[at] in _OTHERS for at in between.operators)
        return flattens or bool(re.match(_PREPARES_PRODUCT, name))

    def _with_own_activations(self, groups: list[Group]) -> list[Group]:
        """Joins a clamp that has no operator to the group before it, whose operator has that activation in it."""
        joined: list[Group] = []
        for group in groups:
            if joined and not group.operators and all(self._kernels[at].startswith("Clamp") for at in group.kernels):
                joined[-1].kernels += group.kernels
            else:
                joined.append(group)
        return joined

    def _give_fused(self, fused: list[int], groups: list[Group]) -> None:
        """Gives an activation to the group that computes its input, and a padding to the one that reads it."""
        nodes, writer = self._placement.operators, self._placement.writer
        owners = {at: group for group in groups for at in group.operators}
        readers = {tensor: at for at in self._operators for tensor in nodes[at].inputs}
        for at in fused:
            host = readers.get(nodes[at].outputs[0]) if self._types[at] == "PAD" else writer.get(nodes[at].inputs[0])
            if host is not None and host in owners:
                owners[at] = owners[host]
                owners[at].fused.append(at)

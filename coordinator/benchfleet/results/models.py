"""A model's inputs, outputs and layers."""

from dataclasses import dataclass, field
from typing import Any

from benchfleet_protocol import serde

from .base import Result, Row, flat_rows


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A size is a number, a symbol or None; `shape` is None if even the rank is unknown."""

    name: str
    dtype: str
    shape: list[Any] | None
    container: str = "tensor"  # or sequence, map, optional, "optional sequence", ...
    scale: float | None = field(default=None, metadata=serde.key(omit_none=True))  # of quantised integers
    zero_point: int | None = field(default=None, metadata=serde.key(omit_none=True))

    def known_sizes(self) -> list[int | None]:
        """Returns the shape with None in place of each symbol."""
        return [size if isinstance(size, int) else None for size in self.shape or []]


@dataclass(frozen=True)
class LayerSpec:
    """A layer with one of its outputs. Only TIDL and LiteRT give `dtype`, and only TIDL `group`."""

    name: str
    type: str
    shape: list[Any] | None
    output: str | None
    dtype: str | None = None
    group: int | None = field(default=None, metadata=serde.key(omit_none=True))
    scale: float | None = field(default=None, metadata=serde.key(omit_none=True))
    zero_point: int | None = field(default=None, metadata=serde.key(omit_none=True))


@dataclass(frozen=True, repr=False)
class ModelInfo(Result):
    """What a model declares, with a row for each input, output and layer."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    layers: list[LayerSpec]

    _repr_fields = "inputs", "outputs", "layers"

    def _rows(self) -> list[Row]:
        ends = flat_rows(self.inputs, role="input") + flat_rows(self.outputs, role="output")
        return ends + flat_rows(self.layers, role="layer")

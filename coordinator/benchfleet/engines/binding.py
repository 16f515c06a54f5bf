"""Fits a spec's dimensions, shapes and input files to the inputs that a model declares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape, shared_batch

from ..formats.dimensions import Dimensions
from ..journal.dtypes import byte_size, is_extended
from ..results import RunWarning
from ..results.models import TensorSpec
from .base import Prepared
from .setup import Data, Input, Setup
from .sources import FileResolver

MAX_INPUT = 64 << 30
_SAMPLES = "the first sample"
_UNSET = Input.model_construct()


class Binding:
    """`inputs` has the runner's description of each: a tensor, a list of them, or None for an empty optional."""

    def __init__(
        self, ports: list[TensorSpec], setup: Setup, sources: FileResolver, outputs: Sequence[str] = ()
    ) -> None:
        self._sources = sources
        self._sizes = Dimensions(ports)
        for name, size in setup.dims.items():
            self._sizes.offer(name, size, f"dims.{name}")
        self.symbols = self._sizes.names
        self.files: dict[str, Blob] = {}
        self.warnings: list[RunWarning] = []
        self._outputs = outputs
        self._names = names = [port.name for port in ports]
        for name in setup.inputs:
            if name not in names:
                raise BadInput(f"inputs.{name}: {setup.model} has no such input; {suggest(name, names)}")

        # Inputs that bring a shape go first, so that the symbols which they settle hold for the rest.
        def brings_shape(port: TensorSpec) -> bool:
            given = setup.inputs.get(port.name, _UNSET)
            return given.shape is not None or bool(given.file and not is_raw(Path(given.file)))

        self.inputs: dict[str, Any] = dict.fromkeys(names)
        self._free: dict[str, list[int]] = {}
        for port in sorted(ports, key=brings_shape, reverse=True):
            if setup.data and not brings_shape(port):
                self._follow_samples(port, setup.data, len(ports))
            try:
                self.inputs[port.name] = self._bind(port, setup.inputs.get(port.name, _UNSET))
            except BadInput as error:
                raise error.within(f"input {port.name} of {setup.model}") from None
        self._refuse_nothing_to_run(setup)
        for told in self._sizes.mismatches():
            self.warnings.append(RunWarning("dim_mismatch", f"The sizes are as given: {told}."))

    def _refuse_nothing_to_run(self, setup: Setup) -> None:
        """A cache may be empty, but a batch of 0 would time no work."""
        zeros = [name for name, size in setup.dims.items() if not size and name in self.symbols]
        if zeros and all(isinstance(each, dict) and 0 in each["shape"] for each in self.inputs.values()):
            raise BadInput(
                f"dims.{zeros[0]}: should be greater than or equal to 1, since with 0 every input is empty; "
                "to time that, give the shapes with --shape"
            )

    def _follow_samples(self, port: TensorSpec, data: Data, inputs: int) -> None:
        """A size that the spec leaves open is timed as the first sample has it, and may differ between samples."""
        from .data import first_shapes

        shapes = first_shapes(data, self._sources)
        first = next(iter(shapes.values())) if len(shapes) == inputs == 1 else shapes.get(port.name, [])
        for axis, name in enumerate(port.shape or []):
            is_open = name is None or (isinstance(name, str) and self._is_open(name))
            if is_open and (axis or data.whole):
                self._free.setdefault(port.name, []).append(axis)
                if name and (back := len(port.shape or []) - axis) <= len(first):
                    self._sizes.offer(name, first[-back], _SAMPLES)

    def _is_open(self, name: str) -> bool:
        if self._sizes.unset(name):
            return True
        own = [name] if self._sizes.origin(name) else self._sizes.symbols(name)
        return any(self._sizes.origin(each) == _SAMPLES for each in own)

    def prepared(
        self, files: dict[str, Blob], settings: dict[str, Any], conditions: dict[str, Any], kinds: list[str]
    ) -> Prepared:
        """With what the inputs add."""
        shapes = {name: each["shape"] for name, each in self.inputs.items() if isinstance(each, dict)}
        batch = shared_batch(shapes) if len(shapes) == len(self.inputs) else None
        conditions = {**conditions, "shapes": shapes}
        inputs = {
            name: {**each, "free": self._free.get(name, [])} if isinstance(each, dict) else each
            for name, each in self.inputs.items()
        }
        return Prepared(
            files={**files, **self.files},
            settings=settings,
            conditions=conditions,
            kinds=kinds,
            batch=batch,
            warnings=self.warnings,
            dims=self.symbols,
            inputs=inputs,
        )

    def _bind(self, port: TensorSpec, given: Input) -> Any:
        if port.dtype == "unknown" or port.dtype.startswith(("complex", "float6_")):
            raise BadInput(f"a {port.container} of type {port.dtype} cannot be fed from Python")
        if given.file and given.range:
            raise BadInput("it has both a file and a range, and the range would have no effect")
        path = self._sources.locate(given.file) if given.file else None
        if "sequence" in port.container and not (path and path.suffix.lower() == ".pb"):
            raise BadInput("a sequence cannot be generated; give it as an ONNX .pb file with --input")
        if path is None:
            return {
                "dtype": port.dtype,
                "shape": self._shape(port, given),
                "range": _checked_range(port.dtype, given.range),
            }
        return self._from_file(port, given, path)

    def _shape(self, port: TensorSpec, given: Input) -> list[int]:
        shape = self._default_shape(port) if given.shape is None else self._fit(port, given.shape, "its shape")
        if byte_size(port.dtype, shape) > MAX_INPUT:
            raise BadInput(f"{format_shape(shape)} values of {port.dtype} are past the limit of 64 GiB")
        return shape

    def _from_file(self, port: TensorSpec, given: Input, path: Path) -> Any:
        from ..formats import input_files  # late, as numpy is: most specs need neither before they are submitted

        if is_raw(path):
            shape = self._shape(port, given)
            raw = self._sources.memoize(
                (path, port.dtype, *shape), lambda: self._ship(input_files.read_raw(path, port.dtype, shape))
            )
            return self._described(port, raw, path)
        shipped = self._sources.memoize(
            (path, port.name, port.container, port.dtype, *self._names, *self._outputs),
            lambda: self._ship(
                input_files.narrowed(input_files.read(path, port, self._names, self._outputs), port.dtype, path)
            ),
        )
        if isinstance(shipped, list):
            return [self._described(port, item, path) for item in shipped]
        if shipped is not None:
            if given.shape is not None and given.shape != shipped[1]:
                raise BadInput(f"{path} has the shape {format_shape(shipped[1])}, not {format_shape(given.shape)}")
            self._fit(port, shipped[1], str(path))
        return shipped and self._described(port, shipped, path)

    def _ship(self, value: Any) -> Any:
        """An array's type, shape and blob."""
        from ..journal import tensors

        if isinstance(value, list):
            return [self._ship(item) for item in value]
        if value is None:
            return None
        return tensors.type_name(value), list(value.shape), self._sources.blob_of(tensors.encode(value))

    def _described(self, port: TensorSpec, shipped: tuple[str, list[int], Blob], path: Path) -> dict[str, Any]:
        dtype, shape, blob = shipped
        if dtype != port.dtype:
            raise BadInput(f"{path} holds {dtype} but the model takes {port.dtype}; convert it with astype")
        name = input_file_name(blob)
        self.files[name] = blob
        return {"dtype": dtype, "shape": shape, "file": name}

    def _fit(self, port: TensorSpec, shape: list[int], origin: str) -> list[int]:
        declared = [None] * len(shape) if port.shape is None else port.shape
        fixed_differ = any(isinstance(want, int) and want != size for want, size in zip(declared, shape, strict=False))
        if len(declared) != len(shape) or fixed_differ:
            raise BadInput(f"{origin} is {format_shape(shape)}, but the model takes {format_shape(declared)}")
        for name, size in zip(declared, shape, strict=True):
            if isinstance(name, str):
                self._sizes.give(name, size, f"input {port.name}", origin)
        return shape

    def _default_shape(self, port: TensorSpec) -> list[int]:
        if port.shape is None:
            raise BadInput(f"the model does not declare its shape; give one with --shape {port.name}=...")
        for name in (size for size in port.shape if isinstance(size, str)):
            while symbol := self._sizes.unset(name):
                size = self._sizes.default(symbol)
                self._warn(f"The dimension {symbol} was not set, so it is {size}. Set it with --dim {symbol}=N.")
        shape = [
            self._sizes.size(size) if isinstance(size, str) else 1 if size is None else size for size in port.shape
        ]
        if None in port.shape:
            self._warn(f"{port.name} has unnamed dimensions, so it is {format_shape(shape)}. Set it with --shape.")
        return shape

    def _warn(self, message: str) -> None:
        self.warnings.append(RunWarning("dim_defaulted", message))


def input_file_name(blob: Blob) -> str:
    """Returns the name that an input's values have among a task's files."""
    return f"inputs/{blob.sha256[:16]}.bin"


def is_raw(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz", ".pb")


def _checked_range(dtype: str, bounds: list[int | float] | None) -> list[int | float] | None:
    if bounds is None:
        return None
    import numpy as np

    if dtype == "string" or (is_extended(dtype) and dtype != "bfloat16"):
        raise BadInput(f"a range cannot be applied to {dtype}; give the values in a file")
    low, high = bounds
    if "float" in dtype:
        most: float = float(np.finfo(np.float32 if dtype == "bfloat16" else dtype).max)
        least = -most
    else:
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low != int(low) or high != int(high):
            raise BadInput(f"the range of {dtype} values must be whole numbers, got {bounds}")
    if not least <= low <= high <= most:
        raise BadInput(f"the range {bounds} must run from low to high, within {dtype}'s {least:g} to {most:g}")
    return bounds

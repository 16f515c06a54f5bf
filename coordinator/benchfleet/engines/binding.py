"""Fits a spec's dimensions, shapes and input files to the inputs that a model declares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.units import format_shape, shared_batch
from benchfleet_runner.sizes import byte_size

from ..formats.dimensions import Dimensions
from ..journal.dtypes import is_extended
from ..results import RunWarning
from ..results.models import TensorSpec
from .prepared import Prepared
from .setup import Data, Input, Setup
from .sources import FileResolver

MAX_INPUT = 64 << 30
_SAMPLES = "the first sample"
_UNSET = Input.model_construct()


class Binding:
    """The type, shape and source of values of each of a model's inputs.

    `inputs` has the runner's description of each: a tensor, a list of tensors, or None for an empty optional.
    """

    def __init__(
        self, tensors: list[TensorSpec], setup: Setup, sources: FileResolver, outputs: Sequence[str] = ()
    ) -> None:
        self._sources = sources
        self._sizes = Dimensions(tensors)
        for name, size in setup.dims.items():
            self._sizes.offer(name, size, f"dims.{name}")
        self.symbols = self._sizes.names
        self.files: dict[str, Blob] = {}
        self.warnings: list[RunWarning] = []
        self._outputs = outputs
        self._names = names = [tensor.name for tensor in tensors]
        for name in setup.inputs:
            if name not in names:
                raise BadInput(
                    f"inputs.{name}: {setup.model} has no such input; {suggest(name, names)}", "unknown_name"
                )

        # Inputs that bring a shape go first, so that the symbols which they settle hold for the rest.
        def brings_shape(tensor: TensorSpec) -> bool:
            given = setup.inputs.get(tensor.name, _UNSET)
            return given.shape is not None or bool(given.file and not is_raw(Path(given.file)))

        self.inputs: dict[str, Any] = dict.fromkeys(names)
        self._free: dict[str, list[int]] = {}
        for tensor in sorted(tensors, key=brings_shape, reverse=True):
            if setup.data and not brings_shape(tensor):
                self._follow_samples(tensor, setup.data, len(tensors))
            try:
                self.inputs[tensor.name] = self._bind(tensor, setup.inputs.get(tensor.name, _UNSET))
            except BadInput as error:
                raise error.within(f"input {tensor.name} of {setup.model}") from None
        self._refuse_nothing_to_run(setup)
        for mismatch in self._sizes.mismatches():
            self.warnings.append(RunWarning("dim_mismatch", f"The sizes are as given: {mismatch}."))

    def _refuse_nothing_to_run(self, setup: Setup) -> None:
        """Refuses a dimension of 0 that empties every input. A cache may be empty, but a batch of 0 does no work."""
        zeros = [name for name, size in setup.dims.items() if not size and name in self.symbols]
        if zeros and all(isinstance(value, dict) and 0 in value["shape"] for value in self.inputs.values()):
            raise BadInput(
                f"dims.{zeros[0]}: should be greater than or equal to 1, since with 0 every input is empty; "
                "to time that, give the shapes with `shapes`",
                "invalid_value",
            )

    def _follow_samples(self, tensor: TensorSpec, data: Data, input_count: int) -> None:
        """Takes each size that the spec leaves open from the first sample, for timing. Other samples may differ."""
        from .data import first_shapes

        shapes = first_shapes(data, self._sources)
        first = next(iter(shapes.values())) if len(shapes) == input_count == 1 else shapes.get(tensor.name, [])
        for axis, name in enumerate(tensor.shape or []):
            is_open = name is None or (isinstance(name, str) and self._is_open(name))
            if is_open and (axis or data.whole):
                self._free.setdefault(tensor.name, []).append(axis)
                if name and (from_end := len(tensor.shape or []) - axis) <= len(first):
                    self._sizes.offer(name, first[-from_end], _SAMPLES)

    def _is_open(self, name: str) -> bool:
        """Tells whether the samples decide a dimension, because the spec does not."""
        if self._sizes.unset(name):
            return True
        symbols = [name] if self._sizes.origin(name) else self._sizes.symbols(name)
        return any(self._sizes.origin(symbol) == _SAMPLES for symbol in symbols)

    def prepared(
        self, files: dict[str, Blob], settings: dict[str, Any], conditions: dict[str, Any], kinds: list[str]
    ) -> Prepared:
        """Returns a `Prepared` of these arguments, with the inputs' files, shapes and warnings added."""
        shapes = {name: value["shape"] for name, value in self.inputs.items() if isinstance(value, dict)}
        batch = shared_batch(shapes) if len(shapes) == len(self.inputs) else None
        conditions = {**conditions, "shapes": shapes}
        inputs = {
            name: {**value, "free": self._free.get(name, [])} if isinstance(value, dict) else value
            for name, value in self.inputs.items()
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

    def _bind(self, tensor: TensorSpec, given: Input) -> Any:
        """Returns the runner's description of one input."""
        if tensor.dtype == "unknown" or tensor.dtype.startswith(("complex", "float6_")):
            raise BadInput(f"a {tensor.container} of type {tensor.dtype} cannot be fed from Python", "unsupported")
        if given.file and given.range:
            raise BadInput("it has both a file and a range, and the range would have no effect", "conflict")
        path = self._sources.locate(given.file) if given.file else None
        if "sequence" in tensor.container and not (path and path.suffix.lower() == ".pb"):
            raise BadInput(
                "a sequence cannot be generated; give it as an ONNX .pb file with `inputs`", "missing_argument"
            )
        if path is None:
            return {
                "dtype": tensor.dtype,
                "shape": self._shape(tensor, given),
                "range": _checked_range(tensor.dtype, given.range),
            }
        return self._from_file(tensor, given, path)

    def _shape(self, tensor: TensorSpec, given: Input) -> list[int]:
        shape = self._default_shape(tensor) if given.shape is None else self._fit(tensor, given.shape, "its shape")
        if byte_size(tensor.dtype, shape) > MAX_INPUT:
            raise BadInput(f"{format_shape(shape)} values of {tensor.dtype} are past the limit of 64 GiB", "too_large")
        return shape

    def _from_file(self, tensor: TensorSpec, given: Input, path: Path) -> Any:
        from ..formats import input_files  # late, since it imports numpy, which most specs do not need

        if is_raw(path):
            shape = self._shape(tensor, given)
            raw = self._sources.memoize(
                (path, tensor.dtype, *shape), lambda: self._ship(input_files.read_raw(path, tensor.dtype, shape))
            )
            return self._described(tensor, raw, path)
        shipped = self._sources.memoize(
            (path, tensor.name, tensor.container, tensor.dtype, *self._names, *self._outputs),
            lambda: self._ship(
                input_files.narrowed(input_files.read(path, tensor, self._names, self._outputs), tensor.dtype, path)
            ),
        )
        if isinstance(shipped, list):
            return [self._described(tensor, item, path) for item in shipped]
        if shipped is not None:
            if given.shape is not None and given.shape != shipped[1]:
                raise BadInput(
                    f"{path} has the shape {format_shape(shipped[1])}, not {format_shape(given.shape)}", "conflict"
                )
            self._fit(tensor, shipped[1], str(path))
        return shipped and self._described(tensor, shipped, path)

    def _ship(self, value: Any) -> Any:
        """Stores an array as a blob, and returns its type, shape and blob. A list gives a list of those."""
        from ..journal import tensors

        if isinstance(value, list):
            return [self._ship(item) for item in value]
        if value is None:
            return None
        return tensors.type_name(value), list(value.shape), self._sources.blob_of(tensors.encode(value))

    def _described(self, tensor: TensorSpec, shipped: tuple[str, list[int], Blob], path: Path) -> dict[str, Any]:
        """Adds a stored array to the task's files, and returns the runner's description of it."""
        dtype, shape, blob = shipped
        if dtype != tensor.dtype:
            raise BadInput(
                f"{path} holds {dtype} but the model takes {tensor.dtype}; convert it with astype", "invalid_value"
            )
        name = input_file_name(blob)
        self.files[name] = blob
        return {"dtype": dtype, "shape": shape, "file": name}

    def _fit(self, tensor: TensorSpec, shape: list[int], origin: str) -> list[int]:
        """Checks a shape against the declared one, and settles the symbolic dimensions in it."""
        declared = [None] * len(shape) if tensor.shape is None else tensor.shape
        fixed_differ = any(isinstance(want, int) and want != size for want, size in zip(declared, shape, strict=False))
        if len(declared) != len(shape) or fixed_differ:
            raise BadInput(
                f"{origin} is {format_shape(shape)}, but the model takes {format_shape(declared)}", "invalid_value"
            )
        for name, size in zip(declared, shape, strict=True):
            if isinstance(name, str):
                self._sizes.give(name, size, f"input {tensor.name}", origin)
        return shape

    def _default_shape(self, tensor: TensorSpec) -> list[int]:
        if tensor.shape is None:
            raise BadInput(
                f"the model does not declare its shape; give one with `inputs.{tensor.name}.shape`", "missing_argument"
            )
        for name in (size for size in tensor.shape if isinstance(size, str)):
            while symbol := self._sizes.unset(name):
                size = self._sizes.default(symbol)
                self._warn(f"The dimension {symbol} was not set, so it is {size}. Set it with --dim {symbol}=N.")
        shape = [
            self._sizes.size(size) if isinstance(size, str) else 1 if size is None else size for size in tensor.shape
        ]
        if None in tensor.shape:
            self._warn(f"{tensor.name} has unnamed dimensions, so it is {format_shape(shape)}. Set it with --shape.")
        return shape

    def _warn(self, message: str) -> None:
        self.warnings.append(RunWarning("dim_defaulted", message))


def input_file_name(blob: Blob) -> str:
    """Returns the name that an input's values have among a task's files."""
    return f"inputs/{blob.sha256[:16]}.bin"


def is_raw(path: Path) -> bool:
    """Tells whether an input's file is bare bytes, with no type or shape of its own."""
    return path.suffix.lower() not in (".npy", ".npz", ".pb")


def _checked_range(dtype: str, bounds: list[int | float] | None) -> list[int | float] | None:
    if bounds is None:
        return None
    import numpy as np

    if dtype == "string" or (is_extended(dtype) and dtype != "bfloat16"):
        raise BadInput(f"a range cannot be applied to {dtype}; give the values in a file", "unsupported")
    low, high = bounds
    if "float" in dtype:
        most: float = float(np.finfo(np.float32 if dtype == "bfloat16" else dtype).max)
        least = -most
    else:
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low != int(low) or high != int(high):
            raise BadInput(f"the range of {dtype} values must be whole numbers, got {bounds}", "invalid_value")
    if not least <= low <= high <= most:
        raise BadInput(
            f"the range {bounds} must run from low to high, within {dtype}'s {least:g} to {most:g}", "invalid_value"
        )
    return bounds

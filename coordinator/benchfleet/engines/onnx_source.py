"""An ONNX model as the engines that take one need it: its inputs and the layers to dump."""

from pathlib import Path
from typing import Any

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util import scratch

from ..formats import composite, decoder, model_kinds, onnx_model
from ..results import RunWarning
from ..results.models import ModelInfo, TensorSpec
from .base import GENERATE_HINT, Engine, HealthCheck, add_options
from .binding import Binding
from .dumps import choose_layers, outputs_before
from .onnx_files import MODEL, ORT_MODEL, declared_by, files_of, lower, path_of
from .prepared import Prepared
from .setup import Setup
from .sources import FileResolver, identity


class Model:
    """An ONNX model with its inputs bound, and the settings and conditions that all its engines share."""

    def __init__(self, setup: Setup, sources: FileResolver, inputs: list[TensorSpec] | None = None) -> None:
        """Reads the model. `inputs` replace those that it declares, where an engine changes their types."""
        self._setup = setup
        path = path_of(setup.model, sources)
        self.declared = declared = declared_by(setup.model, sources)
        self.files = files_of(setup.model, path, sources)
        self.sha256 = identity(self.files)
        self.binding = Binding(inputs or declared.inputs, setup, sources, [tensor.name for tensor in declared.outputs])
        for name in declared.single_row_indices:
            if isinstance(value := self.binding.inputs.get(name), dict) and value.get("range", ()) is None:
                value["range"] = [0, 0]
        self.settings: dict[str, Any] = {
            "model": ORT_MODEL if ORT_MODEL in self.files else MODEL,
            "inputs": self.binding.inputs,
        }
        outputs = [tensor.name for tensor in declared.outputs]
        kept = outputs + (self.layers() if setup.collect.layers else [])
        self.settings["outputs_before"] = outputs_before(declared.tensors, outputs, kept)
        self.settings |= serde.dump(declared.links.among(kept))
        precisions = [*declared.precisions, "int8"] if declared.integer_ops else declared.precisions
        self.conditions = {
            "model_sha256": self.sha256,
            "model_precision": "+".join(dict.fromkeys(precisions)) or "fp32",
        }

    def prepared(
        self, files: dict[str, Blob], settings: dict[str, Any], conditions: dict[str, Any], kinds: list[str]
    ) -> Prepared:
        """Returns a `Prepared` of these arguments, with the model's inputs and outputs added."""
        prepared = self.binding.prepared(files, settings, conditions, kinds)
        if any(decoder.is_cache(tensor.name) for tensor in self.declared.inputs):
            message = "This is a decoder, so the figures are of one step with made-up inputs, not of generating tokens."
            prepared.warnings.insert(0, RunWarning("not_generating", f"{message} {GENERATE_HINT}"))
        outputs = self.declared.outputs
        prepared.outputs = (
            [tensor.name for tensor in outputs] if all(tensor.container == "tensor" for tensor in outputs) else None
        )
        return prepared

    def layers(self) -> list[str]:
        """Returns the tensors to dump, in the graph's order."""
        # Exporters start names with a slash, which nobody types.
        aliases = {name: name.lstrip("/") for name in self.declared.tensors}
        outputs = [tensor.name for tensor in self.declared.outputs]
        selected = choose_layers(self._setup, aliases, outputs)
        wanted = {*selected, *map(self.declared.links.seen_as.get, selected)}.difference(outputs)
        return [name for name in aliases if name in wanted]


class OnnxEngine(Engine):
    """An engine that takes ONNX models. As it stands, it takes those whose inputs and outputs are tensors."""

    models = "an ONNX model"

    def inspect(self, model: Path) -> ModelInfo:
        return inspect(model)

    def prepare(self, setup: Setup, options: Any, sources: FileResolver) -> Prepared:
        if setup.generate:
            from . import generation

            return add_options(generation.prepare(setup, sources, list(self.kinds)), options, sources)
        model_kinds.refuse_others(sources.locate(setup.model), model_kinds.ONNX)
        declared = declared_by(setup.model, sources)
        for tensor in declared.inputs + declared.outputs:
            if tensor.container != "tensor":
                raise BadInput(
                    f"{tensor.name} of {setup.model} is a {tensor.container}, and this engine takes only tensors; "
                    'use `engine="onnxruntime"`',
                    "unsupported",
                )
        model = Model(setup, sources)
        settings = {**model.settings, "output_names": [tensor.name for tensor in declared.outputs]}
        if setup.collect.layers:
            settings["dump"] = model.layers()
        return add_options(model.prepared(model.files, settings, model.conditions, list(self.kinds)), options, sources)

    def health_check(self, folder: Path, kind: str) -> HealthCheck | None:
        return health_check(folder)


def inspect(model: Path) -> ModelInfo:
    if not composite.recognises(model):
        return onnx_model.inspect(model)
    with scratch.folder() as folder:
        (lowered := folder / "lowered.onnx").write_bytes(lower(model))
        return onnx_model.inspect(lowered)


def health_check(folder: Path, for_dla: bool = False) -> HealthCheck:
    """Returns a spec for the product of a vector and a matrix, and its right output.

    A DLA takes it only in fp16, and as a convolution.
    """
    import numpy as np
    from onnx import helper, numpy_helper

    # Small whole numbers, so that the product is exact in any order of summing, and in fp16.
    dtype, name, pixel = (np.dtype("float16"), "dla", [1, 1]) if for_dla else (np.dtype("float32"), "health", [])
    weights, x = (np.arange(64 * 8).reshape(64, 8) % 7 - 3).astype(dtype), np.arange(64, dtype=dtype)[None]
    inputs, outputs = [
        [helper.make_tensor_value_info(tensor, helper.np_dtype_to_tensor_dtype(dtype), [1, size, *pixel])]
        for tensor, size in (("x", 64), ("y", 8))
    ]
    node = helper.make_node("Conv" if for_dla else "MatMul", ["x", "w"], ["y"])
    stored = numpy_helper.from_array(weights.T.reshape(8, 64, 1, 1) if for_dla else weights, "w")
    graph = helper.make_graph([node], "health", inputs, outputs, [stored])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    np.save(folder / f"{name}.npy", x.reshape(1, 64, *pixel))
    spec = {"model": str(folder / f"{name}.onnx"), "inputs": {"x": {"file": str(folder / f"{name}.npy")}}}
    return spec, {"y": (x.astype(float) @ weights).ravel().tolist()}

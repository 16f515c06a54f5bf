"""OpenVINO, for ONNX and IR models, on its CPU, GPUs and NPUs."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from benchfleet_protocol.errors import BadInput

from ...formats import onnx_file, openvino_ir
from ...formats.openvino_ir import Network
from ...results.models import ModelInfo, TensorSpec
from .. import onnx_files, onnx_source
from ..base import DUMP_KEYS, GENERATE_KEYS, INFERENCE_KEYS, PROFILE_KEYS, HealthCheck
from ..onnx_source import OnnxEngine
from ..prepared import Prepared
from ..setup import Setup, SpecModel, Threads
from ..sources import FileResolver

IR, WEIGHTS = "model/benchfleet-model.xml", "model/benchfleet-model.bin"


def _precision(value: object) -> object:
    """Also takes OpenVINO's own names, such as f32, and a list of one, as trtexec's flags give."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return re.sub(r"^f(?=\d)", "fp", str(value).strip().lower())


class Options(SpecModel):
    precision: Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(_precision)] = "fp32"
    threads: Threads | None = None
    pinning: bool | None = None  # of the CPU's threads to its cores


class OpenVino(OnnxEngine):
    options_type = Options
    models = "an OpenVINO IR model"
    suffixes = (".xml",)
    takes_folders = True
    kinds = "cpu", "gpu", "npu"
    spec_keys = INFERENCE_KEYS | PROFILE_KEYS | DUMP_KEYS | GENERATE_KEYS
    half_options: ClassVar = {"precision": "fp16"}

    def recognises(self, model: PurePath) -> bool:
        return super().recognises(model) or bool(openvino_ir.files_in(Path(model)))

    def inspect(self, model: Path) -> ModelInfo:
        ir = _ir_file(model)
        return openvino_ir.read(ir).model if ir else super().inspect(model)

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        if setup.generate:
            if self.recognises(sources.locate_model(setup.model)):
                raise BadInput(f"{setup.model} is an IR model, and [generate] takes its ONNX export", "unsupported")
            prepared = super().prepare(setup, options, sources)
        elif ir := _ir_file(sources.locate_model(setup.model)):
            prepared = self._prepare_ir(ir, setup, options, sources)
        else:
            declared = onnx_files.declared_by(setup.model, sources)
            prepared = super().prepare(setup, options, sources)
            _check_types(setup.model, declared.inputs + declared.outputs)
        if options.threads or options.pinning is not None:
            prepared.kinds = ["cpu"]
        return prepared

    def _prepare_ir(self, path: Path, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        network = sources.cached_metadata(path, Network, openvino_ir.read)
        _check_types(setup.model, network.model.inputs + network.model.outputs)
        if network.has_state:
            message = f"{setup.model} keeps a state, so no two inferences would be alike; export it without one"
            raise BadInput(message, "unsupported")
        files = {IR: sources.blob(path)}
        if network.weight_bytes:
            reference = str(path) if sources.locate_model(setup.model).is_dir() else setup.model
            weights = onnx_file.weight_file(
                reference, f"{path.stem}.bin", network.weight_bytes, lambda name: sources.sibling(reference, name)
            )
            files[WEIGHTS] = sources.blob(weights)
        prepared = self.prepare_files(setup, options, sources, network.model, files, IR)
        prepared.conditions["model_precision"] = "+".join(network.precisions) or "fp32"
        return prepared

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        spec, expected = onnx_source.health_check(folder)
        return {**spec, "options": {"precision": "fp16" if kind == "npu" else "fp32"}}, expected

    def can_saturate(self, conditions: Mapping[str, Any]) -> bool:
        return conditions.get("execution_device") == "CPU" and conditions.get("vnni") == "false"


ENGINE = OpenVino()


def _ir_file(model: Path) -> Path | None:
    """Returns the XML file of an IR model, which may be given as its folder. Returns None for any other model."""
    if not model.is_dir():
        return model if model.suffix.lower() == ".xml" else None
    files = openvino_ir.files_in(model)
    if not files:
        raise BadInput(f"{model} has no OpenVINO IR model, an .xml with its .bin; name the model's file", "not_found")
    if files[1:]:
        raise BadInput(f"{model} has {len(files)} IR models; name one, such as {files[0]}", "ambiguous")
    return files[0]


def _check_types(model: str, tensors: list[TensorSpec]) -> None:
    for tensor in tensors:
        if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32)", tensor.dtype):
            why = "computes that in float32" if tensor.dtype == "float64" else "is not given that type"
            message = f"{tensor.name} of {model} is of {tensor.dtype}, and OpenVINO {why}"
            raise BadInput(f'{message}; convert the model, or use `engine="onnxruntime"`', "unsupported")

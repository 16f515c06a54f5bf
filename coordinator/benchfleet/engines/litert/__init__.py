"""LiteRT, once called TensorFlow Lite, for `.tflite` models."""

import re
from dataclasses import replace
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from ...formats import tflite
from ...formats.tflite import Network
from ...results import RunWarning
from ...results.models import ModelInfo
from ..base import DUMP_KEYS, INFERENCE_KEYS, PROFILE_KEYS, Engine, HealthCheck
from ..prepared import Prepared
from ..setup import Setup
from ..sources import FileResolver
from . import inputs
from .options import Options, check

MODEL = "model/benchfleet-model.tflite"


class LiteRt(Engine):
    options_type = Options
    models = "a LiteRT model"
    suffixes = (".tflite",)
    spec_keys = INFERENCE_KEYS | PROFILE_KEYS | DUMP_KEYS

    def inspect(self, model: Path) -> ModelInfo:
        return tflite.read(model).model

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        check(options)
        if options.delegate and setup.collect.profile:
            raise BadInput(
                "collect.profile: LiteRT's profiler cannot load a delegate, so its times would be the CPU's; "
                "leave out either that or options.delegate",
                "unsupported",
            )
        path = sources.locate(setup.model)
        network = sources.cached_metadata(path, Network, tflite.read)
        _check_model(setup.model, network)
        declared = inputs.declare(network.model, setup, sources)
        prepared = self.prepare_files(setup, options, sources, declared, {MODEL: sources.blob(path)}, MODEL)
        inputs.take_either_type(network.model, prepared)
        dumped = prepared.settings.get("dump", [])
        prepared.settings |= {
            "input_tensors": network.inputs,
            "tensors": {name: network.tensors[name] for name in dumped} | network.outputs,
            "input_scales": {
                tensor.name: [tensor.scale, tensor.zero_point] for tensor in network.model.inputs if tensor.scale
            },
            "scales": _scales(network.model, dumped),
            "unpackers": [at for at, name in enumerate(network.operators) if name is None],
            "has_state": network.has_state,
        }
        if setup.collect.profile:
            prepared.settings |= {"operators": network.operators, "signature": network.signature or 0}
        prepared.conditions["model_precision"] = "+".join(network.precisions) or "fp32"
        prepared.plugins = [options.delegate] if options.delegate else []
        if network.signatures[1:]:
            prepared.conditions["signature"] = ran = network.signatures[network.signature or 0]
            message = f"The model has the signatures {', '.join(network.signatures)}, and only {ran} is run."
            prepared.warnings.append(RunWarning("signatures_left", f"{message} To measure another, convert it alone."))
        return prepared

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        from .health import health_check

        return health_check(folder)


ENGINE = LiteRt()


def _check_model(reference: str, network: Network) -> None:
    if network.signatures and network.signature is None:
        message = f"no signature of {reference} is of its first graph, the only one that can be run; convert it again"
        raise BadInput(message, "unsupported")
    for tensor in network.model.inputs + network.model.outputs:
        if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", tensor.dtype):
            raise BadInput(
                f"{tensor.name} of {reference} is of {tensor.dtype}, and this engine passes only whole bytes of "
                "integers, floats and booleans; convert the model with such inputs and outputs",
                "unsupported",
            )


def _scales(model: ModelInfo, dumped: list[str]) -> dict[str, list[float]]:
    """Returns the scale and zero point of each quantised tensor that a run keeps."""
    wanted = set(dumped)
    layers = [replace(layer, name=layer.output or "") for layer in model.layers if layer.output in wanted]
    return {
        tensor.name: [tensor.scale, tensor.zero_point or 0]
        for tensors in (layers, model.outputs)
        for tensor in tensors
        if tensor.scale
    }

"""The coordinator's half of each engine. The other half is the module of the same name in the runner."""

import importlib
from pathlib import PurePath
from typing import TYPE_CHECKING, cast

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

if TYPE_CHECKING:
    from .base import Engine

NAMES = ["onnxruntime", "tensorrt", "torch", "tidl", "command"]


def load(name: str) -> "Engine":
    if name.lower() not in NAMES:
        raise BadInput(f"engine: there is no engine called {name}; {suggest(name, NAMES)}")
    return cast("Engine", importlib.import_module(f".{name.lower()}", __name__))


def for_model(model: str) -> str:
    for name in NAMES:
        if load(name).recognises(PurePath(model)):
            return name
    raise BadInput(
        f"{model} is not an ONNX model (.onnx, .ort), a composite kernel (.info, .json), "
        f"a TensorRT engine (.engine, .plan, .trt), a torch.export archive "
        "(.pt2), a TIDL configuration (.txt, .cfg) or a spec (.toml); "
        "if it is a model, name its engine with --engine"
    )

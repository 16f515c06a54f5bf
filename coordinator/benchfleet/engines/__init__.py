"""The registry of engines. This package has each one's client side, and the runner has the side that runs a model."""

import importlib
from pathlib import PurePath
from typing import TYPE_CHECKING, cast

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

if TYPE_CHECKING:
    from .base import Engine

NAMES = ["onnxruntime", "tensorrt", "torch", "tidl", "command"]


def load(name: str) -> "Engine":
    """Imports the engine of that name."""
    if name.lower() not in NAMES:
        raise BadInput(f"engine: there is no engine called {name}; {suggest(name, NAMES)}", "unknown_name")
    return cast("Engine", importlib.import_module(f".{name.lower()}", __name__))


def for_model(model: str) -> str:
    """Returns the name of the first engine that recognises the model's file name."""
    for name in NAMES:
        if load(name).recognises(PurePath(model)):
            return name
    raise BadInput(
        f"{model} is not an ONNX model (.onnx, .ort), a composite kernel (.info, .json), "
        f"a TensorRT engine (.engine, .plan, .trt), a torch.export archive "
        "(.pt2), a TIDL configuration (.txt, .cfg) or a spec (.toml); "
        "if it is a model, name its engine with `engine`",
        "invalid_file",
    )

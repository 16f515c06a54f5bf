"""LiteRT's session. The profile and the dump each load the model again, since they change what is run."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import ai_edge_litert

from ...session import Fault, Layer, Session, Tensor, Tensors
from .layers import LayerReader
from .model import Model
from .profiler import Profiler
from .quantising import Quantiser

VERSION = ai_edge_litert.__version__


class LiteRtSession(Session):
    """The main graph of a `.tflite` model, in an interpreter."""

    why_not_dumped = "a delegate keeps them to itself, no output needs them, or they hold no numbers"
    _model: Model

    def start(self) -> None:
        self.recorder.conditions(engine_version=VERSION)
        self._options = self.settings["options"]
        self._quantise = Quantiser(self.settings["input_scales"], self.recorder)
        self._library = self._find_delegate(self._options["delegate"]) if self._options["delegate"] else None
        self._has_run = False

    def _find_delegate(self, name: str) -> str:
        library = self.request["plugins"].get(name)
        if library is None:
            raise Fault(f"options.delegate: this agent's agent.toml has no plugin called {name} under [plugins]")
        self.recorder.conditions(delegate=name)
        if os.path.isfile(library):  # or else the dynamic loader searches for it
            self.recorder.conditions(delegate_sha256=hashlib.sha256(Path(library).read_bytes()).hexdigest())
        self.recorder.must_release()
        self.resources.callback(self._unload)
        return library

    def load(self) -> None:
        shapes = {name: list(spec["shape"]) for name, spec in self.settings["inputs"].items()}
        self._model = Model(self.settings, shapes, self._library)

    def _unload(self) -> None:
        vars(self).pop("_model", None)

    def _reload(self, inputs: Tensors, keep: bool = False) -> None:
        self._unload()  # a device may have no room for two
        self._model = Model(self.settings, _shapes(inputs), self._library, keep)
        self._has_run = False

    def _arrays(self, inputs: Tensors) -> dict[str, Any]:
        return {name: self._quantise(name, inputs[name].numpy(), dtype) for name, dtype in self._model.types.items()}

    def bind(self, inputs: Tensors) -> Callable[[], object]:
        if _shapes(inputs) != self._model.shapes or (self.settings["has_state"] and self._has_run):
            self._reload(inputs)
        self._model.feed(self._arrays(inputs))
        self._has_run = True
        invoke: Callable[[], object] = self._model.interpreter.invoke
        return invoke

    def measure(self, inputs: Tensors) -> int:
        self._placement = self._model.placement
        self._placement.record(self._options["delegate"], self._options["xnnpack"], self.recorder)
        self.recorder.conditions(threads=self._options["threads"], xnnpack=bool(self._placement.xnnpack))
        iterations = super().measure(inputs)
        if self.settings["has_state"]:  # or the outputs would depend on the number of iterations
            self.bind(inputs)()
        if self.settings["profile"]:  # the profiler needs buffers for them, and cannot tell every shape before it runs
            places = self.settings["tensors"]
            self._timed_outputs = {places[name]: tensor.numpy() for name, tensor in self.outputs().items()}
        return iterations

    def outputs(self) -> Tensors:
        return {name: self._model.read(name) for name in self.settings["output_names"]}

    def profile(self, inputs: Tensors) -> Callable[[], Iterable[Layer]]:
        arrays = {self.settings["input_tensors"][name]: array for name, array in self._arrays(inputs).items()}
        arrays.update(self._timed_outputs)
        self._unload()
        profiler = Profiler(self.settings, arrays, self.resources)
        reader = LayerReader(self._placement, self.settings["operators"])
        return lambda: reader.layers(profiler.run())

    def dump(self, inputs: Tensors) -> Iterator[tuple[str, Tensor]]:
        self._reload(inputs, keep=True)
        self.bind(inputs)()
        for name in self.layers():
            if (tensor := self._model.read_layer(name)) is not None:
                yield name, tensor
        yield from self.outputs().items()

    def fault(self, what: str, error: Exception) -> Fault:
        text = " ".join(str(error).replace(os.getcwd(), ".").split())
        if custom := re.search(r"unresolved custom op: (\S+?)\.(?: |See|$)", text):
            return Fault(
                f"LiteRT has no kernel for the custom operator {custom[1]}; "
                "name a delegate that has one in options.delegate, or convert the model without it"
            )
        if "Select TensorFlow op" in text:
            return Fault("the model needs TensorFlow's own operators; convert it without SELECT_TF_OPS")
        return Fault(f"{what}: {text or type(error).__name__}")


def _shapes(inputs: Tensors) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in inputs.items()}

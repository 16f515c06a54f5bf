"""The runner side, which only calls its library."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from benchfleet_runner.session import Session, Tensor

SPEC_KEYS = "collect.layers", "options.check"


def probe() -> dict[str, Any]:
    return {"version": onnx.__version__, "devices": {"cpu": {}}}


class ReferenceSession(Session):
    def start(self) -> None:
        self.recorder.conditions(engine_version=onnx.__version__)
        if self.settings["options"]["check"]:
            onnx.checker.check_model(self.settings["model"], full_check=True)

    def load(self) -> None:
        self._evaluator = ReferenceEvaluator(onnx.load(self.settings["model"]))

    def bind(self, inputs: dict[str, Tensor]) -> Callable[[], None]:
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}

        def step() -> None:
            self._results = self._evaluator.run(None, feed)

        return step

    def outputs(self) -> dict[str, Tensor]:
        return {name: Tensor.from_numpy(value) for name, value in zip(self.settings["output_names"], self._results)}

    def dump(self, inputs: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        values: Any = self._evaluator.run(None, feed, intermediate=True)
        for name in self.layers() + self.settings["output_names"]:
            if isinstance(values.get(name), (np.ndarray, np.generic)):  # and not a sequence
                yield name, Tensor.from_numpy(values[name])


create_session = ReferenceSession

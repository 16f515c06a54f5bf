"""A session that can be timed by the CUDA loop."""

from __future__ import annotations

import contextlib
from typing import Any

from ..faults import Fault
from ..session import Session, Tensors
from . import loop
from .driver import Driver, fault, open_driver


class CudaSession(Session):
    """A session that gives the CUDA loop a `query`. Unless it calls `open_driver`, it is timed on the host."""

    driver: Driver | None = None

    def open_driver(self, ordinal: int) -> Driver:
        driver = self.driver = self.resources.enter_context(contextlib.closing(open_driver(self.settings, ordinal)))
        return driver

    def query(self, set_number: int, stream: Any) -> Any:
        """Returns one inference that can be enqueued on the stream. See `streams.Query`."""
        raise NotImplementedError

    def host_inputs(self, inputs: Tensors) -> Tensors:
        """Returns the inputs as they are copied to the GPU."""
        return inputs

    def measure(self, inputs: Tensors) -> int:
        if not self.driver:
            return super().measure(inputs)
        iterations, self.last_outputs = loop.measure(
            self.driver, self.query, self.host_inputs(inputs), self.settings, self.recorder
        )
        return iterations

    def fault(self, what: str, error: Exception) -> Fault:
        return fault(what, error)

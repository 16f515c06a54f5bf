"""Runs the steps of a model that generates tokens, with its cache bound on the device."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...session import Graph


class OrtGraph(Graph):
    """A session whose carried outputs stay on a device, such as ("cuda", 0)."""

    def __init__(self, session: Any, device: tuple[str, int]) -> None:
        self.session, self._device = session, device

    def runner(self, carried: list[str], read: str | None) -> Callable[[dict[str, Any]], tuple[list[Any], Any]]:
        session, (kind, number) = self.session, self._device

        def run(feed: dict[str, Any]) -> tuple[list[Any], Any]:
            binding = session.io_binding()  # a new one, since it owns its outputs, and the last one's are inputs now
            for name, value in feed.items():
                if isinstance(value, np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name in carried:
                binding.bind_output(name, kind, number)
            if read:
                binding.bind_output(read)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            binding.clear_binding_inputs()  # or the cache before last would live as long as these outputs
            outputs = binding.get_outputs()
            return outputs[: len(carried)], outputs[-1].numpy() if read else None

        return run

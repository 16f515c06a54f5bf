"""Benchmark neural networks on real devices.

    with benchfleet.connect() as fleet:
        job = fleet.run("model.onnx", sweep={"dims.batch": [1, 8]})
        latencies = fleet.trace(job.runs[0].id).latency_ms

The names in `__all__` are the public API. Everything in the subpackages may change.
"""

from typing import TYPE_CHECKING, Any

from benchfleet_protocol import __version__
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError

from .results import Answer, Cell, Check, Device, Job, Progress, Run, Stats, Summary, Trace
from .results.explanation import Explanation, LayerError, Repair

if TYPE_CHECKING:
    from .api.client import Client, connect

__all__ = [
    "Answer",
    "BadInput",
    "BenchfleetError",
    "Cell",
    "Check",
    "Client",
    "Device",
    "Explanation",
    "Job",
    "LabError",
    "LayerError",
    "Progress",
    "Repair",
    "Run",
    "Stats",
    "Summary",
    "Trace",
    "__version__",
    "connect",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:  # so that `--help` and the worker do not pay for ZeroMQ
        if name in ("Client", "connect"):
            from .api import client

            return getattr(client, name)
        raise AttributeError(f"module 'benchfleet' has no attribute {name!r}")

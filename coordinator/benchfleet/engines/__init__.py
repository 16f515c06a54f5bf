"""The engines' client sides. The runner has the side that runs a model.

The names in `__all__` are public, for plug-ins. docs/engines.md is their guide.
"""

from .base import DUMP_KEYS, GENERATE_KEYS, INFERENCE_KEYS, PROFILE_KEYS, Engine, HealthCheck
from .onnx_source import OnnxEngine
from .setup import LocalPath, SpecModel

__all__ = [
    "DUMP_KEYS",
    "GENERATE_KEYS",
    "INFERENCE_KEYS",
    "PROFILE_KEYS",
    "Engine",
    "HealthCheck",
    "LocalPath",
    "OnnxEngine",
    "SpecModel",
]

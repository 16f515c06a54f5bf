"""The spec of the built-in demo."""

from pathlib import Path
from typing import Any

from benchfleet_protocol.util.files import replacing


def demo_spec(home: Path, on: list[str]) -> dict[str, Any]:
    """Returns a spec for SqueezeNet at three batch sizes. The model is built the first time, and kept in the home."""
    model = home / "demo" / "squeezenet.onnx"
    if not model.exists():
        from ..formats.squeezenet import build

        with replacing(model) as file:
            file.write(build())
    return {
        "name": "demo",
        "model": model,
        "on": on or None,
        "timing": {"duration": "2s"},
        "sweep": {"dims.batch": [1, 2, 4]},
        "collect": {"profile": True, "layers": "*/concat"},
    }

"""The spec of the built-in demo."""

from pathlib import Path
from typing import Any

from benchfleet_protocol.util.files import replacing


def demo_model(home: Path) -> Path:
    """Returns the path of SqueezeNet. It is built the first time, and kept in the home."""
    model = home / "demo" / "squeezenet.onnx"
    if not model.exists():
        from ..formats.squeezenet import build

        with replacing(model) as file:
            file.write(build())
    return model


def demo_spec(home: Path, on: list[str]) -> dict[str, Any]:
    """Returns a spec for SqueezeNet at three batch sizes."""
    return {
        "name": "demo",
        "model": demo_model(home),
        "on": on or None,
        "timing": {"duration": "2s"},
        "sweep": {"dims.batch": [1, 2, 4]},
        "collect": {"profile": True, "layers": "*/concat"},
    }

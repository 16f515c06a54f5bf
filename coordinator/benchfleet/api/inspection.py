"""Reads what a model declares, without running it."""

from pathlib import Path

from .. import engines
from ..engines.sources import locate
from ..results.models import ModelInfo


def inspect_model(model: str, engine: str | None, base: Path) -> ModelInfo:
    """Returns a model's inputs, outputs and layers. Its path is relative to `base`."""
    path, _ = locate(model, base)
    return engines.load(engine or engines.for_model(model)).inspect(path)

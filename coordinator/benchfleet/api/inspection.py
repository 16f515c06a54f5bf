"""Reads what a model declares, without running it."""

from pathlib import Path

from ..engines import registry
from ..engines.sources import locate
from ..results.models import ModelInfo


def inspect_model(model: str, engine: str | None, base: Path) -> ModelInfo:
    """Returns a model's inputs, outputs and layers. Its path is relative to `base`."""
    path, _ = locate(model, base, or_folder=True)
    return registry.choose(engine, path, model)[1].inspect(path)

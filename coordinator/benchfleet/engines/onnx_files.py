"""Finds an ONNX model's files, and what it declares."""

import posixpath
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob

from ..formats import composite, model_kinds, onnx_file, onnx_model
from ..formats.onnx_model import Declared
from .sources import FileResolver

MODEL = "model/benchfleet-model.onnx"
ORT_MODEL = "model/benchfleet-model.ort"  # ONNX Runtime goes by the suffix


def path_of(model: str, sources: FileResolver) -> Path:
    """Returns the model's ONNX or ORT file. A composite kernel is first converted to ONNX."""
    path = sources.locate(model)
    if not composite.recognises(path):
        return path
    return sources.memoize((path, "lowered"), lambda: sources.paths[sources.blob_of(lower(path))])


def declared_by(model: str, sources: FileResolver) -> Declared:
    """Returns what a model declares. It is cached on disk by the file's hash."""
    return sources.cached_metadata(path_of(model, sources), Declared, onnx_model.declare)


def lower(path: Path) -> bytes:
    """Returns a composite kernel as the bytes of an ONNX model."""
    kernel = composite.read(path)
    try:
        return bytes(kernel.to_onnx(kernel.graph.whole).SerializeToString())
    except BadInput as error:
        raise error.within(path) from None


def files_of(reference: str, model: Path, sources: FileResolver) -> dict[str, Blob]:
    """Returns the model's file and its external weights, by their names in a task."""
    declared = sources.cached_metadata(model, Declared, onnx_model.declare)
    return sources.memoize((reference, "files"), lambda: _model_files(reference, model, declared, sources))


def _model_files(reference: str, model: Path, declared: Declared, sources: FileResolver) -> dict[str, Blob]:
    files = {ORT_MODEL if model_kinds.detect_kind(model) == model_kinds.ORT else MODEL: sources.blob(model)}
    for location, size in declared.weights.items():
        path = onnx_file.weight_file(reference, location, size, lambda name: sources.sibling(reference, name))
        files[f"model/{posixpath.normpath(location)}"] = sources.blob(path)
    return files

"""Finds the files of a model that generates tokens: its graphs, its configuration and its tokenizer."""

import contextlib
import json
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchfleet_protocol.errors import BadInput

from ..formats import decoder, text
from ..formats.folders import is_litter
from .onnx_files import declared_by
from .sources import FileResolver

# Optimum's names, in the order in which they are preferred. A quantised set has a suffix, such as _int8.
_PART = r"(decoder_model_merged|decoder_with_past_model|decoder_model|encoder_model)(.*\.onnx)"
_MAIN = "decoder_model_merged.onnx", "model.onnx", "decoder_model.onnx"


@dataclass(frozen=True)
class DecoderFiles:
    """`graphs` has the reference of each stage's file: `encoder` if there is one, `prefill` and `decode`."""

    graphs: dict[str, str]
    _sources: FileResolver

    def beside(self, name: str) -> Path | None:
        """Finds a file in the model's folder; or in the one above, if that folder is called `onnx`."""
        reference = self.graphs["decode"]
        folder = posixpath.dirname(self._sources.pinned.get(reference, reference))
        for place in [folder, posixpath.dirname(folder)] if posixpath.basename(folder) == "onnx" else [folder]:
            if path := _find(posixpath.join(place, name), self._sources):
                return path
        return None

    def config(self) -> dict[str, Any]:
        """Returns the settings of transformers and of onnxruntime-genai in one flat table. There may be none."""
        config, genai = (_read_json(self.beside(name)) for name in ("config.json", "genai_config.json"))
        model = _table(genai, "model")
        return config | _table(config, "text_config") | model | _table(model, "decoder")


def find(reference: str, sources: FileResolver) -> DecoderFiles:
    """Finds the graphs from a folder, or from any one of them."""
    if (path := sources.locate_model(reference)).is_dir():
        reference = str(_main_file(path))
    match = re.fullmatch(_PART, posixpath.basename(reference))
    part, suffix = match.groups() if match else ("", "")

    def sibling(*names: str) -> str | None:
        folder = posixpath.dirname(sources.pinned.get(reference, reference))
        return next(filter(lambda found: _find(found, sources), (posixpath.join(folder, name) for name in names)), None)

    def needed(*names: str) -> str:
        if not (found := sibling(*names)):
            raise BadInput(f"{reference} needs {names[0]} beside it, to generate tokens", "not_found")
        return found

    if part == "encoder_model":
        return find(needed(f"decoder_model_merged{suffix}", f"decoder_model{suffix}"), sources)
    prefill = decode = reference
    if part == "decoder_model" and not any(decoder.is_cache(name) for name in _input_names(reference, sources)):
        decode = needed(f"decoder_with_past_model{suffix}")
    elif part == "decoder_with_past_model":
        prefill = sibling(f"decoder_model{suffix}") or reference
    files = DecoderFiles({"prefill": prefill, "decode": decode}, sources)
    inputs = _input_names(prefill, sources)
    if decoder.ENCODED not in inputs and not any(
        decoder.is_cache(name) and decoder.is_of_encoder(name) for name in inputs
    ):
        return files
    named = _table(files.config(), "encoder").get("filename")
    encoder = needed(*filter(None, [named, f"encoder_model{suffix or '.onnx'}", "encoder_model.onnx"]))
    return DecoderFiles({"encoder": encoder, **files.graphs}, sources)


def _input_names(reference: str, sources: FileResolver) -> list[str]:
    return [tensor.name for tensor in declared_by(reference, sources).inputs]


def _find(reference: str, sources: FileResolver) -> Path | None:
    def located() -> Path | None:
        with contextlib.suppress(BadInput):
            return sources.locate(reference)
        return None

    return sources.memoize((reference, "if there"), located)


def _main_file(folder: Path) -> Path:
    """Returns the decoder's file in a folder, or in its subfolder `onnx`."""
    genai = folder / "genai_config.json"
    named = _table(_table(_read_json(genai if genai.exists() else None), "model"), "decoder").get("filename")
    for place in folder, folder / "onnx":
        files = [path for path in sorted(place.glob("*.onnx")) if not is_litter(path)]
        merged = [path for path in files if "merged" in path.name]
        usual = [place / name for name in (str(named), *_MAIN) if place / name in files]
        if usual or len(merged or files) == 1:
            return (usual or merged or files)[0]
        if files:
            raise BadInput(f"{place} has several models; name the decoder, such as {(merged or files)[0]}", "ambiguous")
    raise BadInput(
        f"{folder} has no ONNX model; export one, as with: optimum-cli export onnx -m {folder} FOLDER", "not_found"
    )


def _read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    text.refuse_lfs_pointer(path)
    try:
        document = json.loads(text.read(path))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}", "invalid_file") from None
    return document if isinstance(document, dict) else {}


def _table(outer: dict[str, Any], key: str) -> dict[str, Any]:
    return inner if isinstance(inner := outer.get(key), dict) else {}

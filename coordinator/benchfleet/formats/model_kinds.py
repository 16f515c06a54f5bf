"""Recognises the kind of a model's file by its first bytes, whatever its name says."""

import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput

# The kinds, as messages name them.
ONNX = "an ONNX model"
ORT = "an ORT-format model"
TENSORRT = "a TensorRT engine"
TFLITE = "a TensorFlow Lite model"
TORCH = "a PyTorch file"
OPENVINO = "an OpenVINO IR model"
GGUF = "a GGUF model"
ZIP = "a zip archive"

_EXPORT = "export the model to ONNX"
# Each kind's start, and what to do with such a file where another kind is wanted.
_KINDS = {
    ORT: (
        rb".{4}ORTM",
        "only `run`, `compare` and `inspect` take it, on onnxruntime; give the .onnx file it came from",
    ),
    TENSORRT: (rb"[fp]trt", 'name it .engine, or run it with `engine="tensorrt"`'),
    TORCH: (
        rb"PK\x03\x04.{26}([^/]*/)?(data\.pkl|data/|models/|archive_format|serialized_|version|\.data/)",
        'name it .pt2, or run it with `engine="torch"`',
    ),
    OPENVINO: (rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<net ", 'name it .xml, and run it with `engine="openvino"`'),
    ZIP: (rb"PK\x03\x04", "unpack the model from it"),
    "a gzip file": (rb"\x1f\x8b\x08", "unpack the model from it"),
    TFLITE: (rb".{4}TFL3", 'only the litert engine takes it: name it .tflite, or give `engine="litert"`'),
    GGUF: (rb"GGUF", 'name it .gguf, and run it with `engine="llamacpp"`'),
    "an HDF5 file": (rb"\x89HDF", _EXPORT),
    "a safetensors file": (rb'.{4}\0{4}\{"', f"it holds only weights, so {_EXPORT}"),
    "a web page": (rb"\s*<(?i:!doctype html|html)", "download the file itself, not the page about it"),
    ONNX: (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", "name it .onnx, and leave out `engine`"),
}


def detect_kind(path: Path) -> str | None:
    """Returns the file's kind, or None if its start is not a known one."""
    with path.open("rb") as file:
        start = file.read(512)
    return next((kind for kind, (pattern, _) in _KINDS.items() if re.match(pattern, start, re.DOTALL)), None)


def refuse_others(path: Path, wanted: str) -> None:
    """Raises if the file is known to be of another kind."""
    if (kind := detect_kind(path)) and kind != wanted:
        advice = re.sub(rf"name it {re.escape(path.suffix.lower())}, (or|and) ", "", _KINDS[kind][1])
        raise BadInput(f"{path} is {kind}, not {wanted}; {advice}", "invalid_file")

"""The health check of the LiteRT engine: the product of a vector and a matrix."""

from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from ...formats.tflite_names import OPERATORS
from ..base import HealthCheck


def health_check(folder: Path) -> HealthCheck:
    """Returns a spec and its right output. The values are small whole numbers, so any order of summing is exact."""
    weights, x = (np.arange(8 * 64).reshape(8, 64) % 7 - 3).astype("<f4"), np.arange(64, dtype="<f4")[None]
    (folder / "health.tflite").write_bytes(product_model(weights))
    np.save(folder / "health.npy", x)
    spec = {"model": str(folder / "health.tflite"), "inputs": {"x": {"file": str(folder / "health.npy")}}}
    return spec, {"y": (x.astype(float) @ weights.T).ravel().tolist()}


def product_model(weights: Any) -> bytes:
    """Returns a model that multiplies its input x by a matrix."""

    def integers(*values: int) -> Any:
        return np.array(values, "<i4")

    rows, columns = weights.shape
    tensors = [  # each one's shape, buffer and name
        {0: integers(1, columns), 3: "x"},
        {0: integers(rows, columns), 2: 1, 3: "w"},
        {0: integers(1, rows), 3: "y"},
    ]
    operator = {1: integers(0, 1, -1), 2: integers(2)}
    graph = {0: tensors, 1: integers(0), 2: integers(2), 3: [operator]}
    code = OPERATORS.index("FULLY_CONNECTED")
    builder = flatbuffers.Builder()
    # The schema's version, the operators' codes, the graphs and the buffers.
    root = {0: 3, 1: [{0: code, 3: code}], 2: [graph], 4: [{}, {0: weights.ravel().view(np.uint8)}]}
    builder.Finish(_write(builder, root), b"TFL3")
    return bytes(builder.Output())


def _write(builder: Any, value: Any) -> int:
    """Writes a string, an array, a list of tables or a table, and returns its offset."""
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        tables = [_write(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())
    offsets = {field: _write(builder, item) for field, item in value.items() if not isinstance(item, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for field, item in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependInt32Slot(field, item, 0)  # little-endian, so it also serves for a narrower field
    return int(builder.EndObject())

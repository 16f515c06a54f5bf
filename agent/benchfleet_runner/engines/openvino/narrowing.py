"""Finds where OpenVINO's 32 bits are too few: it computes float64 in float32, and int64 in int32."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino as ov

INT32 = np.iinfo(np.int32)
END = 1 << 62  # from here on a value only stands for the end of a slice, or for no limit


def overflows(values: Any) -> bool:
    """Tells whether an array of 64-bit integers has a value that 32 bits cannot hold."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return False
    sizes = np.abs(values.astype(np.float64))
    return bool(((sizes > INT32.max + 1) & (sizes < END)).any())


def narrowed(model: Any) -> list[str]:
    """Returns the names of the operations that compute in float64, or read a constant that overflows."""
    names = []
    for op in model.get_ordered_ops():
        if op.get_type_name() != "Constant":
            if any(port.get_element_type() == ov.Type.f64 for port in op.outputs()):
                names.append(op.friendly_name)
        elif op.get_element_type() in (ov.Type.i64, ov.Type.u64) and overflows(op.get_data()):
            readers = (port.get_node() for port in op.output(0).get_target_inputs())
            names += [reader.friendly_name for reader in readers if "Slice" not in reader.get_type_name()]
    return names

"""Turns real values into the integers that a quantised input takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...faults import BadData
from ...recorder import Recorder

CLIPPED_SHARE = 0.01  # a calibration may well cut off a few outliers


class Quantiser:
    """Quantises inputs, and warns once for each whose values do not fit its range."""

    def __init__(self, scales: dict[str, list[float]], recorder: Recorder) -> None:
        self._scales, self._recorder = scales, recorder
        self._warned: set[str] = set()

    def __call__(self, name: str, values: Any, dtype: Any) -> Any:
        """Returns the values in the model's type. Those that have it already stay as they are."""
        if values.dtype == dtype:
            return values
        if np.isnan(values).any():
            raise BadData(f"the input {name} has NaN, which the model's {np.dtype(dtype).name} cannot hold")
        (scale, zero), limits = self._scales[name], np.iinfo(dtype)
        steps = np.rint(values.astype(np.float64) / scale) + zero
        clipped = np.count_nonzero((steps < limits.min - 1) | (steps > limits.max + 1))
        if clipped > CLIPPED_SHARE * values.size and name not in self._warned:
            self._warned.add(name)
            span = f"{(limits.min - zero) * scale:.4g} to {(limits.max - zero) * scale:.4g}"
            self._recorder.warning(
                "input_clipped",
                f"{clipped / values.size:.0%} of the values of {name} lie outside its quantised range, {span}, and "
                f"were clipped, so a float model's outputs would differ. Give values within it, or set "
                f"inputs.{name}.range.",
            )
        return np.asarray(np.clip(steps, limits.min, limits.max), dtype)

"""Decides whether two tensors agree, and measures by how much they do not."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results import Run
from ..results.diff import Tolerance, ValueDiff

CHUNK = 1 << 20
MASKED = 1e30  # attention masks hold the least float, which would swamp every sum
INFINITE = sys.float_info.max  # an error that has no size, as from a NaN. JSON has no infinity
# An error jumps if it is this many times the largest before it, and at least this large.
JUMP = 2.5
LEAST_JUMP = 0.3
UNKNOWN_SCALE = "one side is integers of unknown scale; give it in the map"


# From the finest to the coarsest.
DEFAULTS = {
    "fp32": Tolerance(1e-6, 1e-4, 0.99999),
    "tf32": Tolerance(1e-4, 2e-2, 0.9999),
    "fp16": Tolerance(1e-3, 5e-2, 0.999),
    "int16": Tolerance(1e-3, 5e-2, 0.999),
    "bf16": Tolerance(1e-2, 3e-1, 0.995),
    "fp8": Tolerance(1e-2, 1.0, 0.98),
    "int8": Tolerance(1e-2, 1.0, 0.98),
}


def precision(*runs: Run) -> str:
    """Returns the coarsest precision that any of the runs computed in."""
    used = {"fp32"}
    for conditions in (run.conditions for run in runs):
        build = conditions.get("build", {})
        named = [conditions.get("model_precision"), conditions.get("precision"), build.get("precision")]
        # Such as trt_fp16_enable, or OpenVINO's precision.
        for key, value in conditions.get("provider_options", {}).items():
            if "enable" in key and value.lower() in ("1", "true"):
                named.append(key)
            elif "precision" in key:
                named.append(value)
        text = json.dumps(named).lower()
        used |= {name for name in DEFAULTS if name in text.replace("int4", "int8").replace("fp4", "int8")}
        allowed = conditions.get("tf32", build.get("tf32", True))
        if "gpu" in conditions and (any(allowed.values()) if isinstance(allowed, dict) else allowed):
            used.add("tf32")
    return max(used, key=list(DEFAULTS).index)


def aligned(b: NDArray[Any], shape: tuple[int, ...]) -> tuple[NDArray[Any], str | None] | None:
    """Returns `b` in the given shape, with a note if its channels were moved; or None if it cannot have that shape.

    Dimensions of 1 may come and go.
    """
    if b.shape == shape:
        return b, None
    forms: list[tuple[NDArray[Any], str | None]] = [(b, None)]
    if b.ndim >= 3:
        forms += [(np.moveaxis(b, -1, -3), "channels last in B"), (np.moveaxis(b, -3, -1), "channels last in A")]
    fitting = [
        (array, how) for array, how in forms if [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
    ]
    return (fitting[0][0].reshape(shape), fitting[0][1]) if fitting else None


def relative_error(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Returns the L2 norm of B less A, over that of A. NaNs and masked values that both have are left out."""
    if a.shape != b.shape or a.dtype.kind in "Oc":
        return float(not np.array_equal(a, b))
    with np.errstate(all="ignore"):
        wide: Any = np.float64 if a.itemsize > 4 else np.float32
        x, y = a.astype(wide, copy=False).ravel(), b.astype(wide, copy=False).ravel()
        error, size = float(np.linalg.norm(y - x)), float(np.linalg.norm(x))
        if not math.isfinite(error + size) or size < 1e-15:
            x, y = x.astype(np.float64), y.astype(np.float64)
            kept = (np.abs(x) < MASKED) | (np.abs(y) < MASKED)
            error, size = float(np.linalg.norm(y[kept] - x[kept])), float(np.linalg.norm(x[kept]))
    ratio = error / size if size else float(error > 0)
    return ratio if math.isfinite(ratio) and math.isfinite(error) else INFINITE


def compare(name: str, a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance) -> ValueDiff:
    """Compares two tensors, allowing for another layout. `ok` is None where they cannot be compared."""
    if (turned := aligned(b, a.shape)) is None:
        return ValueDiff(name, False, note=f"the shapes differ: {list(a.shape)} and {list(b.shape)}")
    b, note = turned
    if "O" in (a.dtype.kind, b.dtype.kind) or "c" in (a.dtype.kind, b.dtype.kind):
        return ValueDiff(name, bool(np.array_equal(a, b)), note=note)
    narrow = [array.dtype.kind in "iu" and array.dtype.itemsize <= 2 for array in (a, b)]
    whole = [array.dtype.kind in "iub" for array in (a, b)]
    if any(narrow) and not all(whole):
        return ValueDiff(name, None, note=UNKNOWN_SCALE)
    if all(whole) and not any(narrow):  # indices, shapes and masks are right or wrong
        wrong = int(np.count_nonzero(a != b))
        gap = float(np.abs(a.astype(np.float64) - b.astype(np.float64)).max(initial=0))
        return ValueDiff(name, not wrong, gap, note=f"{wrong:,} of {a.size:,} differ" if wrong else note)
    with np.errstate(all="ignore"):
        return _compare_numbers(name, a.reshape(-1), b.reshape(-1), tolerance, note)


def _compare_numbers(name: str, a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance, note: str | None) -> ValueDiff:
    """Compares two flat arrays a chunk at a time, so that widening them to float64 takes little memory."""
    chunks = [slice(start, start + CHUNK) for start in range(0, a.size, CHUNK)]
    sums = np.zeros(3)  # of A times A, B times B, and A times B
    count = nan = shared_nan = 0
    for chunk in chunks:
        x, y = a[chunk].astype(np.float64), b[chunk].astype(np.float64)
        both_nan = np.isnan(x) & np.isnan(y)
        nan += int((~(np.isfinite(x) & np.isfinite(y)) & (x != y) & ~both_nan).sum())
        ordinary = (np.abs(x) < MASKED) & (np.abs(y) < MASKED)
        x, y = x[ordinary], y[ordinary]
        sums += x @ x, y @ y, x @ y
        count, shared_nan = count + len(x), shared_nan + int(both_nan.sum())
    typical = math.sqrt(sums[0] / count) if count else 0.0
    largest = 0.0
    within = True
    finite_count = 0
    for chunk in chunks:
        x, y = a[chunk].astype(np.float64), b[chunk].astype(np.float64)
        finite = np.isfinite(x) & np.isfinite(y)
        errors = np.minimum(np.abs(x[finite] - y[finite]), np.finfo(np.float64).max)
        finite_count += int(finite.sum())
        largest = max(largest, float(errors.max(initial=0)))
        within &= bool((errors <= tolerance.atol + tolerance.rtol * np.maximum(np.abs(x[finite]), typical)).all())
    norms = math.sqrt(sums[0]) * math.sqrt(sums[1])
    cosine = min(max(float(sums[2]) / norms, -1.0), 1.0) if norms else float(sums[0] == sums[1])
    # This equals the cosine if both have the same norm. Unlike that, it also falls with a wrong gain or scale.
    likeness = 2 * float(sums[2]) / float(sums[0] + sums[1]) if norms else cosine
    is_alike = likeness >= tolerance.cosine - 1e-12 or largest <= tolerance.atol  # next to nothing has no direction
    if not is_alike and norms and cosine >= tolerance.cosine:
        note = f"B is {math.sqrt(sums[1] / sums[0]):.3g} times A"
    if a.size and not (finite_count or nan):
        return ValueDiff(name, None, note="both are all NaN" if shared_nan == a.size else "neither has a finite value")
    if shared_nan:
        note = f"both have {shared_nan:,} NaN"
    error = math.sqrt(max(sums[0] + sums[1] - 2 * sums[2], 0) / sums[0]) if sums[0] else None
    ok = within and is_alike and not nan
    return ValueDiff(name, ok, max_abs=largest, cosine=cosine, nan=nan, note=note, error=error)


def first_jump(values: Sequence[ValueDiff]) -> str | None:
    """Returns the first tensor out of tolerance whose error is large, and far larger than any before it.

    Rounding errors grow by degrees, so that is where something else went wrong.
    """
    largest = 0.0
    for tensor in values:
        if tensor.ok is False and (tensor.nan or (tensor.error or 0) > max(JUMP * largest, LEAST_JUMP)):
            return tensor.name
        largest = max(largest, tensor.error or 0)
    return None

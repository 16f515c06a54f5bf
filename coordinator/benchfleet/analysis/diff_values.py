"""Whether two tensors agree, and by how much they do not."""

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
JUMP, LEAST_JUMP = 2.5, 0.3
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
    """The coarsest that any of the runs computed in."""
    used = {"fp32"}
    for known in (run.conditions for run in runs):
        build = known.get("build", {})
        named = [known.get("model_precision"), known.get("precision"), build.get("precision")]
        for key, value in known.get("provider_options", {}).items():  # such as trt_fp16_enable, or OpenVINO's precision
            named += [key] if "enable" in key and value.lower() in ("1", "true") else [value] * ("precision" in key)
        said = json.dumps(named).lower()
        used |= {name for name in DEFAULTS if name in said.replace("int4", "int8").replace("fp4", "int8")}
        allowed = known.get("tf32", build.get("tf32", True))
        if "gpu" in known and (any(allowed.values()) if isinstance(allowed, dict) else allowed):
            used.add("tf32")
    return max(used, key=list(DEFAULTS).index)


def aligned(b: NDArray[Any], shape: tuple[int, ...]) -> tuple[NDArray[Any], str | None] | None:
    """`b` in the other tensor's layout, and how it was turned. Dimensions of 1 may come and go."""
    if b.shape == shape:
        return b, None
    turns: list[tuple[NDArray[Any], str | None]] = [(b, None)]
    if b.ndim >= 3:
        turns += [(np.moveaxis(b, -1, -3), "channels last in B"), (np.moveaxis(b, -3, -1), "channels last in A")]
    fitting = [(each, how) for each, how in turns if [n for n in each.shape if n != 1] == [n for n in shape if n != 1]]
    return (fitting[0][0].reshape(shape), fitting[0][1]) if fitting else None


def relative_error(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The L2 norm of B less A, over A's. NaNs and masked values that both have are left out."""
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
    if (turned := aligned(b, a.shape)) is None:
        return ValueDiff(name, False, note=f"the shapes differ: {list(a.shape)} and {list(b.shape)}")
    b, note = turned
    if "O" in (a.dtype.kind, b.dtype.kind) or "c" in (a.dtype.kind, b.dtype.kind):
        return ValueDiff(name, bool(np.array_equal(a, b)), note=note)
    narrow = [each.dtype.kind in "iu" and each.dtype.itemsize <= 2 for each in (a, b)]
    whole = [each.dtype.kind in "iub" for each in (a, b)]
    if any(narrow) and not all(whole):
        return ValueDiff(name, None, note=UNKNOWN_SCALE)
    if all(whole) and not any(narrow):  # indices, shapes and masks are right or wrong
        wrong = int(np.count_nonzero(a != b))
        gap = float(np.abs(a.astype(np.float64) - b.astype(np.float64)).max(initial=0))
        return ValueDiff(name, not wrong, gap, note=f"{wrong:,} of {a.size:,} differ" if wrong else note)
    with np.errstate(all="ignore"):
        return _compare_numbers(name, a.reshape(-1), b.reshape(-1), tolerance, note)


def _compare_numbers(name: str, a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance, note: str | None) -> ValueDiff:
    """A chunk at a time, so that widening to float64 takes no memory to speak of."""
    chunks = [slice(start, start + CHUNK) for start in range(0, a.size, CHUNK)]
    sums, count, nan, shared_nan = np.zeros(3), 0, 0, 0
    for chunk in chunks:
        x, y = a[chunk].astype(np.float64), b[chunk].astype(np.float64)
        both_nan = np.isnan(x) & np.isnan(y)
        nan += int((~(np.isfinite(x) & np.isfinite(y)) & (x != y) & ~both_nan).sum())
        ordinary = (np.abs(x) < MASKED) & (np.abs(y) < MASKED)
        x, y = x[ordinary], y[ordinary]
        sums += x @ x, y @ y, x @ y
        count, shared_nan = count + len(x), shared_nan + int(both_nan.sum())
    typical = math.sqrt(sums[0] / count) if count else 0.0
    largest, within, finite_count = 0.0, True, 0
    for chunk in chunks:
        x, y = a[chunk].astype(np.float64), b[chunk].astype(np.float64)
        finite = np.isfinite(x) & np.isfinite(y)
        errors = np.minimum(np.abs(x[finite] - y[finite]), np.finfo(np.float64).max)
        finite_count += int(finite.sum())
        largest = max(largest, float(errors.max(initial=0)))
        within &= bool((errors <= tolerance.atol + tolerance.rtol * np.maximum(np.abs(x[finite]), typical)).all())
    norms = math.sqrt(sums[0]) * math.sqrt(sums[1])
    cosine = min(max(float(sums[2]) / norms, -1.0), 1.0) if norms else float(sums[0] == sums[1])
    # This is the cosine where the two are as long as each other. It falls with a wrong gain too, as from a wrong scale.
    likeness = 2 * float(sums[2]) / float(sums[0] + sums[1]) if norms else cosine
    pointing = likeness >= tolerance.cosine - 1e-12 or largest <= tolerance.atol  # next to nothing has no direction
    if not pointing and norms and cosine >= tolerance.cosine:
        note = f"B is {math.sqrt(sums[1] / sums[0]):.3g} times A"
    if a.size and not (finite_count or nan):
        return ValueDiff(name, None, note="both are all NaN" if shared_nan == a.size else "neither has a finite value")
    if shared_nan:
        note = f"both have {shared_nan:,} NaN"
    error = math.sqrt(max(sums[0] + sums[1] - 2 * sums[2], 0) / sums[0]) if sums[0] else None
    return ValueDiff(name, within and pointing and not nan, largest, cosine, nan, None, note, error)


def first_jump(values: Sequence[ValueDiff]) -> str | None:
    """The first tensor out of tolerance whose error is large, and far larger than any before it.

    Rounding errors grow by degrees, so that is where something else went wrong.
    """
    largest = 0.0
    for each in values:
        if each.ok is False and (each.nan or (each.error or 0) > max(JUMP * largest, LEAST_JUMP)):
            return each.name
        largest = max(largest, each.error or 0)
    return None

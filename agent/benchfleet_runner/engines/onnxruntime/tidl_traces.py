"""The layer traces that a C7x writes for TI's execution provider."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
from collections import Counter
from typing import Any, Callable

import numpy as np

from ...faults import Fault, NoRoom
from ...recorder import Recorder, Tensor

FOLDER = "/tmp"  # wherever the model and the process are
LEVEL = "4"  # the first debug_level that writes floats too
LOG_READER = "/opt/vision_apps/vx_app_arm_remote_log.out"

# The core that wrote it, the subgraph, the tensor's id, its sizes from the batch to the channels, and width x height.
_NAME = re.compile(r"(?:C7x_\d+_)?tidl_trace(?:_(?:subgraph_)?(.+?)_)?(\d{4,})((?:_\d{4,}){2,4})_(\d+)x(\d+)")


def log_reader_is_stopped() -> bool:
    """Returns whether TI's log reader is installed but not running. The C7x waits for it to write each file."""
    if not os.path.exists(LOG_READER):
        return False
    for path in glob.glob("/proc/[0-9]*/comm"):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            if file.read().strip() == os.path.basename(LOG_READER)[:15]:
                return False
    return True


def dump(infer: Callable[[], object], wanted: dict[str, Any], batches: set[int], recorder: Recorder) -> None:
    """Records and deletes the traces that `infer` writes or rewrites, and leaves those of earlier runs alone."""
    before = _traces()

    def new_traces() -> list[str]:
        return sorted(path for path, state in _traces().items() if before.get(path) != state)

    try:
        infer()
        _record(new_traces(), wanted, batches, recorder)
    finally:
        for path in new_traces():
            os.remove(path)


def _traces() -> dict[str, tuple[int, int]]:
    paths = glob.glob(f"{FOLDER}/tidl_trace*") + glob.glob(f"{FOLDER}/C7x_*_tidl_trace*")
    return {path: (os.stat(path).st_mtime_ns, os.stat(path).st_size) for path in paths}


def _record(paths: list[str], wanted: dict[str, Any], batches: set[int], recorder: Recorder) -> None:
    stems = dict.fromkeys(re.sub(r"(_float\.bin|\.y)$", "", os.path.basename(path)) for path in paths)
    matches = [match for stem in stems if (match := _NAME.fullmatch(stem))]
    if not matches:
        raise Fault(f"TI's provider wrote no layer traces to {FOLDER}; check that it has room")
    keys = [f"{match[1] or ''}/{int(match[2])}" for match in matches]
    writers = Counter(keys)
    selection = wanted["chosen"]
    dumped = set()
    unscaled = unmatched = 0
    for key, match in zip(keys, matches):
        name = wanted["names"].get(key, match[0])
        if selection is not None and name not in selection:
            continue
        files = [path for end in ("_float.bin", ".y") if (path := f"{FOLDER}/{match[0]}{end}") in paths]
        data = np.fromfile(files[0], np.uint8).data
        tensor = _tensor(files, data, _shape(match), batches)
        if tensor is None and (disk := os.statvfs(FOLDER)).f_bavail * disk.f_frsize < 1 << 20:
            raise NoRoom(f"the trace {files[0]} is cut short: {FOLDER} is full")
        # Cores that share a layer each write a part of it.
        whole = tensor is not None and writers[key] == 1
        unmatched += not whole
        unscaled += tensor is not None and tensor.dtype != "float32"
        if name in dumped or not whole:
            name = match[0]
        dumped.add(name)
        recorder.tensor("layer", name, tensor or Tensor("uint8", [len(data)], data), file=os.path.basename(files[0]))
    recorder.missing_layers(
        [name for name in wanted.get("expected", selection or []) if name not in dumped],
        "they are fused away, ran on the Arm cores, or have no name in the artifacts' tempDir",
    )
    if unscaled:
        recorder.warning("scale_unknown", f"{unscaled} dumps hold the device's integers, of unknown sign and scale.")
    if unmatched:
        message = f"{unmatched} traces are one core's part of a tensor, or do not have the size that their names give."
        recorder.warning("dumps_unmatched", f"{message} They keep their files' names.")


def _shape(match: re.Match[str]) -> list[int]:
    batch, *between, channels = map(int, match[3].split("_")[1:])
    return [batch, *(size for size in between if size != 1), channels, int(match[5]), int(match[4])]


def _tensor(files: list[str], data: memoryview, named: list[int], batches: set[int]) -> Tensor | None:
    """Reads the first of a layer's files. Elements of four bytes go to `_float.bin` as they are, with no `.y`."""
    if files[0].endswith(".y"):
        types = {size: f"uint{8 * size}" for size in (1, 2, 4)}
    else:
        types = {4: "int32" if len(files) == 1 and _are_integers(data) else "float32"}
    for size, dtype in types.items():
        if len(data) == size * math.prod(named):
            return Tensor(dtype, named, data)
    # Where a batch lies side by side, the name has the padded width of all, and the file one sample after another.
    if files[0].endswith(".bin") and named[0] == 1:
        for batch in batches - {0, 1}:
            width, rest = divmod(len(data), 4 * batch * math.prod(named[:-1]))
            padding = named[-1] - batch * width
            if width and not rest and padding > 0 and padding % (batch - 1) == 0:
                return Tensor(types[4], [batch, *named[1:-1], width], data)
    return None


def _are_integers(data: memoryview) -> bool:
    """Guesses whether four-byte values are integers, which the file does not say.

    Read as floats, small integers are subnormal or NaN, as no layer's values are.
    """
    words = np.frombuffer(data, "<i4", len(data) // 4)
    words = words[words != 0]
    return 2 * int(((words > -(1 << 22)) & (words < 1 << 23)).sum()) > len(words)

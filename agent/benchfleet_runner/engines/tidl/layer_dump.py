"""Layer dumps on AM57x. TI's files have no type and no channel count; those come from the network. Runs on 3.5."""

import os
import re
import tempfile
from typing import Any, Dict, Optional, Tuple

from ...faults import Fault, NoRoom
from ...recorder import Recorder, Tensor
from .workers import Worker

PREFIX = "trace_dump_"


def dump(worker: Worker, frame: memoryview, wanted: Dict[str, Any], recorder: Recorder) -> None:
    """Runs one frame, and records the layers that TIDL writes to files."""
    worker.input[:] = frame
    worker.start(0)
    worker.wait()
    folder = tempfile.mkdtemp(dir=".")
    worker.cores[0].write_layer_outputs_to_file(os.path.join(folder, PREFIX))
    matches = (re.fullmatch(PREFIX + r"(\d+)_(\d+)x(\d+)\.bin", name) for name in os.listdir(folder))
    files = sorted(
        (int(match.group(1)), int(match.group(2)), int(match.group(3)), match.group(0)) for match in matches if match
    )
    if not files:
        raise Fault("TIDL wrote no layer dumps and gave no reason; check that the agent's disk has room")
    recorder.conditions(dump_core=worker.name)

    declared = {spec["id"]: spec for spec in wanted["tensors"]}
    missing = set(wanted["names"])
    unscaled = unmatched = 0
    for number, width, height, file_name in files:
        with open(os.path.join(folder, file_name), "rb") as file:
            data = memoryview(file.read())
        if not data or len(data) % max(width * height, 1):
            raise NoRoom("the dump {} is cut short; the agent's disk may be full".format(file_name))
        info, scale = _info(os.path.join(folder, file_name[:-4] + ".info"))
        spec = declared.get(number)
        if spec and (spec["size"], spec["width"], spec["height"]) == (len(data), width, height):
            if spec["name"] not in wanted["names"]:
                continue
            name, tensor = spec["name"], Tensor(spec["dtype"], spec["shape"], data)
            missing.discard(name)
            quantised = not name.startswith(("argmax", "detectionoutput"))  # those are classes, and floats
            unscaled += quantised and scale is None
            scale = scale if quantised else None
        else:  # that a file's number is its tensor's dataId is inferred, so one that does not fit is not guessed at
            name, tensor = file_name[:-4], Tensor("uint8", [len(data) // (width * height), height, width], data)
            scale = None
            unmatched += 1
        recorder.tensor("layer", name, tensor, scale=scale, file=file_name, info=info)
    recorder.missing_layers(sorted(missing), "TIDL wrote no file that fits them")
    if unscaled:
        message = "{} dumps hold the device's integers, not real values: TIDL gave no scale, as none does before 1.3.1."
        recorder.warning("scale_unknown", message.format(unscaled))
    if unmatched:
        message = "{} dumps fit no tensor of the network. They keep TI's names, as bytes of unknown sign and scale."
        recorder.warning("dumps_unmatched", message.format(unmatched))


def _info(path: str) -> Tuple[Optional[str], Optional[float]]:
    """Returns the text of a dump's .info file, and the scale by which its integers must be multiplied."""
    try:
        with open(path, errors="replace") as file:
            text = file.read(1000)
    except OSError:
        return None, None
    match = re.search(r"dataQ:\s*([1-9]\d*)", text)
    return text, 256 / int(match.group(1)) if match else None

"""benchfleet's OpenVINO engine beside OpenVINO's own benchmark_app, on ResNet-50."""

import re
import subprocess
from collections.abc import Iterator

import benchfleet
import corpus
from common import BIN, Row, in_turns, ratio

CALLS = 20


def openvino_loop() -> Iterator[Row]:
    """Each side is a process, and this machine's speed drifts, so there are many short rounds."""
    model = corpus.model("resnet50")
    settings = "-hint none -api sync -nthreads 1 -nstreams 1 -infer_precision f32 -shape [1,3,224,224]"
    command = [BIN / "benchmark_app", "-m", model, "-niter", str(CALLS), *settings.split()]
    values = {"engine": "openvino", "options.threads": 1, "dims.batch": 1, "timing.iterations": CALLS}

    def theirs_ms() -> float:
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return float(re.search(r"Median: +([\d.]+) ms", printed)[1])

    with benchfleet.connect() as client:
        pairs = in_turns(lambda: client.run(model, values).runs[0].summary.latency_ms.median, theirs_ms, 30)
    yield ratio("OpenVINO median on ResNet-50 / benchmark_app's", pairs, "ms", least=0.98, most=1.02)


BENCHMARKS = [openvino_loop]

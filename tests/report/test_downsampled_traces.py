"""The downsampling of a trace for the report's charts."""

import numpy as np
import pytest

from benchfleet import Trace
from benchfleet.analysis.downsample import downsample


@pytest.mark.parametrize("count", [1, 99, 100, 101, 10_007])
def test_downsampling_keeps_every_spike(count):
    durations = np.full(count, 10**6)
    durations[[0, count // 3, -1]] = 5e6, 7e6, 9e6
    trace = downsample(Trace({"compute": np.arange(count) * 10**7}, {"compute": durations}), [], 1, 100)
    assert len(trace.max_ms) <= 100
    assert sum(trace.counts) + trace.above == count
    spikes = [(time, value) for time, value in zip(trace.time_s, trace.max_ms, strict=True) if value > 1]
    assert spikes == [(index / 100, durations[index] / 1e6) for index in np.flatnonzero(durations > 1e6)]

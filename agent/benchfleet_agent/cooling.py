"""Lets a device cool before it is timed."""

import time
from collections.abc import Callable
from typing import Any

from .outcome import Failure
from .sampler import sensors

PERIOD_S = 0.6  # longer than the slowest sensor takes to be read again


def cool(to_c: float, limit_s: float, gpu_uuid: str | None, pid: int, pause: Callable[[float], None]) -> dict[str, Any]:
    """Returns the conditions to record. `pause` is told the temperature before each wait."""
    started = time.monotonic()
    with sensors(gpu_uuid, pid) as sources:
        while True:
            sample = {key: value for source in sources for key, value in source.sample().items()}
            now_c = sample.get("gpu_temperature_c", sample.get("temperature_c"))
            if now_c is None:
                raise Failure("job", "timing.cool_to would have no effect: this device has no temperature sensor")
            if now_c <= to_c or time.monotonic() - started >= limit_s:
                return {"start_temperature_c": now_c, "cooling_s": round(time.monotonic() - started, 1)}
            pause(now_c)
            time.sleep(PERIOD_S)

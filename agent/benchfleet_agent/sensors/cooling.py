"""Lets a device cool before it is timed."""

import time
from collections.abc import Callable
from typing import Any

from benchfleet_runner.faults import Fault

from .sampler import Target, open_sensors

PERIOD_S = 0.6  # longer than the slowest sensor takes to be read again


def cool(to_c: float, limit_s: float, target: Target, pause: Callable[[float], None]) -> dict[str, Any]:
    """Waits until the device is at `to_c`, or for `limit_s`, and returns the conditions to record.

    `pause` is called with the temperature before each wait.
    """
    started = time.monotonic()
    with open_sensors(target) as sources:
        while True:
            values = {key: value for source in sources for key, value in source.read_sensors().items()}
            now_c = values.get("gpu_temperature_c", values.get("temperature_c"))
            if now_c is None:
                raise Fault("timing.cool_to would have no effect: this device has no temperature sensor")
            if now_c <= to_c or time.monotonic() - started >= limit_s:
                return {"start_temperature_c": now_c, "cooling_s": round(time.monotonic() - started, 1)}
            pause(now_c)
            time.sleep(PERIOD_S)

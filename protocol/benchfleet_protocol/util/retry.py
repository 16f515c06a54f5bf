"""Retries with jittered back-off, so that a fleet does not return all at once."""

import threading

import tenacity

Errors = type[BaseException] | tuple[type[BaseException], ...]

LONGEST_PAUSE_S = 10.0


def retrying(on: Errors, stop: threading.Event, unless: Errors = ()) -> tenacity.Retrying:
    """Retries on these errors for ever, or until `stop` is set. Then the last error is raised."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, on) and not isinstance(error, unless)),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=LONGEST_PAUSE_S),
        stop=tenacity.stop_when_event_set(stop),
        sleep=tenacity.sleep_using_event(stop),
        reraise=True,
    )

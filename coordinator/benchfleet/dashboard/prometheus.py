"""Renders a fleet's metrics in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from benchfleet_protocol.util.text import escape_control_chars

from ..results import Device, Overview
from .views import DEVICE_STATES


class _FleetCollector(Collector):
    def __init__(self, overview: Overview | None) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("benchfleet_coordinator_up", "Whether the coordinator answers.", bool(self._overview))
        if not (overview := self._overview):  # zeros would read as an empty, healthy lab
            return
        yield from _device_gauges(overview.devices)
        yield GaugeMetricFamily("benchfleet_queued_runs", "Runs that wait for a device.", overview.queued_runs)
        yield GaugeMetricFamily("benchfleet_running_runs", "Runs under way.", len(overview.active))
        yield _counter(
            "benchfleet_faults", "Attempts that failed or were lost, by whose fault.", "fault", overview.faults
        )
        yield _counter(
            "benchfleet_moved_bytes",
            "Bytes of blobs and journals, to and from the coordinator.",
            "direction",
            overview.moved_bytes,
        )


def _device_gauges(devices: list[Device]) -> Iterator[Metric]:
    counts = Counter(device.state for device in devices)
    by_state = GaugeMetricFamily("benchfleet_devices", "Devices by state.", labels=["state"])
    for state in dict.fromkeys([*DEVICE_STATES, *counts]):  # a newer coordinator may have more states
        by_state.add_metric([state], counts[state])
    yield by_state
    by_device = GaugeMetricFamily("benchfleet_device_state", "1 for each device's state.", labels=["device", "state"])
    for device in devices:
        by_device.add_metric([escape_control_chars(device.name), device.state], 1)
    yield by_device


def _counter(name: str, description: str, label: str, counts: dict[str, int]) -> Metric:
    counter = CounterMetricFamily(name, description, labels=[label])
    for label_value, count in counts.items():
        counter.add_metric([label_value], count)
    return counter


def metrics_text(overview: Overview | None) -> bytes:
    """Returns the body of /metrics. Without an overview, it says only that the coordinator is down."""
    registry = CollectorRegistry()
    registry.register(_FleetCollector(overview))
    return generate_latest(registry)

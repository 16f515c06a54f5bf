"""A fleet's figures in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from benchfleet_protocol.util.text import escape_control_chars

from ..results import Overview
from .views import URGENCY


class _Fleet(Collector):
    def __init__(self, overview: Overview | None) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("benchfleet_coordinator_up", "Whether the coordinator answers.", bool(self._overview))
        if not (overview := self._overview):  # zeros would read as an empty, healthy lab
            return
        states = GaugeMetricFamily("benchfleet_devices", "Devices by state.", labels=["state"])
        for state in URGENCY:
            states.add_metric([state], sum(device.state == state for device in overview.devices))
        each = GaugeMetricFamily("benchfleet_device_state", "1 for each device's state.", labels=["device", "state"])
        for device in overview.devices:
            each.add_metric([escape_control_chars(device.name), device.state], 1)
        yield from (states, each)
        yield GaugeMetricFamily("benchfleet_queued_runs", "Runs that wait for a device.", overview.queued_runs)
        yield GaugeMetricFamily("benchfleet_running_runs", "Runs under way.", len(overview.active))
        for name, help, label, counts in (
            ("faults", "Attempts that failed or were lost, by whose fault.", "fault", overview.faults),
            (
                "moved_bytes",
                "Bytes of blobs and journals, to and from the coordinator.",
                "direction",
                overview.moved_bytes,
            ),
        ):
            counter = CounterMetricFamily(f"benchfleet_{name}", help, labels=[label])
            for value, count in counts.items():
                counter.add_metric([value], count)
            yield counter


def text(overview: Overview | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fleet(overview))
    return generate_latest(registry)

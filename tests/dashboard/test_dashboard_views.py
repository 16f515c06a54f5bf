"""The dashboard's views of a fleet, without a server."""

from benchfleet.dashboard.prometheus import metrics_text
from benchfleet.dashboard.views import SMALL_FLEET, fleet_sections
from benchfleet.results import Device, Overview


def fleet_of(*states):
    devices = [Device(f"a{index}/cpu", state, {}, {}, {}) for index, state in enumerate(states)]
    return Overview(devices, active=[], queue=[], waiting={}, queued_runs=0, faults={}, moved_bytes={})


def listed_states(*states):
    (table,) = fleet_sections(fleet_of(*states), [])[0].parts
    return [row[table.headings.index("State")].text for row in table.rows]


def test_a_small_fleet_keeps_its_order_and_shows_an_unknown_state():
    assert listed_states("idle", "rebooting", "offline") == ["idle", "rebooting", "offline"]


def test_a_large_fleet_lists_unknown_and_urgent_states_first():
    assert listed_states(*["idle"] * SMALL_FLEET, "offline", "rebooting")[:3] == ["rebooting", "offline", "idle"]


def test_prometheus_counts_devices_in_an_unknown_state():
    lines = metrics_text(fleet_of("rebooting", "rebooting")).decode().splitlines()
    assert 'benchfleet_devices{state="rebooting"} 2.0' in lines
    assert 'benchfleet_devices{state="idle"} 0.0' in lines

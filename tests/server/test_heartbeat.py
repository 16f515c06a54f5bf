"""The heartbeat and the lease follow the size of the fleet."""

import pytest

from benchfleet.server.scheduling.heartbeat import Heartbeat
from benchfleet.server.scheduling.scheduler import Scheduler
from benchfleet.server.scheduling.settings import Settings
from benchfleet_agent.state_machine import SILENT_HEARTBEATS
from benchfleet_protocol.messages import Capabilities, DeviceCapabilities, Status
from benchfleet_protocol.util.files import new_id

OFFER = Capabilities([DeviceCapabilities("cpu", {})])


@pytest.mark.parametrize(
    ("settings", "agents", "interval_s", "lease_s"),
    [
        ({}, 0, 2, 30),
        ({}, 2000, 2, 30),
        ({}, 5000, 5, 50),
        ({}, 20_000, 11, 110),
        ({"heartbeat_s": 2}, 20_000, 2, 30),
        ({"heartbeat_s": 10}, 1, 10, 40),
        ({"lease_s": 30}, 20_000, 3, 30),
        ({"lease_s": 8}, 20_000, 2, 8),
        ({"lease_s": 600}, 1, 2, 600),
    ],
)
def test_they_stretch_unless_they_are_configured(settings, agents, interval_s, lease_s):
    heartbeat = Heartbeat(Settings(**settings), agents, 0)
    assert (heartbeat.interval_s, heartbeat.lease_s) == (interval_s, lease_s)
    assert settings or lease_s > SILENT_HEARTBEATS * interval_s  # so an agent reconnects in time


def test_a_shrinking_lease_still_covers_the_heartbeats_that_agents_were_told():
    heartbeat = Heartbeat(Settings(), 20_000, 0)
    for now in range(1000):
        told_s = heartbeat.interval_s
        heartbeat.follow(10, now)
        assert heartbeat.lease_s >= 7 * told_s
    assert (heartbeat.interval_s, heartbeat.lease_s) == (2, 30)


def test_in_a_large_fleet_a_slow_heartbeat_is_kept_and_a_lost_agent_is_noticed_within_two_minutes():
    scheduler = Scheduler(Settings(), new_id, {f"agent-{at}": OFFER for at in range(30_000)}, {}, 0)

    def beat(name, now):
        return scheduler.status(name, name, Status("0" * 16, now + 1, [], OFFER), now)[-1].message.heartbeat_s

    assert beat("agent-0", 0) == beat("agent-1", 0) == 11
    alive, lost = (scheduler.fleet.agents[name] for name in ("agent-0", "agent-1"))
    for now in range(5, 120, 5):
        scheduler.tick(now)
        assert alive.online and lost.online == (now <= 110)
        if now % 10 == 0:
            beat("agent-0", now)

"""Sets how often agents send a heartbeat, and how long a silent one keeps its runs, from the size of the fleet."""

from .settings import Settings

SHORTEST_S = 2.0
LONGEST_S = 11.0  # with its lease of 110 s, a lost agent is still noticed within two minutes
PER_SECOND = 1000  # the heartbeats of the whole fleet, up to `LONGEST_S`
SHORTEST_LEASE_S = 30.0
LEAST_BEATS_PER_LEASE = 4
BEATS_PER_LEASE = 10  # an agent reconnects after eight unanswered ones, and must have time for that
SHRINK = 0.75  # the most in one lease, since an agent keeps the old interval until it hears of the new


class Heartbeat:
    """The present interval and lease. A value that the settings give is kept."""

    def __init__(self, settings: Settings, agents: int, now: float) -> None:
        self._settings = settings
        self.interval_s = self._interval_for(agents)
        self._changed = now

    @property
    def lease_s(self) -> float:
        beats = LEAST_BEATS_PER_LEASE if self._settings.heartbeat_s else BEATS_PER_LEASE
        return self._settings.lease_s or max(SHORTEST_LEASE_S, beats * self.interval_s)

    def follow(self, agents: int, now: float) -> None:
        """Stretches the interval at once if the fleet has grown, and shortens it in steps if it has shrunk."""
        wanted_s = self._interval_for(agents)
        if wanted_s >= self.interval_s or now - self._changed > self.lease_s:
            self.interval_s, self._changed = max(wanted_s, SHRINK * self.interval_s), now

    def _interval_for(self, agents: int) -> float:
        longest_s = min(LONGEST_S, (self._settings.lease_s or float("inf")) / BEATS_PER_LEASE)
        return self._settings.heartbeat_s or max(min(agents / PER_SECOND, longest_s), SHORTEST_S)

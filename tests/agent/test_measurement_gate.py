"""How measuring and bulk transfers take turns, and how agents share a host."""

import contextlib
import threading
import time

import pytest

from benchfleet_agent import host_lock
from benchfleet_agent.host_lock import HostLock
from benchfleet_agent.measurement_gate import MeasurementGate
from benchfleet_runner.faults import Fault
from helpers import until

BRIEF_S = 0.1  # to show that a thread stays out; a slow machine cannot fail it
LONG_S = 60


@pytest.fixture
def enter():
    """Gives a function that starts a thread in a section. It returns the events `inside` and `leave`."""

    def start(section):
        inside, leave = threading.Event(), threading.Event()

        def stay():
            with section():
                inside.set()
                leave.wait()

        threading.Thread(target=stay, daemon=True).start()
        stack.callback(leave.set)
        return inside, leave

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("kind", ["bulk", "measuring"])
def test_work_of_one_kind_runs_side_by_side(enter, kind):
    section = getattr(MeasurementGate(), kind)
    with section():
        inside, _ = enter(section)
        assert inside.wait(LONG_S)


def test_a_transfer_waits_for_a_measurement(enter):
    gate = MeasurementGate()
    with gate.measuring():
        transferring, _ = enter(gate.bulk)
        assert not transferring.wait(BRIEF_S)
    assert transferring.wait(LONG_S)


def test_a_measurement_waits_for_a_transfer_and_goes_before_the_next(enter):
    gate = MeasurementGate()
    with gate.bulk():
        assert not gate.wanted()
        measuring, end_measuring = enter(gate.measuring)
        until(gate.wanted)
        transferring, _ = enter(gate.bulk)
        assert not measuring.wait(BRIEF_S)
    assert measuring.wait(LONG_S)
    assert not transferring.wait(BRIEF_S)
    end_measuring.set()
    assert transferring.wait(LONG_S)
    assert not gate.wanted()


@pytest.mark.parametrize(("failing", "other"), [("bulk", "measuring"), ("measuring", "bulk")])
def test_an_error_opens_the_gate(enter, failing, other):
    gate = MeasurementGate()
    with pytest.raises(OSError), getattr(gate, failing)():
        raise OSError
    inside, _ = enter(getattr(gate, other))
    assert inside.wait(LONG_S)


def test_a_host_that_stays_locked_is_the_labs_fault(monkeypatch):
    monkeypatch.setattr(host_lock, "LOCK_WAIT_S", 0)
    monkeypatch.setattr(host_lock.orphans, "kill_abandoned", lambda: None)
    with HostLock().hold(time.sleep), pytest.raises(Fault) as caught, HostLock().hold(time.sleep):
        pass
    assert (caught.value.fault, "benchfleet-host" in str(caught.value)) == ("lab", True)
    with HostLock().hold(lambda _: pytest.fail("the lock was not released")):
        pass


def test_an_agents_attempts_share_the_host_until_another_agent_wants_it(enter):
    ours, theirs = HostLock(), HostLock()
    first, end_first = enter(lambda: ours.hold(time.sleep))
    second, end_second = enter(lambda: ours.hold(time.sleep))
    assert first.wait(LONG_S) and second.wait(LONG_S)
    waits = threading.Event()
    other, end_other = enter(lambda: theirs.hold(lambda seconds: (waits.set(), time.sleep(seconds))))
    assert waits.wait(LONG_S)
    third, _ = enter(lambda: ours.hold(time.sleep))
    end_first.set()
    assert not other.wait(BRIEF_S) and not third.is_set()
    end_second.set()
    assert other.wait(LONG_S)
    assert not third.wait(BRIEF_S)
    end_other.set()
    assert third.wait(LONG_S)

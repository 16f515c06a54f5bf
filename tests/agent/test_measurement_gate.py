"""How measuring and bulk transfers take turns, and how agents share a host."""

import contextlib
import threading

import pytest

from benchfleet_agent import measurement_gate
from benchfleet_agent.measurement_gate import MeasurementGate, lock_host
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
    monkeypatch.setattr(measurement_gate, "LOCK_WAIT_S", 0)
    monkeypatch.setattr(measurement_gate.orphans, "kill_abandoned", lambda: None)
    with lock_host(lambda _: None), pytest.raises(Fault, match="benchfleet-host") as caught, lock_host(lambda _: None):
        pass
    assert caught.value.fault == "lab"
    with lock_host(lambda _: pytest.fail("the lock was not released")):
        pass

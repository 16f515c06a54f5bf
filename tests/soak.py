"""Random faults on a real fleet, then an audit: python tests/soak.py [FAULTS [SEED]]"""

import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import models
from benchfleet.store.database import Store
from benchfleet.store.journals import intact_records, open_sealed
from helpers import QUICK, alive
from lab import Lab


def inflict(fault, lab, agent, relay, seconds):
    """Returns 1 if it killed a runner, which is the one fault that may fail a run."""
    daemon = lab.server if "coordinator" in fault else agent
    if fault == "kill runner":
        for started in agent.events("runner started")[-1:]:
            with contextlib.suppress(OSError):
                if os.getsid(started["pid"]) == started["pid"] and alive(started["pid"]):
                    os.kill(started["pid"], signal.SIGKILL)
                    return 1
        return 0
    if fault.startswith("pause"):
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        daemon.process.send_signal(signal.SIGCONT)
    elif fault.endswith("link"):
        {"cut link": relay.cut, "stall link": relay.stall, "slow link": lambda: setattr(relay, "bytes_per_s", 5e4)}[
            fault
        ]()
        time.sleep(seconds)
        relay.mend()
    else:
        daemon.stop() if fault.startswith("stop") else daemon.kill()
        for journal in agent.home.glob("agent/spool/*/journal") if fault == "power cut" else []:
            synced = sum(len(record.raw) for record in itertools.islice(intact_records(journal), 1))
            journal.write_bytes(journal.read_bytes()[: max(journal.stat().st_size - 100, synced)] + bytes(300))
        daemon.start("serving" if daemon is lab.server else "started")
    return 0


FAULTS = ["kill runner", "power cut", "cut link", "stall link", "slow link"]
FAULTS += [f"{verb} {noun}" for verb in ("kill", "stop", "pause") for noun in ("agent", "coordinator")]


def soak(lab, count, chance):
    admin = lab.serve(lease="2s", settings="attempts = 50\nquarantine_after = 50")
    relays = [lab.relay() for _ in range(3)]
    agents = [lab.agent(f"host{number}", relay=relay) for number, relay in enumerate(relays)]
    jobs, inflicted, runners_killed = {}, Counter(), 0
    for _ in range(count):
        if sum(admin.job(job).state in ("queued", "running") for job in list(jobs)[-6:]) < 2:
            seed = len(jobs)
            keys = {"on": "all", "pick": chance.choice(["all", "any"]), "dims.batch": 500, "collect.layers": True}
            jobs[admin.submit(models.dense(seed=seed, width=512), {**QUICK, **keys}, sweep={"seed": [0, 1, 2]})] = seed
        time.sleep(chance.uniform(0, 1))
        fault, host = chance.choice(FAULTS), chance.randrange(3)
        runners_killed += inflict(fault, lab, agents[host], relays[host], chance.uniform(0, 3))
        inflicted[fault] += 1

    runs = [run for job in jobs for run in admin.wait(job).runs]
    lab.assert_sound()
    failed = [run for run in runs if run.state != "succeeded"]
    assert all("SIGKILL" in run.error.message for run in failed) and len(failed) <= runners_killed, failed
    for run in runs:
        assert [each.state for each in run.attempt_log].count("counted") == 1, run
        if run.state == "succeeded":
            expected = admin.inputs(run.id)["x"] @ models.dense_weights(jobs[run.job], 512)
            np.testing.assert_allclose(admin.tensors(run.id)["product"], expected, atol=1e-3)
    started = Counter(each["attempt"] for agent in agents for each in agent.events("runner started"))
    with contextlib.closing(Store(lab.server.home)) as store:
        journals = [open_sealed(store, row[0]) for row in store.rows("SELECT journal FROM attempts WHERE size")]
    stored = {header["attempt"] for journal in journals for header in journal.headers("attempt")}
    assert max(started.values()) == 1, "an attempt ran twice"
    assert started.keys() <= stored, f"journals were lost: {started.keys() - stored}"
    attempts = Counter(each.state for job in jobs for run in admin.job(job).runs for each in run.attempt_log)
    print(f"{count} faults: {dict(inflicted)}")
    print(f"{len(runs)} runs, {len(failed)} failed by a killed runner; attempts: {dict(attempts)}; the store is sound")


if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), *[220, 0][len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        os.chdir(folder)
        soak(lab, count, random.Random(seed))

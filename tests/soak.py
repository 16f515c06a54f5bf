"""Random faults on a real fleet, then an audit.

    unshare --map-root-user --mount python tests/soak.py [FAULTS [SEED]]

Three hosts and the coordinator suffer faults side by side, each in an order that the seed decides. A fourth host has
no fault of its own, so it must never be blamed.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import benchfleet
import disks
import models
from benchfleet.store.database import Store
from benchfleet_protocol.journal import first_header, intact_records
from benchfleet_protocol.requests import CheckStore, CollectGarbage
from benchfleet_protocol.util import scratch
from helpers import QUICK, alive, cli_json, descendants, start, until
from lab import Lab, cpu_sets

HEALTHY = "healthy"  # the host that has no fault of its own
WIDTH = 128
MODELS = 4
AGENT_MIB, COORDINATOR_MIB = 24, 400
STRAYS = ".DS_Store", "notes.txt", "core.1234"


class Victim:
    """A daemon and the faults that it can suffer. Each fault is a method, and has been mended when it returns."""

    def __init__(self, daemon, ready, seed):
        self.daemon, self.ready, self.chance = daemon, ready, random.Random(seed)
        self.damaged = []

    def suffer(self, count):
        faults = list(itertools.islice(self._shuffled(), count))
        for fault in faults:
            time.sleep(self.chance.uniform(0, self.GAP_S))
            getattr(self, fault)()
            assert self.daemon.process.poll() is None, f"{self.daemon.home.name} ended after {fault}"
        return faults

    def _shuffled(self):
        while True:
            yield from self.chance.sample(self.FAULTS, len(self.FAULTS))

    def linger(self):
        time.sleep(self.chance.uniform(0, 6 if self.chance.random() < 0.15 else 1.5))  # at times longer than a lease

    def kill(self):
        self.daemon.kill()
        self.daemon.start(self.ready)

    def stop(self):
        self.daemon.stop()
        self.daemon.start(self.ready)

    def pause(self):
        self.daemon.process.send_signal(signal.SIGSTOP)
        self.linger()
        self.daemon.process.send_signal(signal.SIGCONT)

    def full_disk(self):
        ballast = disks.fill(self.daemon.home, but=self.chance.choice([0, 0, 50_000, 2_000_000]))
        if self.chance.random() < 0.2:
            self.kill()
        else:
            self.linger()
        ballast.unlink()

    def read_only(self):
        (folder := self.daemon.home / self.chance.choice(self.FOLDERS)).mkdir(exist_ok=True)
        with disks.read_only(folder):
            self.linger()

    def delete_file(self):
        self._damage(os.unlink)

    def cut_file(self):
        self._damage(lambda path: os.truncate(path, int(path.stat().st_size * self.chance.random())))

    def _damage(self, damage):
        """Waits a while for a file of the chosen kind, since most are there only briefly."""
        pattern, which, deadline = self.chance.choice(self.FILES), self.chance.random(), time.monotonic() + 2
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if paths := sorted(self.daemon.home.glob(pattern)):
                    self.damaged.append(path := paths[int(which * len(paths))])
                    return damage(path)
            time.sleep(0.01)


class Host(Victim):
    GAP_S = 1.5
    FOLDERS = "agent/spool", "agent/cache"
    FILES = "agent/spool/*/journal", "agent/spool/*/journal", "agent/cache/[0-9a-f]*"
    FAULTS = "kill stop pause full_disk read_only delete_file cut_file".split()  # noqa: SIM905
    FAULTS += "kill_runner power_cut cut_link stall_link slow_link stray_file".split()  # noqa: SIM905

    def __init__(self, daemon, relay, seed):
        super().__init__(daemon, "started", seed)
        self.relay, self.killed = relay, set()

    def kill_runner(self):
        for started in self.daemon.events("runner started")[-1:]:
            with contextlib.suppress(OSError):
                if started["pid"] in descendants(self.daemon.process.pid):
                    self.killed.add(started["attempt"])
                    os.kill(started["pid"], signal.SIGKILL)

    def power_cut(self):
        self.daemon.kill()
        for journal in self.daemon.home.glob("agent/spool/*/journal"):
            synced = sum(len(record.raw) for record in itertools.islice(intact_records(journal), 1))
            journal.write_bytes(journal.read_bytes()[: max(journal.stat().st_size - 100, synced)] + bytes(300))
            self.damaged.append(journal)
        self.daemon.start(self.ready)

    def _spoil_link(self, spoil):
        spoil()
        self.linger()
        self.relay.mend()

    def cut_link(self):
        self._spoil_link(self.relay.cut)

    def stall_link(self):
        self._spoil_link(self.relay.stall)

    def slow_link(self):
        self._spoil_link(lambda: setattr(self.relay, "bytes_per_s", 5e4))

    def stray_file(self):
        folder = self.daemon.home / self.chance.choice(self.FOLDERS)
        folder.mkdir(exist_ok=True)
        (folder / self.chance.choice(STRAYS)).write_text("not ours")


class Coordinator(Victim):
    GAP_S = 3.0
    FOLDERS = "incoming", "journals", "blobs"
    FILES = "incoming/*", "incoming/*", "blobs/*"
    FAULTS = "kill stop pause full_disk read_only delete_file cut_file".split()  # noqa: SIM905
    FAULTS += "kill_worker kill_worker collect delete_index".split()  # noqa: SIM905

    def kill_worker(self):
        deadline = time.monotonic() + self.chance.uniform(0, 2)
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                for pid in descendants(self.daemon.process.pid):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)

    def collect(self):
        """Runs `store gc`, at times on a full disk, and at times kills the coordinator under it."""
        ballast = disks.fill(self.daemon.home, but=self.chance.choice([0, 1 << 40]))
        command = start("store", "gc", "--dumps-older-than", "0", "--yes", BENCHFLEET_HOME="admin")
        if self.chance.random() < 0.3:
            time.sleep(self.chance.uniform(0.3, 1))
            self.kill()
        _, stderr = command.communicate(timeout=120)
        ballast.unlink()
        assert "a bug in benchfleet" not in stderr, stderr

    def delete_index(self):
        (self.daemon.home / "store.db").unlink()
        assert self.daemon.process.wait(60) == 6
        self.daemon.start(self.ready)


class Feeder:
    """Keeps the fleet busy. One job in eight is too large for every agent's disk."""

    def __init__(self, home, seed):
        self.home, self.chance, self.done = home, random.Random(seed), threading.Event()
        self.kinds = {
            **{seed: (models.dense(f"dense{seed}.onnx", seed, WIDTH), QUICK) for seed in range(MODELS)},
            "program": ({"engine": "command"}, {"options": {"program": "sh", "args": ["-c", "setsid sleep 9999 &"]}}),
            "large model": (models.dense("large.onnx", width=2700), QUICK),
            "large dump": (models.swelling(values=6_500_000), {**QUICK, "collect.layers": True}),
        }

    def feed(self):
        kinds = (kind for _ in itertools.count() for kind in self._round())
        with benchfleet.connect(self.home) as client:
            for kind in itertools.takewhile(lambda _: not self.done.is_set(), kinds):
                while not self.done.is_set():
                    with contextlib.suppress(benchfleet.BenchfleetError):  # its disk may be full, or its files gone
                        if sum(job.state in ("queued", "running") for job in client.jobs(30)) < 6:
                            self.submit(client, kind)
                            break
                    time.sleep(0.3)

    def _round(self):
        kinds = [*range(MODELS), *range(MODELS), *range(MODELS), "program", "program", "large model", "large dump"]
        return self.chance.sample(kinds, len(kinds))

    def submit(self, client, kind, **keys):
        model, values = self.kinds[kind]
        keys = {"on": "all", "pick": self.chance.choice(["all", "any", "any"]), "tags.kind": str(kind), **keys}
        keys["isolation"] = self.chance.choice(["host", "device", "device"])
        if kind in range(MODELS):  # with a batch of 1 the journal is a row of the index
            keys |= {"dims.batch": self.chance.choice([1, 50, 50]), "collect.layers": True, "repeats": 2}
        if str(kind).startswith("large"):
            keys |= {"on": self.chance.choice([HEALTHY, HEALTHY, "host0"])}
        return client.submit(model, {**values, **keys})


def soak(lab, count, seed):
    homes = ["home", HEALTHY, "host0", "host1", "host2"]
    for name in homes:
        lab.enter_context(disks.small(lab.folder / name, COORDINATOR_MIB if name == "home" else AGENT_MIB))
    admin = lab.serve(lease="4s", settings="quarantine_after = 99")
    lab.person("admin", "admin")  # at the home itself, a command would take the place of a coordinator that is down
    relays, config = [lab.relay() for _ in range(3)], f'programs.sh = "sh"\n{cpu_sets()}'
    lab.agent(HEALTHY, config=config)
    hosts = [
        Host(lab.agent(f"host{number}", relay=relay, config=config), relay, f"{seed} {number}")
        for number, relay in enumerate(relays)
    ]
    feeder, share = Feeder(lab.folder / "admin", seed), count // 4 + count // 40
    with ThreadPoolExecutor(5) as threads:
        feeding = threads.submit(feeder.feed)
        suffering = [threads.submit(host.suffer, share) for host in hosts]
        suffering.append(threads.submit(Coordinator(lab.server, "serving", seed).suffer, count - 3 * share))
        try:
            faults = Counter(fault for future in suffering for fault in future.result())
        finally:
            feeder.done.set()
        feeding.result()

    print(f"{count} faults: {dict(faults)}", flush=True)
    failed = finish(admin, feeder)
    jobs = [admin.wait(job.id) for job in admin.jobs(10**6)]
    runs, oversized = [run for job in jobs for run in job.runs], sum("large" in job.tags["kind"] for job in jobs)
    print(f"{len(jobs)} jobs, {oversized} oversized; {len(runs)} runs: {dict(Counter(run.state for run in runs))}")
    attempts = Counter(attempt.state for run in runs for attempt in run.attempt_log)
    print(f"attempts: {dict(attempts)}; {len(failed)} retried")
    destroyed = {path.parent.name[:16] for host in hosts for path in host.damaged}
    with contextlib.ExitStack() as audits:  # each runs, the last first, even if another fails
        audits.callback(audit_leftovers, lab)
        audits.callback(audit_rebuild, lab, runs, destroyed)
        audits.callback(audit_attempts, lab, destroyed)
        audits.callback(audit_sharing, lab, jobs)
        audits.callback(audit_results, admin, jobs)
        audits.callback(audit_blame, failed, {attempt for host in hosts for attempt in host.killed})
    print("The store is sound, and nothing is left over")


def finish(admin, feeder):
    """Restores the models that were damaged in the store, retries the runs that failed, and returns those."""
    for job in admin.jobs(10**6):
        admin.wait(job.id)
    for problem in admin._connection.call(CheckStore())["problems"]:
        assert problem.startswith("blobs/"), problem
        Path("home", problem.split()[0]).unlink(missing_ok=True)  # as it advises
    for kind in feeder.kinds:
        admin.wait(feeder.submit(admin, kind, pick="all"))
    failed = []
    for job in admin.jobs(10**6):
        if not job.tags["kind"].startswith("large") and job.state == "failed":
            failed += [run for run in admin.job(job.id).runs if run.error]
            admin.retry(job.id)
    return failed


def audit_blame(failed, killed):
    """A sound job is blamed only where its runner was killed, which looks like running out of memory."""
    blamed = [run.error for run in failed if run.error.fault != "lab" and run.attempt_log[-1].id not in killed]
    assert not blamed, blamed


def audit_results(admin, jobs):
    for job in jobs:
        for run in job.runs:
            counted = [attempt for attempt in run.attempt_log if attempt.state == "counted"]
            if job.tags["kind"].startswith("large"):
                assert run.state == "failed", run
                assert len(counted) <= 1, run
                continue
            assert run.state == "succeeded", run
            assert len(counted) == 1, run
            if job.tags["kind"] != "program":
                product = admin.inputs(run.id)["x"] @ models.dense_weights(int(job.tags["kind"]), WIDTH)
                np.testing.assert_allclose(admin.tensors(run.id)["y"], np.tanh(product.clip(0)), atol=1e-4)
                assert len(admin.trace(run.id).latency_ms) == 3, run


def audit_attempts(lab, destroyed):
    """Every attempt that ended well is in the store, unless we destroyed its only copy. None ran twice."""
    until(lambda: all(path.name in STRAYS for path in lab.folder.glob("*/agent/spool/*")))
    agents = [daemon for daemon in lab.daemons if daemon is not lab.server]
    started = Counter(event["attempt"] for agent in agents for event in agent.events("runner started"))
    assert max(started.values()) == 1, "an attempt ran twice"
    ended = {event["attempt"] for agent in agents for event in agent.events("attempt ended") if not event["error"]}
    with contextlib.closing(Store(lab.server.home)) as store:
        stored = {row[0] for row in store.rows("SELECT id FROM attempts WHERE size")}
    assert ended - destroyed <= stored, f"results were lost: {ended - destroyed - stored}"
    blamed = Counter(event["device"] for event in lab.server.events("fault counted"))
    assert not any(device.startswith(f"{HEALTHY}/") for device in blamed), blamed
    assert blamed, blamed
    assert cli_json("store", "check", BENCHFLEET_HOME=lab.server.home)["ok"]
    for daemon in lab.daemons:
        assert "Traceback" not in daemon.log.read_text(), daemon.log


def audit_sharing(lab, jobs):
    """By each agent's own log, runners overlapped only on different CPU sets, and only where both jobs allowed it."""
    runs = {attempt.id: (job, run) for job in jobs for run in job.runs for attempt in run.attempt_log}
    overlaps = 0
    for agent in (daemon for daemon in lab.daemons if daemon is not lab.server):
        running = {}
        for event in agent.events():
            if event["event"] == "started":  # its runners died with the last agent
                running = {}
            elif event["event"] == "attempt ended":
                running.pop(event["attempt"], None)
            elif event["event"] == "runner started":
                running[event["attempt"]] = event["device"]
                if len(running) > 1:
                    overlaps += 1
                    assert sorted(running.values()) == ["cpu:0", "cpu:1"], running
                    assert {runs[id][0].spec["isolation"] for id in running} == {"device"}, running
    for job, run in runs.values():
        assert job.spec["isolation"] == "device" or not run.conditions.get("neighbours"), run
    assert overlaps
    print(f"{overlaps} runners started beside another, and each had its own cores")


def audit_rebuild(lab, runs, destroyed):
    copy = lab.folder / "copy"
    for name in "journals", "blobs":
        shutil.copytree(lab.server.home / name, copy / name)
    with contextlib.closing(Store(lab.server.home)) as store:
        counted = store.rows("SELECT run, journal FROM attempts WHERE state = 'counted' AND error IS NULL")
        owners = dict(map(tuple, store.rows("SELECT journal, id FROM attempts WHERE error IS NOT NULL")))
    in_files = {run for run, journal in counted if (copy / "journals" / journal).exists()}
    # A journal whose first record we destroyed on its agent names no run. Rebuild must report those, and only those.
    headless = [path for path in (copy / "journals").iterdir() if first_header(path).get("kind") != "attempt"]
    assert {owners.get(path.name) for path in headless} <= destroyed
    problems = cli_json("store", "rebuild", status=6 if headless else 0, BENCHFLEET_HOME=copy)["problems"]
    assert {problem.split()[0] for problem in problems} == {f"journals/{path.name}" for path in headless}
    for path in headless:
        path.unlink()
    assert in_files
    with benchfleet.connect(copy) as client:
        rebuilt = {run.id: run for job in client.jobs(10**6) for run in client.job(job.id).runs}
    for run in (run for run in runs if run.id in in_files):
        kept = ("job", "state", "device", "params", "repeat", "summary", "metrics", "conditions", "warnings")
        kept += "started_at", "ended_at"
        assert [getattr(rebuilt[run.id], key) for key in kept] == [getattr(run, key) for key in kept], run
    assert cli_json("store", "check", BENCHFLEET_HOME=copy)["ok"]
    print(f"{len(in_files)} runs were rebuilt with equal results; {len(headless)} journals had lost their first record")


def audit_leftovers(lab):
    for path in (lab.server.home / "incoming").glob("?" * 64):  # a client's upload is given an hour to be resumed
        os.utime(path, (0, 0))
    assert lab.ask(CollectGarbage(0, 0, True))["problems"] == []
    left = [*(lab.server.home / "journals").iterdir(), *(lab.server.home / "incoming").iterdir()]
    for daemon in lab.daemons:
        daemon.stop()
    left += lab.folder.glob(f"**/{scratch.PREFIX}*")
    assert not left, left
    until(lambda: not processes_in(lab.folder))


def processes_in(folder):
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            pid = int(path.parent.name)
            pids += [pid] if f"TMPDIR={folder}".encode() in path.read_bytes() and alive(pid) else []
    return pids


def main(count=2000, seed=0):
    with tempfile.TemporaryDirectory(prefix="soak") as name:
        os.chdir(folder := Path(name))
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        os.environ["BENCHFLEET_PATIENCE"] = "1m"
        try:
            with Lab(folder) as lab:
                soak(lab, count, seed)
        except BaseException:
            (logs := Path(f"{name}-logs")).mkdir()
            for path in folder.glob("*.log"):
                shutil.copy(path, logs)
            print(f"The daemons' logs are in {logs}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

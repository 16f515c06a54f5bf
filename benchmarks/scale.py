"""How costs grow with agents, with runs, and with a report's size."""

import base64
import contextlib
import functools
import gzip
import json
import re
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import zmq

import models
import rig
from benchfleet.server.scheduling.heartbeat import LONGEST_S, Heartbeat
from benchfleet.server.scheduling.settings import Settings
from benchfleet_protocol.keys import public_key
from benchfleet_protocol.requests import ChangeHold
from common import BIN, Row, cores, in_turns, launch_s, mebibytes, ratio, seconds
from helpers import until
from lab import Lab
from simulated import SPIKE_MS, Agent

AGENTS = 20_000
SPARE_DESCRIPTORS = 150
QUEUE_MESSAGES = 512  # after so many, libzmq has touched all the memory that it keeps for a connection's queues


def many_agents() -> Iterator[Row]:
    """Holds as many agents as the limit on open files allows, with the default heartbeat."""
    count = min(AGENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1] - SPARE_DESCRIPTORS)
    yield Row("simulated agents", count, "the limit on open files allows no more" * (count < AGENTS), least=AGENTS)
    heartbeat_s = Heartbeat(Settings(), count, 0).interval_s
    with rig.simulated_fleet("lab", count) as lab:
        used = cores(lab.server.process.pid, 2 * heartbeat_s)
        assert rig.online(lab) == count
        yield Row("  the coordinator's CPU, cores", used, f"with a heartbeat of {heartbeat_s:.0f} s", most=1)
        yield Row("  its peak memory so far, MiB", mebibytes(lab.server.process.pid), most=1024)

        lab.server.kill()
        back_s = seconds(lambda: lab.server.start("serving") and rig.wait_until_online(lab, count))
        yield Row("  all back after a restart, s", back_s, most=60)

    with rig.bare("heartbeats") as (pid, address), rig.agents(Path("lab"), address, public_key(rig.SECRET), 0):
        until(lambda: rig.connections(pid) > count, 180, every_s=0.5)
        time.sleep(10)  # for the last handshakes
        yield ratio("  CPU / bare heartbeat loop", [(used, cores(pid, 2 * heartbeat_s))], "cores", most=2)


def hung_agents() -> Iterator[Row]:
    """Stops 1,000 agents of a fleet with the longest heartbeat. Their connections stay open, as on a hung board."""
    with rig.simulated_fleet("lab", 11_000) as lab:
        time.sleep(2 * LONGEST_S)  # until all have heard of it
        lab.simulators[-1].send_signal(signal.SIGSTOP)

        def are_offline() -> bool:
            return [device.state for device in lab.admin.devices("agent-10???")] == ["offline"] * 1000

        yield Row(
            "1,000 hung agents of 11,000 are offline after, s", seconds(lambda: until(are_offline, 300, 1)), most=120
        )


def long_lived_agents() -> Iterator[Row]:
    """Finds what an agent costs after hours, by sending as many heartbeats without waiting between them."""
    count = 300
    rig.enrol(folder := Path("lab").absolute(), count)
    with Lab(folder) as lab, zmq.Context() as context:
        lab.serve(heartbeat=None, lease=None)
        pid, key = lab.server.process.pid, public_key((folder / "home/coordinator.key").read_text())
        empty = mebibytes(pid, "VmRSS")
        secrets = (folder / "secrets").read_text().split()
        agents = [Agent(context, f"tcp://{lab.address}", key, secret, 0) for secret in secrets]
        for agent in agents:
            agent.socket.poll(flags=zmq.POLLOUT)
        for _ in range(QUEUE_MESSAGES + 16):
            for agent in agents:
                agent.beat()
            for agent in agents:
                agent.socket.poll()
                agent.listen()
        each = (mebibytes(pid, "VmRSS") - empty) / count
        context.destroy(linger=0)
    detail = f"worked out from {1024 * each:.0f} KiB each"
    yield Row(
        f"memory for {AGENTS:,} agents after {QUEUE_MESSAGES} heartbeats, MiB", empty + AGENTS * each, detail, most=1024
    )


def _command_s(lab: Lab, *words: object) -> float:
    return launch_s("env", f"BENCHFLEET_HOME={lab.server.home}", BIN / "benchfleet", *words)


def _finished(lab: Lab) -> int:
    return lab.server.log.read_bytes().count(b'"attempt counted"')


def many_runs() -> Iterator[Row]:
    """Measures with jobs of 100 runs, since the number of jobs is what a scheduler has to choose among."""
    model, values = models.relu(), {**rig.EMPTY_RUN, "repeats": 100, "wait": "1h"}
    with contextlib.ExitStack() as stack:
        labs = large, small = [stack.enter_context(rig.simulated_fleet(name, 8, iterations=1)) for name in "ab"]
        shown = [lab.admin.run(model, values).id for lab in labs]

        def hold(lab: Lab, action: str) -> None:
            lab.ask(ChangeHold("all", action))

        def rate(lab: Lab, jobs: int) -> float:
            """Returns the milliseconds for each run, with the queue filled up to so many jobs first."""
            for _ in range(jobs - sum(job.state in ("queued", "running") for job in lab.admin.jobs(10**6))):
                lab.admin.submit(model, values)
            before, started = _finished(lab), time.perf_counter()
            hold(lab, "resume")
            until(lambda: _finished(lab) >= before + 300, every_s=0.1)
            hold(lab, "drain")
            return 1000 * (time.perf_counter() - started) / (_finished(lab) - before)

        for lab in labs:
            hold(lab, "drain")
        pairs = in_turns(lambda: rate(large, 1000), lambda: rate(small, 10), 3)
        yield ratio("scheduling with 100,000 runs queued / 1,000", pairs, "ms a run", most=2)
        for state in "queued", "stored":
            for words in [["jobs"]] * 2, [["show", job] for job in shown]:
                timers = (
                    functools.partial(_command_s, lab, *command) for lab, command in zip(labs, words, strict=True)
                )
                yield ratio(f"{words[0][0]} with 100,000 runs {state} / 1,000", in_turns(*timers, 7), "s", most=2)
            for lab in labs if state == "queued" else []:
                hold(lab, "resume")
                until(lambda lab=lab: all(job.state == "succeeded" for job in lab.admin.jobs(10**6)), 1800, every_s=5)


def reports() -> Iterator[Row]:
    with rig.simulated_fleet("lab", 10, iterations=10_000) as lab:
        jobs = {
            runs: lab.admin.run(models.relu(), {"on": "all"}, sweep={"dims.batch": range(1, runs // 10 + 1)}).id
            for runs in (1000, 100)
        }
        timers = (functools.partial(_command_s, lab, "report", job, "-o", f"{runs}.html") for runs, job in jobs.items())
        yield ratio("report of 1,000 runs / 100", in_turns(*timers, 3), "s", most=12)
    page = Path("1000.html").read_text()
    views = json.loads(gzip.decompress(base64.b64decode(re.search(r'data-views="([^"]+)"', page)[1])))
    charts = (json.loads(re.search(r"""aria-label="Over time" data-figure='([^']+)'""", view)[1]) for view in views)
    yield Row("  its size, MB", len(page.encode()) / 1e6, most=10)
    yield Row(
        "  runs whose spike it shows", sum(max(chart["data"][0]["y"]) == SPIKE_MS for chart in charts), least=1000
    )


BENCHMARKS = many_agents, hung_agents, long_lived_agents, many_runs, reports

"""The exports that other tools display: Perfetto timelines and Parquet tables."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import gpus
import models
from helpers import needed_package


def export_timeline(client, id):
    """Returns a timeline's slices by track, and its counters. No two slices of a track may overlap."""
    client.export(id, "perfetto", "timeline.json")
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    assert all({"ph", "pid", "tid", "name"} <= event.keys() and event["ph"] in "MXC" for event in events)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {
        name: [event for event in events if event["ph"] == "X" and event["tid"] == tid] for tid, name in names.items()
    }
    for slices in tracks.values():
        assert slices[0]["ts"] >= 0
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    return tracks, [event for event in events if event["ph"] == "C"]


def test_a_timeline_has_a_track_for_each_phase_of_each_stream(client, monkeypatch):
    from benchfleet_agent.sensors import host

    monkeypatch.setattr(host, "telemetry", lambda **_: {"temperature_c": 61})
    gpus.configure(gpus.simulated())
    values = {"engine": "tensorrt", "timing": {"warmup": "0", "iterations": 20, "streams": 2}, "collect.profile": True}
    run = gpus.succeeded(client.run(models.dense(), values))
    tracks, counters = export_timeline(client, run.id)
    layers = tracks.pop("layers: means of a separate pass")
    assert [event["name"] for event in layers] == [layer.name for layer in run.profile]
    assert {name: len(slices) for name, slices in tracks.items()} == {
        f"stream {number} {phase}": 10 for number in (0, 1) for phase in ("enqueue", "H2D", "compute", "D2H")
    }
    computes = [event["dur"] / 1000 for name in tracks if "compute" in name for event in tracks[name]]
    assert np.median(computes) == pytest.approx(run.summary.compute_ms.median, abs=2e-6)
    assert {(event["name"], event["args"]["value"]) for event in counters} == {("temperature_c", 61)}


@pytest.mark.extended
def test_frames_that_share_a_core_get_tracks_of_their_own(client):
    import boards

    gpus.configure(boards.am57x())
    values = {"options": {"eves": 2, "double_buffer": True}, "timing": {"warmup": "0", "iterations": 8}}
    tracks, _ = export_timeline(client, gpus.succeeded(client.run(boards.model(), values)).id)
    assert sorted(tracks) == ["EVE0 host", "EVE0 host (2)", "EVE1 host", "EVE1 host (2)"]


@pytest.mark.extended
def test_duckdbs_medians_equal_the_summarys(client):
    needed_package("duckdb")
    import duckdb

    values = {"timing.duration": "100ms", "collect.profile": True, "expect.p99.max": 9}
    job = client.run(
        {"case": [{"model": models.dense()}, {"model": models.swelling()}]}, values, sweep={"seed": [1, 2]}
    )
    client.export(job, "parquet", "tables")
    rows = duckdb.sql(
        """SELECT run, median(latency_ms), any_value(latency_ms_median), count(*), any_value(number)
           FROM 'tables/traces.parquet' JOIN 'tables/runs.parquet' USING (run)
           JOIN 'tables/attributes.parquet' USING (run)
           WHERE NOT warmup AND name = 'seed' AND kind = 'param' GROUP BY run ORDER BY 5"""
    ).fetchall()
    assert rows == [
        (
            run.id,
            pytest.approx(median := run.summary.latency_ms.median, rel=1e-12),
            median,
            run.summary.iterations,
            seed,
        )
        for seed, run in enumerate(job.runs[:2], 1)
    ]
    counts = [
        duckdb.sql(f"SELECT count(*) FROM 'tables/{name}.parquet'").fetchall()[0][0]
        for name in ("runs", "layers", "checks")
    ]
    assert counts == [4, 2 * len(job.runs[0].profile), 2]

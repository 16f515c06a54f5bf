"""Importing trtexec's files and exporting to them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import models
from benchfleet import BadInput, RunError
from benchfleet.formats.trtexec import writing
from benchfleet.report.jobs import job_view
from benchfleet.report.text import render
from helpers import QUICK, journal_of, raises, strict_json

KINDS = ["log", "times", "profile", "output", "layers"]


def load(client, *paths, warmup_s=None):
    (run,) = client.import_results(*paths, warmup=warmup_s).runs
    return run


def export(client, run, kinds=KINDS):
    """The text of each format that the run has anything for."""
    texts = {}
    for kind in kinds if run.state == "succeeded" else ["log"]:
        try:
            texts[kind] = "".join(writing.export(kind, run, journal_of(client, run.id), "2020-01-02T03:04:05Z"))
        except BadInput:
            continue
        Path(kind).write_text(texts[kind])
        assert kind == "log" or strict_json(texts[kind])
    return texts


def assert_round_trip(client, run):
    texts = export(client, run)
    if not (run.summary or run.profile or run.error or "Layers:" in texts["log"]):
        del texts["log"]
    again = load(client, *texts)
    assert replace(again, id=run.id, job=run.job, attempt_log=run.attempt_log) == run
    assert export(client, again, texts) == texts


def saved(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return name


@pytest.mark.parametrize(
    "name", ["v8_rtx3090_resnet_fp32", "v8_a100_resnet_fp32", "v8_titanrtx_mobilenet_qat", "v10_rtx3060_alexnet_fp16"]
)
def test_real_runs_give_their_printed_summaries(client, samples, name):
    folder = samples / "trtexec" / "runs" / name
    run = load(client, folder / "graph.json", folder / "timing.json", folder / "profile.json")
    summary, printed = run.summary, json.loads((folder / "profile.metadata.json").read_text())["performance_summary"]
    assert summary.throughput_qps == pytest.approx(printed["Throughput"], rel=1e-5)
    assert summary.walltime_s == pytest.approx(printed["Total Host Walltime"], rel=1e-5)
    assert summary.total_compute_s == pytest.approx(printed["Total GPU Compute Time"], rel=1e-4)
    labels = {"Latency": summary.latency_ms, "GPU Compute Time": summary.compute_ms, "Enqueue Time": summary.enqueue_ms}
    for label, ours in {**labels, "H2D Latency": summary.h2d_ms, "D2H Latency": summary.d2h_ms}.items():
        low, high, mean, *ranks = printed[label]
        ordered = [ours.min, ours.max, ours.median, *([ours.p90, ours.p95] if len(ranks) == 4 else []), ours.p99]
        if label == "Enqueue Time":
            assert [*ordered, ours.mean] == pytest.approx([low, high, *ranks, mean], abs=0.01)
        else:
            assert [float(f"{value:.6g}") for value in ordered] == [low, high, *ranks]
            assert ours.mean == pytest.approx(mean, rel=1e-4)
    assert summary.end_to_end_ms == summary.latency_ms  # without transfers; subtracting stamps would blur it
    assert all(layer.type for layer in run.profile)
    assert not name.startswith("v10") or run.profile[1].nodes == [
        "/features/features.0/Conv",
        "/features/features.1/Relu",
    ]
    assert_round_trip(client, run)
    with raises("invalid_file", BadInput) as caught:
        load(client, folder / "profile.metadata.json")
    caught.match("profile.metadata.json .*not written by trtexec")


def test_every_real_file_imports_alone_and_survives_a_round_trip(client, samples):
    folder = samples / "trtexec"
    paths = [*folder.glob("l*/*"), *(path for path in folder.glob("runs/v8_rtx*/*") if "metadata" not in path.name)]
    runs = {path.stem: load(client, path) for path in paths}
    assert len(runs) == 13
    for run in runs.values():
        assert_round_trip(client, run)

    def figures(name):
        summary = runs[name].summary
        return summary.iterations, summary.throughput_qps, summary.latency_ms.median, summary.compute_ms.p99

    assert figures("v8.0.3_load") == (19138, 6378.46, 0.160278, 0.165878)
    assert figures("v8.2.3_load") == (18603, 6199.99, 0.15918, 0.156616)
    assert figures("v10.16.1_build_and_run") == (46125, 15374.3, 0.0440674, 0.041748)
    assert figures("v11.0.0_tail_excerpt") == (None, 23215, 0.0402832, 0.0413513)
    old, new = runs["v8.0.3_load"], runs["v10.16.1_build_and_run"]
    assert (old.summary.end_to_end_ms.mean, old.summary.latency_ms.p90, new.summary.end_to_end_ms) == (
        0.284299,
        None,
        None,
    )
    assert (old.conditions["engine_version"], old.summary.samples_per_s) == ("8.0.3", 4 * 6378.46)
    assert (new.conditions["gpu"], new.metrics["build_s"].value) == ("NVIDIA H100 PCIe", 8.09138)
    assert (new.summary.compute_ms.cv_percent, [each.code for each in new.warnings]) == (6.58751, ["unstable"])
    assert runs["v11.0.0_tail_excerpt"].conditions["engine_version"] == "11.0.0"
    profiled = runs["v10.16.1_profile_only"]
    assert (profiled.summary, len(profiled.profile), profiled.profile[1].mean_ms) == (None, 15, 0.0105)
    assert "Plugin not found" in runs["v10.16.0_failed"].error.message
    assert "Finish parsing network model" in runs["v8.2.3_failed"].error.message
    assert len(json.loads(export(client, runs["v8.4.1_layerinfo"])["layers"])["Layers"]) == 12


LOG_7 = """\
&&&& RUNNING TensorRT.trtexec # trtexec --deploy=net.prototxt --batch=4
[I] Batch: 4
[I] Warmup completed 8 queries over 100 ms
[I] Timing trace has 12 queries over 0.3 s
[I] Host Latency
[I] min: 3 ms (end to end 5 ms)
[I] max: 3.5 ms (end to end 6 ms)
[I] mean: 3.25 ms (end to end 5.5 ms)
[I] median: 3.25 ms (end to end 5.5 ms)
[I] percentile: 3.5 ms at 99% (end to end 6 ms at 99%)
[I] throughput: 40 qps
[I] walltime: 0.3 s
[I] Enqueue Time
[I] min: 0.5 ms
[I] max: 0.5 ms
[I] median: 0.5 ms
[I] GPU Compute
[I] min: 2 ms
[I] max: 2.5 ms
[I] mean: 2.25 ms
[I] median: 2.25 ms
[I] percentile: 2.5 ms at 99%
[I] total compute time: 0.00675 s
[I] === Profile (5 iterations ) ===
[I]          Layer   Time (ms)   Avg. Time (ms)   Time %
[I]   conv 1 + relu       7.50             1.50     75.0
[I]          Total        2.50             0.50     25.0
[I]          Total       10.00             2.00    100.0
&&&& PASSED TensorRT.trtexec # trtexec --deploy=net.prototxt --batch=4
""".replace("[I]", "[03/04/2021-10:00:00] [I]")


def times_7(swapped):
    def row(at, compute):
        copy, enqueue = {"startInMs": at, "endInMs": at + 0.75}, {"startEnqMs": at + 0.25, "endEnqMs": at + 0.75}
        if swapped:
            copy = dict(zip([*copy, *enqueue], [*enqueue.values(), *copy.values()], strict=True))
        rest = {"startComputeMs": at + 1, "endComputeMs": at + 1 + compute, "startOutMs": at + 4, "endOutMs": at + 4.25}
        return (
            copy
            | rest
            | {"inMs": 0.75, "computeMs": compute, "outMs": 0.25, "latencyMs": 1 + compute, "endToEndMs": 4.25}
        )

    return [row(*each) for each in ((0, 9), (50, 9), (100, 2), (200, 2.5), (300, 2.25))]


def test_version_7(client):
    run = load(client, saved("a", LOG_7))
    summary = run.summary
    assert (summary.iterations, summary.warmup_iterations, summary.throughput_qps, summary.samples_per_s) == (
        3,
        2,
        10,
        40,
    )
    assert (summary.end_to_end_ms.p99, summary.compute_ms.p99, summary.enqueue_ms.mean, summary.h2d_ms) == (
        6,
        2.5,
        None,
        None,
    )
    assert [(layer.name, layer.median_ms) for layer in run.profile] == [("conv 1 + relu", None), ("Total", None)]
    assert_round_trip(client, run)
    explicit = re.sub(r"\d+ (queries|qps)", r"0 \1", LOG_7.replace("Batch: 4", "Batch: Explicit"))
    summary = load(client, saved("b", explicit)).summary
    assert summary.iterations is summary.throughput_qps is summary.warmup_iterations is None

    for swapped in False, True:
        run = load(client, saved("times.json", times_7(swapped)), "a")
        trace = client.trace(run.id)
        assert (run.summary.iterations, run.summary.latency_ms.median, trace.start_ns["h2d"][2]) == (3, 3.25, 100e6)
        assert (run.summary.enqueue_ms.max, "enqueue" in trace.duration_ns) == (0.5, swapped)
    assert_round_trip(client, run)


def test_warmup_is_the_flags_or_the_logs_or_200_ms(client):
    saved("log", LOG_7), saved("times", times_7(True))
    runs = load(client, "times"), load(client, "times", "log"), load(client, "times", "log", warmup_s=0)
    assert [(run.summary.iterations, run.conditions["timing"]["warmup_s"]) for run in runs] == [
        (2, 0.2),
        (3, 0.1),
        (5, 0),
    ]


def test_files_that_are_not_valid_json_and_logs_from_a_ci_server(client):
    outputs = '[\n  { "name" : "a"b\\c"\n  , "dimensions" : "1x4"\n  , "values" : [ inf, -nan, -inf, 1.5e-07 ]\n  }\n'
    outputs += ', { "name" : "nan"\n  , "dimensions" : "1"\n  , "values" : [ 16777217 ]\n  }\n]\n'
    profile = '[\n  { "count" : 5 }\n, { "name" : "x"y", "timeMs" : 7.5, "averageMs" : 0, "percentage" : -nan }\n]'
    layers = '{"Layers": [{"Name": "x\\"y", "Alpha": -inf, "Metadata": "[ONNX Layer: a[0]]\x1f[ONNX Layer: inf]"}]}'
    logged = LOG_7.replace("conv 1 + relu", 'x"y').replace("--batch=4", "--batch=4 --exportOutput=output")
    stamped = "".join(f"2024-01-01T00:00:00Z \x1b[0m{line}\r\n" for line in logged.splitlines())
    Path("log").write_bytes(stamped.encode("utf-16"))
    run = load(client, saved("output", outputs), saved("p", profile), saved("l", layers), "log")
    tensors = client.tensors(run.id)
    np.testing.assert_array_equal(tensors['a"b\\c'], np.float32([[np.inf, np.nan, -np.inf, 1.5e-7]]), strict=True)
    assert tensors["nan"].tolist() == [16777217]
    assert run.warnings[0].code == "non_finite_output"
    assert (run.profile[0].name, run.profile[0].nodes, run.summary.iterations) == ('x"y', ["a[0]", "inf"], 3)
    assert_round_trip(client, run)


def test_what_is_foreign_or_holds_no_result_is_refused_with_the_cause(client):
    saved("log", LOG_7)
    slower = [{**row, "computeMs": 7} for row in times_7(True)]
    first, *_, last = LOG_7.splitlines(keepends=True)
    for files, code, cause in (
        ([saved("a", "")], "invalid_file", "is empty"),
        ([saved("b", [])], "invalid_file", "is empty"),
        ([saved("c", {"name": 1})], "invalid_file", "not written by trtexec"),
        ([models.relu()], "invalid_file", "not written by trtexec"),
        (["absent"], "not_found", "absent"),
        ([saved("d", first.strip())], "no_result", "^d "),
        ([saved("e", LOG_7[: LOG_7.index("GPU Compute")])], "invalid_file", "summary is cut short"),
        ([saved("f", LOG_7[: LOG_7.index("Total")])], "invalid_file", "table is cut short"),
        ([saved("g", first + LOG_7 + last.strip())], "invalid_file", "ran at once"),
        ([saved("h", json.dumps(times_7(True))[:-20])], "invalid_file", "trtexec's times.*cannot be read"),
        ([saved("i", [*times_7(True), {}])], "invalid_file", "no number for startInMs"),
        ([saved("j", times_7(True)[:2])], "invalid_value", "`warmup`"),
        ([saved("k", [{"name": "y", "dimensions": "2x2", "values": [1]}])], "invalid_file", "2x2 has 1 values"),
        ([saved("l", [{"count": 1}])], "invalid_file", "no layers"),
        ([saved("m", slower), "log"], "conflict", "m and log .*figures differ"),
        ([saved("n", {"Layers": ["other"]}), "log"], "conflict", "layers differ"),
        (["log", "log"], "conflict", "log and log are the same"),
    ):
        with raises(code, BadInput) as caught:
            load(client, *files)
        caught.match(cause)
    assert client.jobs() == []


@pytest.mark.extended
@pytest.mark.parametrize("warmup", ["0", "200ms"])
def test_a_run_of_another_engine_keeps_its_figures_through_all_five_formats(client, warmup):
    values = {"timing.warmup": warmup, "timing.iterations": 500, "collect.profile": True}
    (run,) = client.run(models.dense(), QUICK | values).runs
    texts = export(client, run)
    rows = json.loads(texts["times"])
    assert list(texts) == KINDS
    assert len(rows) == 500 + run.summary.warmup_iterations
    assert "endToEndMs" in rows[0]
    for again in load(client, *texts), load(client, "times", warmup_s=0.2 * (warmup != "0")):
        zeros = dict.fromkeys(("enqueue_ms", "h2d_ms", "d2h_ms"))
        assert replace(again.summary, **zeros, samples_per_s=run.summary.samples_per_s) == run.summary
    again = load(client, *texts)
    assert (again.engine, again.profile) == ("onnxruntime", run.profile)
    np.testing.assert_array_equal(client.tensors(again.id)["y"], client.tensors(run.id)["y"], strict=True)
    assert load(client, "log").summary.throughput_qps == pytest.approx(run.summary.throughput_qps, rel=1e-5)


@pytest.mark.extended
def test_an_import_is_a_job_like_any_other_on_a_fleet(lab):
    admin = lab.serve()
    job = admin.import_results(saved("times.json", times_7(True)), saved("a.log", LOG_7), tags={"gpu": "t4"})
    assert (job.ok, job.name, job.tags, job.state) == (True, "times", {"gpu": "t4"}, "succeeded")
    assert "3.250" in render(job_view(admin.show("last")))
    assert "Host Latency" in admin.job_logs("last")[0].output
    admin.export("last", "trtexec-times", "exported")
    assert len(strict_json(Path("exported").read_text())) == 5
    with raises("no_result", BadInput) as caught:
        admin.export("last", "trtexec-output", "exported")
    caught.match("no output")

    failed = saved("failed.log", "[03/04/2021-10:00:00] [E] No such layer\n&&&& FAILED TensorRT.trtexec # trtexec\n")
    job = admin.import_results(failed)
    assert (job.exit_status, job.runs[0].error) == (1, RunError("job", "No such layer", bad_input=False))
    admin.export("last", "trtexec-log", "exported")
    assert "&&&& FAILED" in Path("exported").read_text()
    with raises("unsupported", BadInput) as caught:
        admin.retry("last")
    caught.match("imported")
    assert admin.store_check().to_dict() == {"ok": True, "journals": 2, "blobs": 0, "problems": []}

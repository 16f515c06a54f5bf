"""Imports of several runs, of logs that are cut or wrapped, of folders, and of CK's experiment records."""

import json
from pathlib import Path

import pytest

from benchfleet import BadInput
from benchfleet.formats import importing
from helpers import raises
from parsers import CNTK_LOG

FAILED = "[I] === Model Options ===\n[E] No such layer\n"


def log(ms=2.0, flags="", body=None, more="", end="PASSED"):
    def phase(label, value):
        return f"[I] {label}: min = {value} ms, max = {value} ms, mean = {value} ms, median = {value} ms\n"

    summary = (
        f"[I] Timing trace has 4 queries over {ms / 250} s\n[I] === Performance summary ===\n"
        f"[I] Throughput: {1000 / ms:g} qps\n{phase('Latency', ms)}{phase('Enqueue Time', 0.0025)}"
        f"{phase('GPU Compute Time', ms)}[I] Total Host Walltime: {ms / 250} s\n"
        f"[I] Total GPU Compute Time: {ms / 250} s\n"
    )
    command = f"TensorRT.trtexec [TensorRT v8601] # trtexec --onnx=m.onnx {flags}".strip()
    text = f"&&&& RUNNING {command}\n{summary if body is None else body}{more}" + f"&&&& {end} {command}\n" * bool(end)
    return "".join("[05/06/2024-10:00:00] " * line.startswith("[") + line for line in text.splitlines(keepends=True))


def tail(text, lines):
    return "".join(text.splitlines(keepends=True)[-lines:])


def times(ms=2.0, first=5000):
    """Its stamps are too coarse for the enqueue, and a little off for the wall time."""
    stamps = [dict.fromkeys(("startEnqMs", "endEnqMs", "startH2dMs"), first + at * (ms + 0.01)) for at in range(4)]
    rest = {"h2dMs": 0, "computeMs": ms, "d2hMs": 0}
    return [row | rest | dict.fromkeys(("startComputeMs", "startD2hMs"), row["startEnqMs"]) for row in stamps]


def table(total):
    rows = "".join(f"[I] {total:.2f} {total / 4:.4f} 0.5 100.0 {name}\n" for name in ("conv", "Total"))
    return f"[I] === Profile (4 iterations ) ===\n[I] Time(ms) Avg.(ms) Median(ms) Time(%) Layer\n{rows}"


def profile(total, count=4):
    return [{"count": count}, {"name": "conv", "timeMs": total, "averageMs": total / 4, "percentage": 100}]


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return list(map(Path, files))


def read(*contents, warmup_s=None, **named):
    return importing.read(save({f"{at}.txt": each for at, each in enumerate(contents)} | named), warmup_s)


def medians(runs):
    return [run.reported.summary and run.reported.summary.latency_ms.median for run in runs]


def codes(run):
    return [each.code for each in run.reported.warnings]


SWEEP = log(2, "--exportTimes=a") + log(3, "--exportTimes=b") + log(4, "--fp16")
SWEEP += log(flags="--int8", body=FAILED, end="FAILED") + log(flags="--best", body="[I] Starting\n", end="")
SWEEP += "Segmentation fault\n" + log(5, "--fp16")
WRAPPERS = {
    "plain": lambda line: line,
    "compose": lambda line: f"\x1b[36mbench-1  |\x1b[0m {line}",
    "journalctl": lambda line: f"May 06 10:00:00 orin sh[81]: #033[32m{line}#033[0m",
    "gh": lambda line: f"job\tstep\t2024-05-06T10:00:00.1234567Z ^[[36;1m{line}^[[0m",
    "docker's file": lambda line: json.dumps({"log": f"\x1b[1m{line}\r\n", "stream": "stdout"}),
    "journalctl's json": lambda line: json.dumps({"_PID": "81", "MESSAGE": list(f"\x1b[1m{line}".encode())}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_run_of_a_shell_loop_is_a_run_and_only_equal_commands_are_repeats(wrapper):
    runs = read("\n".join(map(WRAPPERS[wrapper], ["+ sweep.sh", *SWEEP.splitlines(), "done"])))
    assert medians(runs) == [2, 3, 4, None, None, 5]
    assert [run.case for run in runs] == ["default", "default", "--fp16", "--int8", "--best", "--fp16"]
    assert runs[3].reported.error.message == "No such layer"
    assert "--fp16" not in runs[0].log
    assert "crashed or was killed" in runs[4].reported.error.message
    assert runs[4].reported.error.message.endswith("Segmentation fault")


def test_what_else_tells_runs_apart():
    on = [log(ms, more=f"[I] Selected Device: {gpu}\n") for ms, gpu in ((2, "T4"), (3, "A2"))]
    assert [run.case for run in read(on[0] + on[1])] == ["T4", "A2"]
    assert [run.case for run in read(log(2), log(3))] == ["0.txt", "1.txt"]
    assert [run.case for run in read(**{"t4/log": log(2), "a2/log": log(3)})] == ["t4/", "a2/"]
    assert [run.case for run in read(log(2) + log(3))] == [None, None]
    bare = read("".join(line for line in SWEEP.splitlines(keepends=True) if " [I] " in line))
    assert (medians(bare), [run.case for run in bare]) == ([2, 3, 4, 5], ["run 1", "run 2", "run 3", "run 4"])


def test_a_run_that_only_builds_keeps_its_time():
    built, timed = read(log(flags="--skipInference", body="[I] Engine built in 7.5 sec.\n") + log(2))
    assert (built.reported.metrics["build_s"].value, built.reported.error, medians([timed])) == (7.5, None, [2])


def test_logs_cut_to_their_tail_or_head():
    assert medians(read(tail(log(2), 8) + tail(log(3), 8))) == [2, 3]
    (run,) = read(tail(log(2), 4) + log(3))
    assert (medians([run]), codes(run)) == ([3], ["log_cut"])
    (run,) = read(log(2, end=""))
    assert (medians([run]), codes(run)) == ([2], ["log_cut"])
    whole, cut = read(log(2) + log(3)[:400])
    assert medians([whole]) == [2]
    assert "cut short" in cut.reported.error.message
    (run,) = read(tail(log(2, "--batch=4"), 8))
    assert run.reported.summary.throughput_qps == 125
    (run,) = read(tail(log(2, "--warmUp=4000"), 8), times(9, first=300) + times(2))
    assert run.trace.latency_ms.tolist() == [2] * 4


def test_runs_that_printed_at_once_are_refused():
    a, b = (log(*each).splitlines(keepends=True) for each in ((2, "--fp16"), (3, "--int8")))
    for lines in [a[0], b[0], *a[1:], *b[1:]], [line for pair in zip(a, b, strict=True) for line in pair]:
        with raises("invalid_file", BadInput) as caught:
            read("".join(lines))
        caught.match("ran at once")


def test_each_file_finds_its_run():
    text = log(2, "--exportProfile=out/p") + log(3, "--exportProfile=out/p") + log(4, "--exportProfile=q")
    runs = read(text, times(2), p=profile(12), q=profile(16))
    assert [(bool(run.trace), run.reported.profile and run.reported.profile[0].mean_ms) for run in runs] == [
        (True, None),
        (False, 3),
        (False, 4),
    ]
    with raises("ambiguous", BadInput) as caught:
        read(text, other=profile(12))
    caught.match("other .* 3 runs")
    with raises("conflict", BadInput) as caught:
        read(text, times(7))
    caught.match("1.txt .*no summary")


@pytest.mark.parametrize(
    ("text", "other", "cause"),
    [
        (log(2), times(3), "their figures differ"),
        (log(body=FAILED, end="FAILED"), times(2), "the log's run failed"),
        (log(body=table(8)), times(2), "timed no queries"),
        (log(more=table(8)), profile(9), "their layers' times differ"),
        (log(more=table(8)), profile(8, count=5), "their layers' times differ"),
        (
            log(more="[I] Output binding for y with dimensions 1x2 is created.\n"),
            [{"name": "z", "dimensions": "1x2", "values": [1, 2]}],
            "names or shapes differ",
        ),
        (
            log(more="[I] Output Tensors:\n[I] y: (1x2)\n[I] 1 3\n"),
            [{"name": "y", "dimensions": "1x2", "values": [1, 2]}],
            "values of y differ",
        ),
        (
            log(more="[I] Input binding for x with dimensions 1x2 is created.\n"),
            {"Layers": ["conv"], "Bindings": ["ids", "y"]},
            "their inputs differ",
        ),
    ],
)
def test_a_file_of_another_run_is_refused(text, other, cause):
    with raises("conflict", BadInput) as caught:
        read(text, other)
    caught.match(f"1.txt and 0.txt .*{cause}")


def test_a_file_that_only_seems_to_be_of_another_run_gets_a_warning():
    assert codes(*read(log(2, "--exportProfile=p"), times(2), p=profile(8))) == []
    for runs, cause in (
        (read(log(2, "--exportProfile=q"), p=profile(8)), "that one exported q"),
        (read(log(2), p=profile(8)), "had no --exportProfile"),
        (read(times(2), p=profile(800)), "add up to 200 ms, and a query takes 2 ms"),
    ):
        (warning,) = runs[0].reported.warnings
        assert warning.code == "files_unmatched"
        assert cause in warning.message


def test_the_more_exact_of_two_figures_is_kept():
    def summary(*contents, **flags):
        return json.loads(read(*contents, **flags)[0].files["summary"])

    found = summary(log(2), times(2))
    assert (found["enqueue_ms"]["median"], found["enqueue_ms"]["p99"]) == (0.0025, None)
    assert (found["walltime_s"], found["throughput_qps"], found["latency_ms"]["p99"]) == (0.008, 500, 2)
    assert summary(log(2), times(2.000001))["latency_ms"]["median"] == 2.000001
    found = summary(log(2), times(2), warmup_s=5.001)
    assert (found["iterations"], found["enqueue_ms"]) == (3, None)

    (layer,) = read(log(more=table(12345.67)), profile(12345.7))[0].reported.profile
    assert (layer.total_ms, layer.median_ms) == (12345.67, 0.5)
    assert read(log(more=table(1.23)), profile(1.23456))[0].reported.profile[0].total_ms == 1.23456
    typed = log(more="[I] Layers:\nName: conv, LayerType: Convolution\n" + table(8))
    assert read(typed, {"Layers": ["conv"]})[0].reported.profile[0].type == "Convolution"


def test_a_folder_gives_its_results_and_nothing_else():
    litter = {"._a.log": log(9), "README": log(9), "run.sh": 'grep "&&&& PASSED TensorRT.trtexec"', "empty.json": ""}
    litter |= {"m.bin": "\0" + log(9), "notes.txt": "hello", "desktop.ini": "", "z copy.log": log(2), "old/a": log(9)}
    save({f"out/{name}": each for name, each in {"a.log": log(2), "b.log": log(3), "t": times(3), **litter}.items()})
    runs = importing.read([Path("out")], None)
    assert (medians(runs), [bool(run.trace) for run in runs]) == ([2, 3], [False, True])
    save({"none/notes.txt": "hello"})
    with raises("not_found", BadInput) as caught:
        importing.read([Path("none")], None)
    caught.match("^none has no result")


def figures(run):
    return {name: metric.value for name, metric in run.reported.metrics.items()}


def test_each_run_in_a_log_of_cntk():
    slower, crashed = CNTK_LOG.replace("= 300.0", "= 150.0"), "".join(CNTK_LOG.splitlines(keepends=True)[:2])
    runs = read(CNTK_LOG + crashed + slower + crashed + "EXCEPTION occurred: out of memory\n" + CNTK_LOG)
    assert [figures(run).get("samples_per_s") for run in runs] == [300, None, 150, None, 300]
    assert "crashed" in runs[1].reported.error.message
    assert "out of memory" in runs[3].reported.error.message
    assert len({run.case for run in runs}) == 5
    ranks = [f"MPI Rank {rank}: {line}" for rank in (0, 1) for line in CNTK_LOG.splitlines(keepends=True)]
    assert [figures(run)["samples_per_s"] for run in read("".join(ranks * 2))] == [300, 300]
    python = "Finished Epoch[{} of 2]: [Training] loss = 0.7 * 640 0.1s ({} samples/s);\n"
    text = "".join(python.format(*each) for each in ((1, 10), (2, 20), (1, 10), (2, 40)))
    assert [figures(run)["samples_per_s"] for run in read(text)] == [20, 40]


def test_files_that_were_pasted():
    assert figures(*read(CNTK_LOG.replace(" = ", "\xa0=\xa0"))) == figures(*read(CNTK_LOG))
    assert read(f"```json\n{json.dumps(profile(8))}\n```\n")[0].reported.profile[0].mean_ms == 2
    with raises("invalid_file", BadInput) as caught:
        read(f"// of the T4\n{json.dumps(profile(8))}")
    caught.match("0.txt .*a comment")


def test_the_tail_of_a_log_of_cntk_has_no_startup():
    epoch = "Finished Epoch[ {} of 4]: [Training] ce = 0.5 * 400; epochTime={}s\n"
    (run,) = read(epoch.format(3, 1) + epoch.format(4, 3) + "COMPLETED.\n")
    assert figures(run) == {"samples_per_s": 200, "epoch_s": 2, "epoch_3_s": 1, "epoch_4_s": 3, "train_ce": 0.5}
    (run,) = read(tail(CNTK_LOG, 3))
    assert (figures(run)["samples_per_s"], codes(run)) == (300, ["log_cut"])
    assert "startup_samples_per_s" not in figures(run)


@pytest.mark.parametrize("name", ["01_OneHidden", "InceptionV3", "SimpleMultiGPU-mpi"])
def test_real_logs_of_cntk_give_the_same_when_appended(samples, name):
    text = (samples / f"ck/cntk-logs/{name}.log").read_text()
    assert [figures(run) for run in read(f"{text}\n{text}")] == [figures(*read(text))] * 2


@pytest.mark.extended
def test_real_logs_of_trtexec_give_the_same_when_appended(samples):
    texts = [path.read_text() for path in sorted(samples.glob("trtexec/logs/*"))]
    assert [run.reported for run in read("\n".join(texts))] == [read(text)[0].reported for text in texts]


def ck_run(ms):
    layers = [{"name": f"layer {at}", "index": at, "time_ms": ms} for at in range(12)]
    return {"per_layer_info": layers, "time_fw_ms": 12 * ms, "run_success": "yes"}


def record(batch, *runs):
    choices = {"env": {"CK_CAFFE_BATCH_SIZE": batch, "CK_CAFFE_MODEL": f"/tmp/tmp-{batch}.prototxt"}}
    return {"characteristics_list": [{"run": run} for run in runs], "choices": choices, "choices_order": []}


def flat(batch, *runs):
    found = {"##choices#env#CK_CAFFE_BATCH_SIZE#all": [batch] * len(runs)}
    for run in runs:
        values = {key: value for key, value in run.items() if key != "per_layer_info"}
        for at, layer in enumerate(run.get("per_layer_info", [])):
            values |= {f"per_layer_info@{at}#{key}": value for key, value in layer.items()}
        for key, value in values.items():
            found.setdefault(f"##characteristics#run#{key}#all", []).append(value)
            found[f"##characteristics#run#{key}#min"] = value
    return dict(sorted(found.items()))


@pytest.mark.parametrize("form", [record, flat])
def test_each_repetition_in_a_record_of_ck_is_a_run(form):
    runs = read(form(8, ck_run(1.5), ck_run(2)))
    assert [(figures(run)["time_fw_ms"], run.case) for run in runs] == [(18, None), (24, None)]
    assert [each.name for each in runs[1].reported.profile] == [f"layer {at}" for at in range(12)]
    assert runs[0].reported.conditions["implicit_batch"] == 8


def test_an_experiment_of_ck_counts_each_run_once():
    failed = {"run_success": "no", "fail_reason": "return code 1 !=0"}
    files = {"pipeline.json": {"choices_order": []}, "results.json": ck_run(1)}
    for id, batch, runs in ("a", 2, [ck_run(1), failed]), ("b", 4, [ck_run(2)]):
        files |= {f"ckp-{id}.0001.json": record(batch, *runs), f"ckp-{id}.flat.json": flat(batch, *runs)}
        files[f"ckp-{id}.features_flat.json"] = {"##choices#env#CK_CAFFE_BATCH_SIZE": batch}
    paths = save({f"x/{name}": each for name, each in files.items()})
    for given in paths, [Path("x")]:
        runs = importing.read(given, None)
        assert [(run.case[-1], figures(run).get("time_fw_ms")) for run in runs] == [("2", 12), ("2", None), ("4", 24)]
        assert "return code 1" in runs[1].reported.error.message
    for content, cause in (
        (files["ckp-a.flat.json"], "does not list each figure for each repetition"),
        (files["pipeline.json"], "has only Collective Knowledge's settings"),
        (record(1, {"execution_time": 1.5}), "has no per_layer_info, as tensorrt-time's do"),
        (record(1, {"per_layer_info": [{"direction": "backward", "time_ms": 1}]}), "backward pass"),
    ):
        with raises("invalid_file", BadInput) as caught:
            read(content)
        caught.match(cause)


@pytest.mark.extended
def test_several_runs_are_stored_as_one_job(client):
    job = client.import_results(*save({"sweep.log": SWEEP, "t.json": times(4)}))
    assert job.exit_status == 1
    assert [(run.case, run.repeat, run.state) for run in job.runs] == [
        ("default", 0, "succeeded"),
        ("default", 1, "succeeded"),
        ("--fp16", 0, "succeeded"),
        ("--fp16", 1, "succeeded"),
        ("--int8", 0, "failed"),
        ("--best", 0, "failed"),
    ]
    assert [cell.latency_ms and cell.latency_ms.median for cell in job.cells] == [2.5, 4.5, None, None]
    summary = job.runs[2].summary
    assert (summary.enqueue_ms.median, summary.throughput_qps, summary.latency_ms.p99) == (0.0025, 250, 4)
    assert "No such layer" in client.logs(job.runs[4])
    assert client.store_check().ok


@pytest.mark.extended
def test_each_run_of_a_record_of_ck_is_exported_alone(client):
    job = client.import_results(*save({"ckp-a.0001.json": record(2, ck_run(1), ck_run(2))}))
    assert job.ok
    client.export(job.runs[1], "ck", "results.json")
    assert json.loads(Path("results.json").read_text())["time_fw_ms"] == 24

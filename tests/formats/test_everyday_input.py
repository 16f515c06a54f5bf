"""Files and values as people save and type them mean the same as clean ones, or the message names the cause."""

import json
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import boards
import composites
import models
import parsers
from benchfleet import BadInput
from benchfleet.api.tensors import read_map
from benchfleet.cli import flags
from benchfleet.engines import tensorrt, tidl
from benchfleet.engines.command import options as command_options
from benchfleet.formats import graph_files, importing, templates
from benchfleet.formats.tidl import artifacts, config
from benchfleet.formats.trtexec import flags as trtexec_flags
from benchfleet.report.graphs import graph_text
from benchfleet.server.config import read_settings
from benchfleet.spec import document
from benchfleet.spec.checks import check
from benchfleet_agent.config import read_config
from benchfleet_runner.faults import BadData
from helpers import QUICK, raises
from parsers import PARSERS, labelled, plan

SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "terminal": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}


def imported(path):
    return importing.read([path], None)[0]


def labels(path):
    np.save("x", np.ones((2, 2), np.float32))
    return labelled("x.npy", str(path))


def trtexec_log(path):
    run = imported(path)
    return run.reported.summary.latency_ms.median, run.reported.profile[1].name, json.loads(run.files["layers"])


LOGGED = 3.25, "pool", {"Layers": ["conv + relu", "pool"], "Bindings": ["x"]}
# By parser: its file's name, how to get at a value, and that value.
FILES = {
    "spec": ("a.toml", lambda path: [each.params["dims.batch"] for each in plan(path).points], [1, 8]),
    "agent.toml": ("agent.toml", lambda path: read_config(path.parent).cache_size, 2 << 30),
    "coordinator.toml": ("coordinator.toml", lambda path: read_settings(path.parent).blob_gib, 1.5),
    "ceilings": ("a.toml", lambda path: graph_files.read_device_peaks(path).matrix_gflops, {"float32": 100}),
    "map": ("a.toml", lambda path: read_map([str(path)])["c"].transpose, [1, 0]),
    "tidl config": ("a.txt", lambda path: config.read(path).values["inData"], "frames.y"),
    "tidl names": ("tempDir/0_tidl_net.layer_info.txt", lambda _: artifacts.tensor_names(Path())["0/2"], "a name"),
    "text labels": ("a.csv", labels, {"x[0]": 3, "x[1]": 4}),
    "json labels": ("a.json", labels, {"x[0]": 3, "x[1]": 4}),
    "trtexec log": ("a", trtexec_log, LOGGED),
    "trtexec times": ("a", lambda path: imported(path).trace.latency_ms.tolist(), [1.75, 1.75]),
    "trtexec profile": ("a", lambda path: imported(path).reported.profile[0].mean_ms, 1.5),
    "trtexec outputs": ("a", lambda path: imported(path).outputs["y"].tolist(), [[np.inf, 0.5]]),
    "trtexec layers": ("a", lambda path: json.loads(imported(path).files["layers"])["Layers"][1], "c"),
    "cntk log": ("a", lambda path: imported(path).reported.metrics["samples_per_s"].value, 300),
    "ck": ("a", lambda path: imported(path).reported.metrics["time_fw_ms"].value, 1.5),
    "composite": ("a.kernel", lambda path: len(graph_files.read(path, {}, {}).graph.ops), 5),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_means_the_same_however_it_was_saved(name):
    file, read, expected = FILES[name]
    Path(file).parent.mkdir(exist_ok=True)
    for way, save in SAVED.items():
        Path(file).write_bytes(save(PARSERS[name].example().decode()))
        assert read(Path(file)) == expected, way


@pytest.mark.parametrize(
    "line",
    [
        "2024-01-01T00:00:{:02}.1234567Z {}",  # GitHub and Azure
        "bench\tRun trtexec\t2024-01-01T00:00:{:02}.1234567Z {}",  # gh run view --log
        "[2024-01-01T00:00:{:02}.123Z] {}",  # Jenkins
        "2024-01-01T00:00:{:02}.123456Z 01O \x1b[0K{}",  # GitLab
        "Jan 01 00:00:{:02} orin trtexec[812]: {}",  # journalctl
        "\x1b[?25l\x1b[38;5;{}m{}\x1b(B\x1b[m",
    ],
)
def test_stamps_and_colours_in_a_log_are_dropped(line):
    undated = parsers.TRTEXEC_LOG.replace("[03/04/2021-10:00:00] ", "")
    for name, text in ("trtexec log", parsers.TRTEXEC_LOG), ("trtexec log", undated), ("cntk log", parsers.CNTK_LOG):
        Path("a").write_text("\n".join(line.format(*each).rstrip() for each in enumerate(text.splitlines())))
        assert FILES[name][1](Path("a")) == FILES[name][2]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('name =\xa0"a"'.encode(), "column 7); there is a NO-BREAK SPACE there"),
        ("name = “a”".encode(), "LEFT DOUBLE QUOTATION MARK"),
        (
            "[tags]\n名 = 1".encode(),
            "line 2, column 1); there is a CJK UNIFIED IDEOGRAPH-540D there, so put that name",
        ),
        (b"timing.duration = 2 s", "text needs quotes"),
        (b"options.precision = FP16", "text needs quotes"),
        (b'model = "C:\\models\\a.onnx"', "in single quotes"),
        ('name = "a"'.encode("utf-16-le"), "save it as UTF-8"),
        ('name = "café"'.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_toml_that_cannot_be_read_names_the_cause(data, cause):
    Path("a.toml").write_bytes(data)
    with raises("invalid_file", BadInput) as caught:
        document.read("a.toml")
    assert cause in str(caught.value)


def test_brainscript_keeps_its_mark_and_line_ends_and_is_refused_as_utf_16():
    windows = "\ufeff" + parsers.BRAINSCRIPT.replace("\n", "\r\n")
    pieces, _ = templates.edit_brainscript(windows, {"dir": "a b", "sgd.SIZE": 4}, str)
    assert templates.show(pieces) == windows.replace('"."', '"a b"').replace("8:16", "4")
    Path("a.cntk").write_text(parsers.BRAINSCRIPT, "utf-16")
    with raises("invalid_file", BadInput) as caught:
        plan({"engine": "command", "options": {"program": "cntk", "template": {"file": "a.cntk"}}})
    caught.match("a.cntk is UTF-16.*as UTF-8")


@pytest.mark.parametrize(
    "shape", ["1X3x224x224", "1,3,224,224", "(1, 3, 224, 224)", "1 \u00d7 3 \u00d7 224 \u00d7 224"]
)
def test_shapes(shape):
    model = models.relu(shape=("n", 3, "h", "w"))
    for given in {"shapes": [f"x={shape}"]}, {"values": [f"inputs.x.shape={shape}"]}:
        (point,) = plan(model, flags.spec_values(given)).points
        assert point.task.settings["conditions"]["shapes"] == {"x": [1, 3, 224, 224]}
    inputs = trtexec_flags.parse(["--onnx=m", f"--shapes=x:{shape.strip('()')},0:5"]).spec["inputs"]
    assert inputs == {"x": {"shape": [1, 3, 224, 224]}, "0": {"shape": [5]}}


@pytest.mark.parametrize("time", ["2 s", "2S", "2\xa0s", "2 seconds", "2000 MS", "2000000 \u03bcs", "2000000\u00b5s"])
def test_times(time):
    (point,) = plan("relu.onnx", {"timing.duration": time}).points
    assert point.task.settings["timing"]["duration_s"] == 2


def test_words_from_a_fixed_list_are_in_any_case():
    values = {"engine": "OnnxRuntime", "pick": "One-Per:Rack", "expect.no_warnings": ["Throttled"]}
    (point,) = plan("relu.onnx", values | {"options.optimization": "BASIC", "options.provider": "cpu"}).points
    assert (point.task.engine, point.pick, point.task.settings["optimization"]) == (
        "onnxruntime",
        "one-per:Rack",
        "basic",
    )
    assert point.task.settings["expect"][0]["metric"] == "warnings.throttled"
    for precision in "FP16+INT8", "fp16, Int8", ["FP16", "INT8"]:
        options = check(tensorrt.Options, {"precision": precision, "driver": "PyCUDA", "workspace": "2 GIB"})
        assert (options.precision, options.driver, options.workspace) == (["fp16", "int8"], "pycuda", 2 << 30)
    options = check(tidl.Options, {"eves": "ALL", "dsp_layers": "None"})
    assert (options.eves, options.dsp_layers) == ("all", [])
    figure = {"key": "a", "take": "Mean", "better": "Lower"}
    reading = check(command_options.Reading, {"parser": "CNTK", "figures": {"a": figure}})
    assert (reading.parser, reading.figures["a"].take, reading.figures["a"].better) == ("cntk", "mean", "lower")
    assert config.read(Path(boards.model("enableTrace = True"))).values["enableTrace"] is True
    assert trtexec_flags.parse(["--onnx=m", "--sparsity=Enable"]).spec["options"] == {"sparsity": True}
    Path("agent.toml").write_text('allow_code = ["Torch"]\nspool_size = "2\xa0GB"')
    assert (read_config(Path()).allow_code, read_config(Path()).spool_size) == (["torch"], 2 * 10**9)


def test_a_name_in_the_wrong_case_is_pointed_out():
    with raises("unknown_name", BadInput) as caught:
        trtexec_flags.parse(["--onnx=m", "--FP16"])
    caught.match(r"did you mean --fp16\?")
    with raises("unknown_name", BadInput) as caught:
        plan("relu.onnx", {"REPEATS": 2})
    caught.match(r"did you mean repeats\?")


def test_quotes_in_flags():
    given = ['"a=b"=c=d', "it's=o'clock"]
    assert dict(flags.pairs("--tag", given)) == {'"a=b"': "c=d", "it's": "o'clock"}


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "sep=;\nfile;class\ncafé.png ; 3\n"), ("a.json", '{"café": 3.0}')]
)
def test_labels_from_a_spreadsheet_fit_a_name_from_macos(name, text):
    stem = unicodedata.normalize("NFD", "café")
    np.save(stem, np.ones(2, np.float32))
    Path(name).write_text(text)
    assert labelled(f"{stem}.npy", name) == {stem: 3}


def test_labels_that_are_no_list():
    Path("a.json").write_text("3")
    with pytest.raises(BadData, match="expected a list of labels"):
        labels("a.json")


FOLDER = "Иван's 模型\u3000[v2] 100% #1?"


@pytest.mark.extended
def test_spaces_and_other_scripts_in_every_path(monkeypatch):
    folder = Path(FOLDER).absolute()
    (folder / "données").mkdir(parents=True)
    monkeypatch.setenv("BENCHFLEET_HOME", str(folder / FOLDER / FOLDER))  # longer than a socket's path may be
    monkeypatch.setenv("BENCHFLEET_LOCK_DIR", str(folder / "locks"))
    models.relu(folder / "мой net.ONNX", ("batch", 2))
    np.save(folder / "données/猫 1", np.float32([1, 2]))
    (folder / "метки 1.txt").write_text("猫 1.jpg 1\n", "utf-16")
    spec = 'model = "мой net.ONNX"\ndata = { files = "données", labels = "метки 1.txt" }'
    (folder / "规格 1.TOML").write_bytes(SAVED["powershell"](spec))
    with benchfleet.connect() as client:
        job = client.run(folder / "规格 1.TOML", QUICK | {"engine": "ONNXRuntime", "collect.profile": True})
    assert (job.ok, job.name, job.runs[0].metrics["top1_percent"].value) == (True, "规格 1", 100)
    assert job.runs[0].profile


@pytest.mark.extended
def test_such_paths_for_programs_imports_and_graphs(monkeypatch):
    folder = Path(FOLDER).absolute()
    folder.mkdir()
    for variable in "BENCHFLEET_HOME", "TMPDIR":
        monkeypatch.setenv(variable, str(folder))
    (folder / "agent.toml").write_text(f'programs.python = "{sys.executable}"\ndatasets.here = "."')
    (folder / "数\u30001.txt").write_text("7")
    (folder / "a.toml").write_text(
        'engine = "command"\n[options]\nprogram = "python"\nfiles = "*.txt"\n'
        'args = ["-c", "import sys; print(*(open(each).read() for each in sys.argv[1:]), sep=\'\')", '
        '"数\u30001.txt", "{datasets.here}/数\u30001.txt"]\n'
        'figures.n = { pattern = "([0-9]+)", better = "Higher" }'
    )
    (folder / "журнал 1.log").write_text(parsers.TRTEXEC_LOG)
    with benchfleet.connect() as client:
        job = client.run(folder / "a.toml")
        assert (job.ok, job.runs[0].metrics["n"].value) == (True, 77)
        job = client.import_results(folder / "журнал 1.log")
        assert (job.ok, job.runs[0].summary.latency_ms.median) == (True, 3.25)
        client.export("last", "trtexec-log", folder / "копия 1.log")
        assert trtexec_log(folder / "копия 1.log") == LOGGED
        assert "5 ops" in graph_text(client.graph(composites.softmax(folder / "ядро 1.info")), with_costs=False)
        assert client.store_backup(folder / "копия").ok

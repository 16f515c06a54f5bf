"""The command engine."""

import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import benchfleet
import gpus
import models
from benchfleet import BadInput, LabError
from benchfleet.analysis.metrics import primary_metric, select_metric
from benchfleet.formats.cntk import script
from benchfleet.formats.exports import csv_text
from benchfleet.report.jobs import job_view
from benchfleet.report.listings import dry_run_view
from benchfleet.report.text import render
from helpers import BIN, ROOT, alive, needed, raises, until

CNTK = ROOT / "tests/standins/cntk"
CONFIG = """ConfigDir = "." ; DataDir = "." ; OutputDir = "." ; deviceId = "auto"
Train = [
    Builder = { include "$ConfigDir$/net.bs" }
    SGD = [ epochSize = 0 ; minibatchSize = 64 ; maxEpochs = 300 ; numMBsToShowResult = 100 ]
    reader = [ file = "$DataDir$/train_map.txt" ]
    cvReader = [ file = "$DataDir$/val_map.txt" ]
]
Eval = [ minibatchSize = 8 ; reader = [ file = "$DataDir$/val_map.txt" ] ]
"""


def agent_config():
    Path("data/maps").mkdir(parents=True, exist_ok=True)
    Path("data/maps/train_map.txt").touch()
    programs = {"cntk": CNTK, "python": sys.executable, "sleep": "sleep", "onnxruntime_test": BIN / "onnxruntime_test"}
    datasets = {"imagenet": Path("data").absolute(), "imagenet_maps": Path("data/maps").absolute()}
    return "".join(
        f"[{table}]\n" + "".join(f'{name} = "{path}"\n' for name, path in paths.items())
        for table, paths in (("programs", programs), ("datasets", datasets))
    )


@pytest.fixture
def host(own_home):
    own_home.mkdir()
    (own_home / "agent.toml").write_text(agent_config())
    with benchfleet.connect() as client:
        yield client


def python(code, *args, **options):
    return {"engine": "command", "options": {"program": "python", "args": ["-c", code, *args], **options}}


def inception(text=CONFIG):
    Path("InceptionV3.cntk").write_text(text)
    for name in re.findall(r"\w+\.bs", text):
        Path(name).touch()
    return shutil.copy(ROOT / "examples/cntk.toml", "cntk.toml")


@pytest.mark.extended
def test_a_batch_sweep_passes_through_a_fleet(lab):
    lab.serve()
    lab.agent("able", config=agent_config())
    lab.agent("no-data", config=agent_config().replace("data/maps", "gone"))
    lab.agent("bare")
    spec, sweep, notes = inception(), {"options.vars.batch": [16, 32]}, []
    client = lab.enter_context(benchfleet.connect(notify=notes.append))
    planned = client.dry_run(spec, {"on": "all"}, sweep=sweep)
    assert "+    SGD = [ epochSize = 10240 ; minibatchSize = 32 ; maxEpochs = 3" in render(dry_run_view(planned))
    assert "bare/cpu has no program cntk ([programs] in its agent.toml has none)" in "\n".join(notes)
    assert re.search("no-data/cpu has no dataset imagenet_maps .*gone is missing", "\n".join(notes))

    job = client.run(spec, {"on": "all"}, sweep=sweep)
    assert job.ok
    assert [
        (run.device, run.summary, *(run.metrics[f"{each}samples_per_s"].value for each in ("", "startup_")))
        for run in job.runs
    ] == [("able/cpu", None, 160, 40), ("able/cpu", None, 320, 80)]
    assert [cell.samples_per_s.median for cell in job.cells] == [160, 320]
    assert re.search(r"batch=32 +\w{8} +320.0", render(job_view(job)))
    client.export(job.runs[1], "files", "kept")
    rendered = Path("kept/InceptionV3.cntk").read_text()
    assert f'DataDir = "{Path.cwd()}/data"' in rendered
    assert "Eval = [ minibatchSize = 8 ;" in rendered
    lab.assert_sound()


@pytest.mark.extended
def test_verdicts_go_by_a_programs_first_figure(host):
    verdict = host.compare(inception(), set_b={"options.vars.batch": 128})
    assert (verdict.exit_status, verdict.metric, verdict.cells[0].ratio) == (3, "samples_per_s", pytest.approx(2))
    jobs = [host.run("cntk.toml", {"options.vars.batch": size}) for size in (8, 8, 4, 4)]
    assert all(job.ok for job in jobs)
    ((step,),) = (each.steps for each in host.history("cntk-inception").series)
    assert step.job == jobs[2].id
    assert [(each.key, each.a, each.b) for each in step.changes] == [("vars.batch", 8, 4)]
    host.export(jobs[-1], "markdown", "last.md")
    assert "| 40.00 |" in Path("last.md").read_text()
    assert host.doctor().ok


def test_on_inception_the_example_means_what_cks_hook_writes(host, samples):
    text = (samples / "ck/brainscript/InceptionV3.cntk").read_text()
    (run,) = host.run(inception(text)).runs
    host.export(run, "files", "kept")
    ours, data = Path("kept/InceptionV3.cntk").read_text(), Path("data").absolute()
    folder = re.search(r'ConfigDir += "(.*)"', ours)[1]
    for literal, replacement in {
        'ConfigDir   = "$RootDir$"': f'ConfigDir = "{folder}"',
        'DataDir     = "$RootDir$"': f'DataDir = "{data}"',
        'OutputDir   = "$RootDir$/Output"': f'OutputDir = "{folder}/Output"',
        '"$DataDir$/train_map.txt"': f'"{data}/maps/train_map.txt"',
        '"$DataDir$/val_map.txt"': f'"{data}/maps/val_map.txt"',
        'deviceId = "Auto"': 'deviceId = "-1"',
        "minibatchSize = 256 # 8 GPUs": "minibatchSize = 256",
    }.items():
        assert literal in text
        text = text.replace(literal, replacement)

    def meaning(text):
        return {
            each.key: text[each.start : each.end].strip('"') for each in script.assignments(text) if not each.is_block
        }

    bounds = {"Train.SGD.epochSize": "10240", "Train.SGD.maxEpochs": "3", "Train.SGD.numMBsToShowResult": "10"}
    assert meaning(ours) == meaning(text) | bounds


@pytest.mark.extended
def test_a_real_program(host):
    (run,) = host.run(ROOT / "examples/program.toml", {"model": models.dense(), "repeats": 1}).runs
    printed = float(re.search(r"avg latency: (\S+) ms", host.logs(run.id))[1])
    assert run.metrics["mean_ms"].value == printed > 0


def test_what_a_program_is_given_and_what_comes_back(host):
    Path("in").mkdir()
    for name in "in/a.txt", "in/twin.txt":
        Path(name).write_text("same")
    code = """if True:
        import json, os, sys
        held = bytearray(b"x") * (100 << 20)
        open("in/a.txt", "w").write("changed")
        os.mkdir("out"); open("out/empty", "w")
        seen = [sys.argv[1:], os.environ["CUDA_VISIBLE_DEVICES"], os.environ["SIZE"], open("in/twin.txt").read()]
        json.dump(dict(seen=seen, here=os.getcwd(), rate=[1, 3]), open("out/a.json", "w"))
    """
    mean = {"file": "out/a.json", "key": "rate", "take": "mean", "better": "higher"}
    spec = python(code, "$HOME; a b", "{device.index}", "{folder}", files="in/*", outputs="out/*", figures={"r": mean})
    (run,) = host.run(spec, {"options.env.SIZE": "{dims.n}"}, sweep={"dims.n": [7]}).runs
    assert list(run.metrics) == ["r", "wall_s", "cpu_s", "peak_memory_mib"]
    assert run.metrics["r"].value == 2
    assert 100 < run.metrics["peak_memory_mib"].value < 140
    host.export(run, "files", "kept")
    assert sorted(os.listdir("kept/out")) == ["a.json", "empty"]
    written = json.loads(Path("kept/out/a.json").read_text())
    assert written["seen"] == [["$HOME; a b", "-1", written["here"]], "", "7", "same"]
    assert not Path(written["here"]).exists()
    assert Path("in/a.txt").read_text() == "same"

    (small,) = host.run({"engine": "command", "options": {"program": "sleep", "args": [0.2]}}).runs
    assert (gpus.codes(run), gpus.codes(small)) == (set(), {"memory_floor"})
    assert small.metrics["wall_s"].value >= 0.2


@pytest.mark.extended
def test_failures_are_loud(host, own_home):
    with (own_home / "agent.toml").open("r+") as config:
        text = config.read()
        config.seek(0)
        config.write(f'output_size = "64KiB"\n{text}')
    Path("secret").write_text("secret")
    endless = {"x": {"pattern": "((?:a+)+)b", "better": "lower"}}
    cases = {
        "exited with status 3; its last output: oh": python("print('oh'); exit(3)"),
        "was killed by SIGABRT": python("import os; os.abort()"),
        "CNTK failed: EXCEPTION occurred: no": python("print('EXCEPTION occurred: no')", parser="cntk"),
        "it has no performance summary": python("", parser="trtexec"),
        "wrote no file that matches profiler.json": python("", parser="tensorrt-time"),
        "reported a failure: an ERROR here": python("print('an ERROR here')", fail_on="ERROR"),
        "the figure x, in the output: nothing matches": python("", figures=endless),
        "its pattern took over 3 s": python("print('a' * 60)", figures=endless),
        "wrote no file that matches secret": python("", files="secret", outputs="secret"),
        "its output was cut": python("print('a' * 99999)"),
        "leads outside the run's folder": python(f"import os; os.symlink({os.getcwd()!r}, 'd')", outputs="d/secret"),
        "time limit of 1 s": python("import os, time; print(os.getpid()); time.sleep(99)")
        | {"timing": {"timeout": "1s"}},
    }
    job = host.run({"case": [{"case": message, **spec} for message, spec in cases.items()]})
    for run in job.runs:
        assert run.error.fault == "job"
        assert run.case in run.error.message
        assert not run.metrics
    until(lambda: not alive(int(host.logs(job.runs[-1].id))))


@pytest.mark.parametrize(
    ("values", "code", "facts"),
    [
        ({"options.program": "/bin/sh"}, "invalid_value", r"'/bin/sh'.* \[programs\]"),
        ({"options.program": "../sh"}, "invalid_value", r"'\.\./sh'.* \[programs\]"),
        *(
            ({f"options.env.{name}": "x"}, "invalid_value", rf"{name}.* agent\.toml")
            for name in ("LD_PRELOAD", "PYTHONPATH", "PATH", "BASH_ENV", "CUDA_VISIBLE_DEVICES", "NODE_OPTIONS")
        ),
        ({'options.env."A=B"': "x"}, "invalid_value", "'A=B'.* name"),
        ({"options.files": ["../*"]}, "invalid_value", r"options\.files.* folder"),
        ({"options.files": ["/etc/hostname"]}, "invalid_value", r"options\.files.* folder"),
        ({"options.files": ["link/*"]}, "invalid_file", "link/.* outside"),
        ({"options.files": ["*.bs"]}, "not_found", r"\*\.bs"),
        ({"options.outputs": ["a/../../b"]}, "invalid_value", r"options\.outputs.* folder"),
        ({"options.figures.x": {"key": "a", "file": "/a", "better": "lower"}}, "invalid_value", r"x\.file.* folder"),
        ({"options.figures.x": {"pattern": "(", "better": "lower"}}, "invalid_value", "regular expression"),
        ({"options.figures.x": {"pattern": "(a)"}}, "missing_argument", r"options\.figures\.x\.better"),
        ({"options.files": ["*.json"], "options.parser": "tensorrt-time"}, "conflict", r"profiler\.json"),
        ({"options.args": ["{device.indx}"]}, "invalid_value", r"device\.index"),
        ({"options.vars.batch": 1}, "no_effect", r"options\.vars\.batch"),
        ({"seed": 1}, "no_effect", "seed"),
        ({"dims.batch": 1}, "unknown_name", r"dims\.batch"),
        ({"timing.iterations": 5}, "no_effect", r"timing\.iterations"),
        ({"options.template.fil": "a"}, "unknown_name", r"template\.fil\b.* file\b"),
        ({"options.template": {"file": "profiler.json", "set": {"a": 1}}}, "invalid_value", r"\.cntk"),
    ],
)
def test_what_a_spec_cannot_do(values, code, facts, tmp_path):
    from benchfleet.engines.sources import FileResolver
    from benchfleet.spec import document, plan

    Path("link").symlink_to(ROOT / "examples")
    Path("profiler.json").touch()
    with raises(code, BadInput) as caught:
        plan.make_plan(document.read(python(""), values), FileResolver(tmp_path, tmp_path, tmp_path))
    assert re.search(facts, str(caught.value))


def test_an_unlisted_program_is_not_started(host):
    with raises("no_device", LabError) as caught:
        host.run({"engine": "command", "options": {"program": "sh"}})
    assert re.search(r"program sh\b.* cntk, python, sleep", str(caught.value))


def test_a_value_that_only_the_agent_knows_is_checked_there(host, own_home):
    Path("odd #1").mkdir()
    with (own_home / "agent.toml").open("a") as config:
        config.write(f'odd = "{Path.cwd()}/odd #1"\n')
    (run,) = host.run(inception(), {"options.template.set.DataDir": "{datasets.odd}"}).runs
    assert "BrainScript cannot hold the ' #'" in run.error.message


def test_parsers_of_trtexec_and_tensorrt_time(host, samples):
    shutil.copy(samples / "ck/tensorrt-time/alexnet-fp16-b2.profiler.json", "recorded.json")
    code = "import os; os.rename('recorded.json', os.environ['CK_TENSORRT_CJSON_PATH'])"
    host.run(python(code, files="recorded.json", parser="tensorrt-time"))
    host.export("last", "ck", "exported.json")
    assert json.loads(Path("exported.json").read_text())["time_fw_ms"] == 12.564573

    log = min(path for path in samples.rglob("*.log") if "Performance summary" in path.read_text(errors="replace"))
    shutil.copy(log, "recorded.log")
    (run,) = host.run(python("print(open('recorded.log').read())", files="recorded.log", parser="trtexec")).runs
    (imported,) = host.import_results(log).runs
    assert imported.ok
    assert run.summary == imported.summary
    assert run.metrics["latency_median_ms"].value == imported.summary.latency_ms.median


@pytest.mark.extended
def test_only_the_leased_gpu_is_visible(own_home):
    gpus.configure(gpus.simulated() + agent_config())
    with benchfleet.connect() as client:
        spec = python("import os; print(os.environ['CUDA_VISIBLE_DEVICES'], {device.index})")
        runs = client.run(spec, {"on": "kind=cuda"}).runs
        assert runs
        assert [client.logs(run.id) for run in runs] == [f"{run.conditions['gpu_uuid']} 0\n" for run in runs]
        (run, *_) = client.run(inception(), {"on": "kind=cuda", "options.template.set.deviceId": -1}).runs
        assert "computed on the CPU" in run.error.message


@pytest.mark.extended
def test_python_35_can_host_it(own_home):
    gpus.configure(f'[environments.default]\npython = "{needed("BENCHFLEET_PYTHON35")}"\n{agent_config()}')
    with benchfleet.connect() as client:
        (run,) = client.run(inception()).runs
    assert run.conditions["python"].startswith("3.5")
    assert run.metrics["samples_per_s"].value == 2560


def test_a_dotted_name_is_one_key_with_quotes_or_without():
    from benchfleet.spec import document

    spec = {"options": {"template": {"set": {"SGD": {"a": 1}, "SGD.b": 32}}}, "sweep": {'expect."p99.max"': [1, 2]}}
    points = document.read(spec, {"expect.p99.max": 3}, {"options.template.set.SGD.b": [8, 16]}).points()
    assert [(each["options"]["template"]["set"], each["expect"]) for _, _, each in points] == [
        ({"SGD": {"a": 1, "b": size}}, {"p99": {"max": 3}}) for size in (8, 16)
    ]
    with raises("conflict", BadInput):
        document.read({"expect": {"p99": {"max": 1}, "p99.max": 2}})


def test_a_figure_may_have_any_name(host):
    figures = {name: {"pattern": r"(\d+)", "better": "higher"} for name in ("throughput", "device")}
    job = host.run(python("print(7)", figures=figures))
    assert select_metric(primary_metric(job.runs), job.runs).read(job.runs[0]) == 7
    (row,) = csv.DictReader(csv_text(job.runs).splitlines())
    assert (row["device"], row["metrics.device"]) == ("local/cpu", "7.0")


@pytest.mark.extended
@pytest.mark.parametrize("table", ["[options]", "[[case]]\n[case.options]"])
def test_an_exported_spec_ships_the_same_files_from_another_folder(client, table):
    for folder in "home", "here", "there":
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "note.txt").write_text(folder)
    Path("home/agent.toml").write_text('programs.cat = "cat"')
    Path("here/s.toml").write_text(f'engine="command"\n{table}\nprogram="cat"\nargs=["note.txt"]\nfiles=["*.txt"]')
    assert client.run("here/s.toml").ok
    client.export("last", "spec", "there/s.toml")
    assert client.run("there/s.toml").ok
    assert client.logs("last") == "here"

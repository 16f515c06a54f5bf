"""Engines that are not built in: how they are found, what they may ask for, and what a broken one costs."""

import os
import subprocess
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

import benchfleet
import gpus
import models
import plugins
from benchfleet.engines import LocalPath, SpecModel, registry
from benchfleet.engines.base import add_options
from benchfleet.engines.prepared import Prepared
from benchfleet.engines.setup import path_keys
from benchfleet.engines.sources import FileResolver
from benchfleet_agent import probe
from benchfleet_agent.config import read_config
from benchfleet_runner import engines as runners
from gpus import failure, succeeded
from helpers import BIN, ROOT, cli, cli_json, raises

FAST = {"timing.warmup": "0", "timing.iterations": 3}
NEWER_CLIENT = """
class Newer(Options):
    speed: int = 1
Reference.options_type = Newer
"""
# A format of its own: a folder with the factor by which it multiplies, and a file that an option names.
SCALING_CLIENT = """
from benchfleet import ModelInfo, TensorSpec
from benchfleet.engines import Engine, LocalPath

class Options(SpecModel):
    offsets: LocalPath | None = None

class Scaling(Engine):
    options_type, suffixes, takes_folders, kinds = Options, (".scale",), True, ("npu",)
    metrics, warnings = ["cycles"], ["lukewarm"]

    def inspect(self, model):
        return ModelInfo([TensorSpec("x", "float32", ["batch", 2])], [TensorSpec("y", "float32", ["batch", 2])], [])

ENGINE = Scaling()
"""
SCALING_RUNNER = """
SPEC_KEYS = ["options.offsets"]

def probe():
    return {"version": 7, "devices": {"npu:0": {"npu": "Toy"}}}

class Scaling(Session):
    def load(self):
        offsets = self.settings["options"]["offsets"]
        self.factor = float(open(self.settings["model"] + "/inner/factor").read())
        self.offset = float(open(offsets).read()) if offsets else 0
        self.recorder.metric("cycles", np.float32(12), "")
        self.recorder.warning("lukewarm", "It is lukewarm.")

    def bind(self, inputs):
        self.x = inputs["x"].numpy()
        return lambda: None

    def outputs(self):
        return {"y": Tensor.from_numpy(self.x * self.factor + self.offset)}

create_session = Scaling
"""


@pytest.fixture(autouse=True)
def site(own_home, monkeypatch):
    plugins.use_site(monkeypatch)


def scaling_model(folder="double.scale", factor=2):
    Path(folder, "inner").mkdir(parents=True)
    Path(folder, "inner/factor").write_text(str(factor))
    return folder


def test_the_built_in_engines_are_the_entry_points():
    for group, names in (registry.GROUP, registry.BUILT_IN), (runners.GROUP, runners.OLDEST_PYTHON):
        assert {point.name for point in entry_points(group=group) if point.dist.name == "benchfleet"} == set(names)
    assert set(registry.BUILT_IN) == set(runners.OLDEST_PYTHON)
    agents = (ROOT / "agent/pyproject.toml").read_text()
    for point in entry_points(group=runners.GROUP):
        assert f'{point.name} = "{point.value}"' in agents
    for point in entry_points(group=registry.GROUP):
        assert point.load() is registry.load(point.name)


def test_a_plug_in_is_listed_swept_and_diffed_with_a_built_in_engine(client):
    plugins.install("mine")
    listed = {engine.name: engine for engine in client.engines()}
    assert (listed["mine"].package, listed["onnxruntime"].package) == ("plugin_mine", "benchfleet")
    assert listed["mine"].options == {"check": {"type": "true | false", "default": False}}
    assert listed["tensorrt"].options["timing_cache"]["type"] == "true | false | path"
    a, b = succeeded(
        client.run(models.dense(), {**FAST, "collect.layers": True}, sweep={"engine": ["onnxruntime", "mine"]})
    )
    assert b.conditions["engine_package"] == "plugin_mine 1.0"
    assert [(value.name, value.ok) for value in client.diff(a, b).values] == [
        ("product", True),
        ("active", True),
        ("y", True),
    ]


@pytest.mark.extended
def test_a_format_of_its_own_on_a_device_of_its_own(client):
    plugins.install("scaling", SCALING_CLIENT, SCALING_RUNNER)
    Path("elsewhere").mkdir()
    scaling_model("elsewhere/double.scale")
    Path("elsewhere/double.scale/.git").mkdir()
    Path("elsewhere/double.scale/.git/HEAD").write_text("not shipped")
    Path("elsewhere/offsets").write_text("10")
    budgets = 'expect = { cycles = { max = 11 }, no_warnings = ["lukewarm"] }'
    Path("elsewhere/spec.toml").write_text(f'model = "double.scale"\noptions.offsets = "offsets"\n{budgets}')
    job = client.run("elsewhere/spec.toml", FAST)
    run = succeeded(job)
    assert (run.engine, run.device, job.exit_status) == ("scaling", "local/npu:0", 3)
    assert [check.ok for check in run.checks] == [False, False]
    np.testing.assert_allclose(client.tensors(run)["y"], client.inputs(run)["x"] * 2 + 10)
    assert job.spec["options"]["offsets"] == str(Path("elsewhere/offsets").absolute())
    assert client.inspect("elsewhere/double.scale/").outputs[0].name == "y"
    assert "scaling is there, and has no health check" in [
        finding.message for finding in client.doctor().devices[-1].findings
    ]

    Path("elsewhere/double.scale/.git/HEAD").write_text("changed")
    Path("offsets").write_text("20")  # an override's path is from here, and not from the spec
    again = succeeded(client.run("elsewhere/spec.toml", {**FAST, "options.offsets": "offsets"}))
    np.testing.assert_allclose(client.tensors(again)["y"], client.inputs(run)["x"] * 2 + 20)
    assert again.conditions["model_sha256"] == run.conditions["model_sha256"]
    assert again.conditions["options"] != run.conditions["options"]


def test_paths_among_the_options_are_sent_at_any_depth():
    class Table(SpecModel):
        file: LocalPath
        note: str = "a"

    class Options(SpecModel):
        listed: list[LocalPath]
        named: dict[str, LocalPath]
        tables: list[Table]

    for name in "ab":
        Path(name).write_text(name)
    options = Options(listed=["a", "b"], named={"a": "b"}, tables=[Table(file="a")])
    sources = FileResolver(Path.cwd(), Path.cwd(), Path.cwd())
    prepared = add_options(Prepared({}, {}, {}, ["cpu"]), options, sources)
    sent = prepared.settings["options"]
    names = [*sent["listed"], sent["named"]["a"], sent["tables"][0]["file"]]
    assert [sources.paths[prepared.files[name]].read_text() for name in names] == list("abba")
    assert prepared.conditions["options"]["tables"] == [{"file": prepared.files[names[0]].sha256, "note": "a"}]
    assert set(path_keys(Options)) == {("listed",), ("named",), ("tables", "file")}


def test_a_package_with_damaged_metadata_hides_no_engine():
    plugins.install("mine")
    plugins.install("damaged")
    Path("site/plugin_damaged-1.0.dist-info/entry_points.txt").write_text("[console_scripts]\nno equals sign")
    assert list(runners.plug_ins()) == ["mine"]
    assert registry.packages()["mine"] == "plugin_mine"


@pytest.mark.extended
def test_folders_that_cannot_be_run(client):
    plugins.install("scaling", SCALING_CLIENT, SCALING_RUNNER)
    models.relu("export/onnx/model.onnx")
    for engine in None, "onnxruntime":
        with raises("invalid_file") as caught:
            client.dry_run("export", {"engine": engine})
        assert "export/onnx/model.onnx" in str(caught.value)
    Path("empty.scale").mkdir()
    Path(scaling_model("linked.scale"), "weights").symlink_to("nowhere")
    for model, named in ("empty.scale", "empty folder"), ("linked.scale", "weights"):
        with raises("not_found") as caught:
            client.dry_run(model)
        assert named in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("collect.profile", True, "unsupported"),
        ("timing.cuda_graph", True, "no_effect"),
        ("timing.streams", 2, "no_effect"),
        ("options.threads", 1, "unknown_name"),
        ("expect.no_warnings", "lukewarm", "unknown_name"),
    ],
)
def test_what_a_plug_in_does_not_declare_is_refused(client, key, value, code):
    plugins.install("mine")
    with raises(code) as caught:
        client.dry_run(models.relu(), {"engine": "mine", key: value})
    assert key in str(caught.value)


@pytest.mark.extended
def test_a_task_goes_only_to_a_runner_that_knows_its_keys(client):
    plugins.install("mine", NEWER_CLIENT)
    newer = plugins.install("mine", runner='SPEC_KEYS += ("options.speed",)', site="newer")
    gpus.configure("[environments.newer.env]", f'PYTHONPATH = "{newer}"')
    values = {**FAST, "engine": "mine", "options.speed": 2}
    with raises("no_device") as caught:
        client.run(models.relu(), values)
    assert "does not know options.speed" in str(caught.value)
    succeeded(client.run("relu.onnx", {**values, "environment": "newer"}))
    succeeded(client.run("relu.onnx", {**FAST, "engine": "mine"}))


@pytest.mark.extended
def test_a_coordinator_needs_no_plug_in_and_a_runner_checks_its_keys_again(lab, monkeypatch):
    site = plugins.install("mine")
    monkeypatch.delenv("PYTHONPATH")
    admin = lab.serve()
    lab.agent("with", PYTHONPATH=site)
    lab.agent("without")
    values = {**FAST, "engine": "mine", "collect.layers": True}
    run = succeeded(admin.run(models.dense(), {**values, "on": "all"}))
    assert (run.device, run.summary.iterations, list(admin.tensors(run))) == ("with/cpu", 3, ["product", "active", "y"])
    with raises("no_device") as caught:
        admin.run("dense.onnx", {**values, "on": "without"})
    assert "install it there" in str(caught.value)
    assert cli_json("show", run.id, PYTHONPATH="")["engine"] == "mine"
    assert "mine was not checked" in cli("doctor", "--on", "with", PYTHONPATH="").stdout

    with Path(site, "plugin_mine/runner.py").open("a") as file:  # as after a downgrade, with the agent still running
        file.write("SPEC_KEYS = ()")
    assert "does not know collect.layers" in failure(admin.run("dense.onnx", {**values, "on": "with"}))


def doctors_findings(client):
    return [finding.message for finding in client.doctor().devices[0].findings]


@pytest.mark.extended
def test_a_broken_plug_in_costs_only_itself(client):
    faults = {
        "crashes": ("import os; os.write(2, b'bad firmware'); os.abort()", "SIGABRT: bad firmware"),
        "raises": ("import vendor_sdk", "No module named 'vendor_sdk'"),
        "exits": ("raise SystemExit(3)", "SystemExit(3)"),
        "misnames": ("def probe(): return {'version': '1', 'devices': {'NPU 0': {}}}", "'NPU 0' is no device's name"),
        "mute": ("def probe(): pass", "must return a dict"),
    }
    for name, (code, _) in faults.items():
        plugins.install(name, client=code, runner=code)
    plugins.install("prints", client="print('hello')", runner="import os; os.write(1, b'hello' * 99999)")
    findings = doctors_findings(client)
    for name, (_, reason) in faults.items():
        assert [message for message in findings if f"has no {name}: " in message and reason in message], findings
    for name in "onnxruntime", "prints":
        assert [message for message in findings if message.startswith(name) and "gave the known output" in message]
    assert {engine.name for engine in client.engines() if engine.problem} == {"crashes", "raises", "exits"}
    with raises("unsupported") as caught:
        client.run(models.relu(), {"engine": "raises"})
    assert "plugin_raises" in str(caught.value)
    assert cli_json("run", "relu.onnx", "--engine", "prints", "--iterations", 3, COLUMNS=80)["state"] == "succeeded"


@pytest.mark.extended
def test_a_plug_in_that_hangs_is_waited_for_once_and_then_only_by_doctor(monkeypatch):
    site = plugins.install("hangs")
    for side in "client", "runner":
        Path(site, "plugin_hangs", f"{side}.py").write_text("import time; time.sleep(999)")
    monkeypatch.setattr(registry, "IMPORT_S", 1)
    monkeypatch.setattr(probe, "PLUG_IN_S", 1)
    with benchfleet.connect() as client:
        assert "did not end within 1 s" in client.engines()[-1].problem
        assert [message for message in doctors_findings(client) if "hangs: its probe did not end within 1 s" in message]
    Path(site, "plugin_hangs/runner.py").write_text("open('probed again', 'w')")
    with benchfleet.connect() as client:
        succeeded(client.run(models.relu(), FAST))
    assert not list(Path().rglob("probed again"))
    with benchfleet.connect() as client:
        client.doctor()
    assert list(Path().rglob("probed again"))


def test_the_config_can_give_a_probe_more_time(own_home):
    gpus.configure('probe_timeout = "5m"')
    assert probe.time_limit_s(read_config(own_home).probe_timeout) == 300 + probe.SPARE_S


@pytest.mark.extended
def test_two_packages_with_one_name_or_one_suffix_are_not_chosen_between(client):
    plugins.install("twin")
    plugins.install("twin", package="plugin_other")
    for name in "first", "second":
        plugins.install(name, SCALING_CLIENT)
    for model, values, named in (models.relu(), {"engine": "twin"}, "plugin_other"), (scaling_model(), {}, "second"):
        with raises("ambiguous") as caught:
            client.dry_run(model, values)
        assert named in str(caught.value)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("load = lambda self: {}['no licence']", "the model cannot be loaded: 'no licence'"),
        ("outputs = lambda self: {}", "the engine gave no Tensor for the output y"),
        ("outputs = lambda self: {'y': np.ones(1)}", "the engine gave no Tensor for the output y"),
        ("start = lambda self: self.recorder.metric('m', 1, '', 'less')", "lower or higher, not 'less'"),
    ],
)
def test_a_plug_ins_mistake_fails_the_run_with_its_cause(client, mistake, message):
    plugins.install("mine", runner=f"ReferenceSession.{mistake}")
    assert message in failure(client.run(models.relu(), {**FAST, "engine": "mine"}))


def conformance(folder, site):
    command = [BIN / "pytest", "-q", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", ".", folder]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": site}, capture_output=True, text=True)


def test_the_example_is_short():
    files = [path for path in (ROOT / "examples/plugin").rglob("*") if path.suffix in (".py", ".toml")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 120


@pytest.mark.extended
def test_the_conformance_suite_finds_an_engines_mistakes():
    mistakes = """
SPEC_KEYS = ("collect.layers",)
bind, dump = ReferenceSession.bind, ReferenceSession.dump
ReferenceSession.bind = lambda self, inputs: vars(self).setdefault("step", bind(self, inputs))
ReferenceSession.dump = lambda self, inputs: (("product" if name == "active" else "active", value) for name, value in list(dump(self, inputs))[:2])
start = ReferenceSession.start
ReferenceSession.start = lambda self: start(self) or self.recorder.metric("cycles", 1, "")
"""  # noqa: E501
    site = plugins.install("reference", runner=mistakes)
    printed = conformance(ROOT / "examples/plugin/test_conformance.py", site).stdout
    assert "4 failed" in printed, printed
    for message in "differ in ['options.check']", "a sample of zeros", "the tensor product", "['cycles'] are not":
        assert message in printed

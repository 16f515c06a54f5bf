"""Runs the examples of every page. Devices that this machine lacks are stand-ins, and most runs are shortened."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import boards
import composites
import gpus
import llama_files
import manual
import models
import networks
import small_decoder
from helpers import BIN, QUICK_FLAGS, ROOT, cli, cli_json, needed, needed_package, until
from lab import Daemon, cpu_sets
from manual import Reader, blocks
from models import T, graph, node, port

FOLLOWED = set()
ORIN = "--label", "class=orin-nx"
ALLOW_PACKAGES = 'allow_packages = ["onnxruntime", "numpy"]\n'


def follows(*pages):
    FOLLOWED.update(pages)
    return pytest.mark.extended


def page(name):
    return [ROOT / name]


def small_models(*names):
    """Writes models with the input `images`, whose sizes are open."""
    for name in names:
        dtype = T.FLOAT16 if "fp16" in name else T.FLOAT
        ports = [port("images", dtype, ["batch", 3, "h", "w"])], [port("y", dtype)]
        models.save(graph([node("Relu", ["images"], ["y"])], *ports), f"{name}.onnx")


def gpu(**variables):
    return gpus.simulated(tensorrt="11.4.0", bindings="13.0.0", **variables)


def orins(lab, count, config=""):
    admin = lab.serve()
    agents = [lab.agent(f"orin-{number + 1}", *ORIN, config=config + gpu(), ready=None) for number in range(count)]
    until(lambda: all(agent.events("connected") for agent in agents))
    return admin


def cannot_run(words):
    """For a command that needs hardware without a stand-in. It must get as far as looking for the device."""
    assert cli_json(*words[1:], status=6)["error"]["code"] == "no_device"


def test_every_page_with_an_example_is_followed():
    pages = {str(path.relative_to(ROOT)) for path in manual.PAGES if blocks("sh|console|python|sql", [path])}
    assert pages == FOLLOWED


@follows("docs/tutorial.md", "README.md", "docs/guides/find-the-bad-layer.md", "docs/guides/gate-a-release.md")
@pytest.mark.timeout(600)
def test_the_tutorial_and_the_guides_that_go_on_from_it():
    """On the published MiniLM, and not shortened. How much faster int8 is depends on the CPU, so any speed passes."""
    reader = Reader(flags=lambda words: ["--margin", "1000%"] * (words[0] == "compare"))
    reader.follow("docs/tutorial.md").follow("README.md")
    assert "outputs agree" in reader.printed["benchfleet compare float.toml int8.toml --check-outputs --profile"]
    assert (
        "/encoder/layer.0/output/dense/MatMul" in reader.printed["benchfleet explain float.toml int8.toml"].split()[:15]
    )
    reader.follow("docs/guides/find-the-bad-layer.md").follow("docs/guides/gate-a-release.md")
    assert all(Path(name).exists() for name in ("report.html", "better.onnx", "release.xml", "verdict.md"))


def serving(lab):
    """Returns the function that starts a page's `benchfleet serve`, but on loopback."""

    def serve(words):
        assert words[1::2] == ["serve", "0.0.0.0:7733", words[-1]] and words[2::2] == ["--listen", "--advertise"]
        lab.serve()

    return serve


def last_token(reader):
    return lambda: next(text for line, text in reversed(reader.printed.items()) if " invite " in line).strip()


@follows("docs/guides/set-up-a-lab.md")
def test_setting_up_a_lab(lab):
    def join(words):
        lab.daemons.append(Daemon(Path("host").absolute(), [BIN / words[0], *words[1:]]).start("connected"))

    def log_in(words):
        cli(*words[1:], BENCHFLEET_HOME="laptop")

    small_models("model")
    reader = Reader(instead={" serve ": serving(lab), "benchfleet-agent ": join, " login ": log_in})
    reader.edits["TOKEN"] = last_token(reader)
    assert "orin-nx" in reader.follow("docs/guides/set-up-a-lab.md").printed["benchfleet show last --group-by class"]
    assert cli_json("jobs", BENCHFLEET_HOME="laptop")[0]["counts"] == {"succeeded": 3}


@follows("docs/guides/add-an-engine.md", "docs/engines.md")
def test_adding_an_engine(monkeypatch):
    def install(words):  # beside this Python, whose other tests must not find the engine
        subprocess.run([sys.executable, "-m", *words[:3], "-q", "--no-deps", "--target", "target"], check=True)
        monkeypatch.setenv("PYTHONPATH", str(Path("target").absolute()))
        monkeypatch.syspath_prepend("target")

    shutil.copytree(ROOT / "examples", "examples")
    models.dense("model.onnx")
    reader = Reader(instead={"pip install": install}).follow("docs/guides/add-an-engine.md")
    assert "9 passed, 1 skipped" in reader.printed["pytest examples/plugin"]
    for_onnx, own_format, conformance = blocks("python", page("docs/engines.md"))
    assert manual.python(f"{for_onnx}print(ENGINE.options_type().cores, *ENGINE.kinds)") == "1 npu\n"
    assert manual.python(f"{own_format}print(Acme().inspect(None).layers[0].output)") == "conv1_out\n"
    assert manual.python(f"{conformance}print(TestAcme.engine)") == "acme\n"


@follows("docs/guides/bisect-an-upgrade.md", "docs/environments.md")
@pytest.mark.timeout(600)
def test_upgrades(lab):
    """These install real releases of ONNX Runtime."""
    small_models("model")
    gpus.configure(*blocks("toml", page("docs/guides/bisect-an-upgrade.md")))
    reader = Reader()
    bisect, *_ = manual.commands(ROOT / "docs/guides/bisect-an-upgrade.md")
    assert "none: onnxruntime" in reader.do(bisect)
    orins(lab, 4, ALLOW_PACKAGES)
    Reader(instead={"--package": lambda words: None}).follow("docs/guides/bisect-an-upgrade.md")
    printed = Reader({"'orin-*'": "orin-1"}).follow("docs/environments.md").printed
    assert any("engine_version" in text and "1.23.2" in text for text in printed.values())


@follows("docs/compare.md", "docs/release.md", "docs/teams.md")
def test_comparing_on_a_fleet(lab):
    def detach(words):
        brief = ["--pairs", 2, "--inconclusive", "pass", "--margin", "100000%", "--iterations", 3, "--warmup", 0]
        cli("watch", cli(*words[1:], *brief).stdout.strip())

    orins(lab, 4)
    small_models("old", "new", "model", "model-fp16", "detector")
    one = {"--on class=orin-nx --sweep": "--on class=orin-nx --pick any --sweep", "all --detach": "orin-1 --detach"}
    Reader(one, instead={"--detach": detach}).follow("docs/compare.md")
    Reader().follow("docs/release.md")
    for alias in "release", "after":
        cli("run", "model.onnx", "--on", "all", "--repeats", 3, "--warmup", 0, "--iterations", 3)
        cli("pin", "last", alias)
    Reader({"--on all --repeats 5": "--on orin-1 --repeats 5"}).follow("docs/teams.md")


@follows("docs/commands.md", "docs/explain.md", "docs/graphs.md", "docs/trtexec.md", "docs/sharing.md")
@pytest.mark.timeout(600)
def test_looking_into_models_and_devices(lab):
    lab.serve()
    lab.agent("orin-1", *ORIN, config=gpu())
    lab.agent("gpu-1", config=cpu_sets())
    small_models("model", "model-fp16")
    on_orin = {"model.onnx --profile": "model.onnx --on orin-1 --profile"}
    Reader({"doctor --bundle": "doctor --on gpu-1 --bundle"}).follow("docs/commands.md")

    Path(networks.quantised("qdq")).rename("int8.onnx")
    np.save("cat.npy", np.ones((1, 3, 8, 8), np.float32))
    reader = Reader({"repaired.onnx": "repaired.onnx --on orin-1"})
    reader.edits["RUN RUN"] = lambda: " ".join(
        cli_json("run", "model.onnx", "--on", "orin-1", "--dump-layers", *QUICK_FLAGS)["runs"][0]["id"] for _ in "AB"
    )
    reader.follow("docs/explain.md")

    exports = "--exportTimes=times.json", "--exportProfile=profile.json", "--exportLayerInfo=layers.json"
    log = cli("trtexec", "--onnx=model.onnx", "--on", "orin-1", "--duration=0", "--warmUp=0", *exports).stdout
    Path("trtexec.log").write_text(log)
    Reader({"--dumpProfile": "--dumpProfile --on orin-1", "times.json --on": "other.json --on"}).follow(
        "docs/trtexec.md"
    )
    # Neighbours are timed on two sets of cores, since the stand-in GPU's clock makes a second take minutes.
    edits = {
        "--neighbours": "--neighbours --pairs 2 --margin 100000%",
        "gpu-1 --pick": "orin-1 --pick",
        "--repeats 8": "--repeats 2",
    }
    Reader(edits).follow("docs/sharing.md")

    networks.residual("model.onnx")
    composites.kernel({"x": [8]}, [("Exp", ["x"], "a", [8]), ("Neg", ["a"], "b", [8]), ("Abs", ["b"], "c", [8])])
    Reader(on_orin).follow("docs/graphs.md")
    Path("ceilings.toml").write_text(*blocks("toml", page("docs/graphs.md")))
    estimates = (cli_json("graph", "kernel.info", "-e", *flags) for flags in ([], ["--ceilings", "ceilings.toml"]))
    nominal, from_file = ([part["cost"] for part in report["parts"]] for report in estimates)
    assert nominal == from_file


@follows("docs/searches.md")
def test_searches():
    for number in range(1, 5):
        models.dense(f"v{number}.onnx")
    models.dense("model.onnx")
    gpus.configure(ALLOW_PACKAGES, *(f"[environments.{name}]" for name in ("march", "april", "may")))
    # The model has no fault, so there is nothing to reduce.
    edits = {"--engine openvino": "--engine onnxruntime"}
    reader = Reader(edits, statuses={"reduce": [5]}).follow("docs/searches.md")
    assert sum("none: " in text for text in reader.printed.values()) == 3


@follows("docs/gpus.md")
def test_gpus():
    needed_package("torch")
    (export,) = blocks("python", page("docs/gpus.md"))
    manual.python(f"import torch\nmodel, example = torch.nn.Linear(4, 2), torch.ones(1, 4)\n{export}")
    assert cli_json("run", "model.pt2", "--iterations", 3)["runs"][0]["engine"] == "torch"

    def on_cuda_provider(words):
        gpus.configure(
            gpu(events=Path("events").absolute(), cupti="").replace(
                'PATH = "', f'PATH = "{ROOT}/tests/standins/ort_gpu:'
            )
        )
        (run,) = cli_json(*words[1:], "--iterations", 3)["runs"]
        assert run["conditions"]["provider"] == "CUDAExecutionProvider"

    models.dense("model.onnx")
    gpus.configure(gpu())
    Reader(instead={"model.pt2": cannot_run, "provider=cuda": on_cuda_provider}).follow("docs/gpus.md")


@follows("docs/ti.md")
def test_ti_boards(lab):
    def join(words):
        lab.agent(words[-1], config=boards.am57x(), token=words[2])

    def on_c7x(words):
        standin = f'PYTHONPATH = "{ROOT}/tests/standins/c7x"\nSTANDIN_FIRMWARE = "{Path("firmware").absolute()}"'
        lab.agent("am68a-1", config=f"[environments.default.env]\n{standin}")
        boards.c7x_artifacts({"id": 1, "dtype": "uint8", "shape": [1, 1, 1, 2, 4, 3]})
        Path("artifacts").rename("model-artifacts")
        models.dense("model.onnx")
        cli(*words[1:], "--iterations", 12, "--warmup", 0)

    config = {"test/testvecs/config/infer/tidl_config_j11_v2.txt": boards.model(), "deploy/": f"{ROOT}/deploy/"}
    reader = Reader(
        config, {" serve ": serving(lab), "--join": join, "am68a-1": on_c7x, "build_archive": lambda _: None}
    )
    reader.edits["TOKEN"] = last_token(reader)
    reader.statuses["check_board"] = [1]  # the stand-in has no temperature
    assert "".join(reader.follow("docs/ti.md").printed.values()).count("yes  ") == 7
    assert len(np.load("layers.npz")) > 3


@follows("docs/generation.md")
def test_generating_tokens(monkeypatch):
    llama_bench = needed("BENCHFLEET_LLAMA_BENCH")
    monkeypatch.setenv("PATH", f"{Path(llama_bench).parent}:{os.environ['PATH']}")
    gpus.configure("[programs]", f'llama-bench = "{llama_bench}"')
    small_decoder.decoder("smol"), small_decoder.decoder("smol-int8")
    llama_files.gguf("model-q8_0.gguf"), llama_files.gguf("model.gguf")
    # These models have a short context, and few words.
    shorter = {"=512": "=16", ",512": ",16", "=32,": "=8,", "=64": "=4", "=128": "=8", "-o json": "-p 16 -n 8 -o json"}
    Reader(shorter | {"tpot_ms": "tpot_ms --set generate.new_tokens=4"}).follow("docs/generation.md")


@follows("docs/pictures.md", "docs/python.md", "docs/programs.md", "docs/store.md")
def test_results_in_other_forms(lab, own_home):
    def dashboard(words):
        lab.daemons.append(server := Daemon(own_home, [BIN / words[0], *words[1:], "--listen", "127.0.0.1:0"]))
        assert b"benchfleet" in urllib.request.urlopen(server.start("serving").events("serving")[0]["url"]).read()

    import duckdb

    models.dense("old.onnx"), models.dense("new.onnx", seed=1)
    cli("run", "old.onnx", *QUICK_FLAGS)
    Reader(instead={"dashboard": dashboard}).follow("docs/pictures.md")
    ((device, median),) = duckdb.sql(*blocks("sql")).fetchall()
    assert device == "local/cpu" and median > 0

    cli("store", "backup", "backup")
    assert "old" in "".join(Reader({"/mnt/": ""}).follow("docs/store.md").printed.values())

    (example,) = blocks("python", page("docs/python.md"))
    printed = manual.python(example.replace('"1s"', '"10ms"').replace("margin=0.05", "pairs=2"))
    assert "latency_ms.p99" in printed and "matmul" in printed

    shutil.copy(Path(needed("BENCHFLEET_SAMPLES"), "ck/cntk-logs/SimpleMultiGPU-mpi.log"), "training.log")
    Path("tool.log").write_text("done\n"), Path("report.txt").write_text("fps: 31.5\n")
    figures = blocks("toml", page("docs/programs.md"))[-1]
    Path("my.toml").write_text(f'engine = "command"\noptions.command = ["tool"]\n{figures}')
    profiled = cli_json("run", "old.onnx", "--profile", *QUICK_FLAGS)["runs"][0]["id"]
    assert "31.5" in "".join(Reader({"RUN": profiled}).follow("docs/programs.md").printed.values())
    assert json.loads(Path("results.json").read_text())


@follows("docs/power.md", "docs/deploy.md")
def test_running_a_lab(lab):
    lab.serve(settings='[power]\norin-17 = ["touch", "cycled"]')
    lab.agent("orin-17")
    Reader().follow("docs/power.md")
    assert Path("home/cycled").exists()
    lab.agent("node-1", "--label", "slurm_job=1", config=gpu())
    small_models("model")
    Reader().follow("docs/deploy.md")
    assert Path("invitation").stat().st_mode & 0o777 == 0o600


@follows("docs/openvino.md", "docs/litert.md")
def test_openvino_and_litert():
    needed_package("openvino"), needed_package("ai_edge_litert")
    import tflite_models

    converted = (
        f"import openvino as ov; ov.save_model(ov.Core().read_model({models.dense('model.onnx')!r}), 'model.xml')"
    )
    manual.python(f"import sys; sys.modules['openvino.tools.ovc'] = None; {converted}")
    Reader(instead={"kind=npu": cannot_run}).follow("docs/openvino.md")
    tflite_models.dense("model.tflite"), tflite_models.dense("model-int8.tflite", "int8")
    Reader().follow("docs/litert.md")

"""`env create`, `env list` and `env remove`, with the real uv and an index in a folder."""

import json
import os
import signal
import socket
import tarfile
from pathlib import Path

import pytest

import benchfleet
import gpus
import models
import plugins
from benchfleet_protocol import requests, serde
from benchfleet_protocol.messages import EnvironmentTask, Task
from benchfleet_protocol.requirements import package_of
from helpers import QUICK, alive, cli, cli_json, descendants, raises, until
from wheels import Index

ALLOWED = 'allow_packages = ["Versioned", "tiny_dep", "source-only"]\n'
BRIEF = {"engine": "versioned", "timing.warmup": "0", "timing.iterations": 1}


@pytest.fixture
def index(monkeypatch):
    plugins.use_site(monkeypatch)
    plugins.install_standin("versioned")
    made = Index("index")
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    made.add("tiny-dep", "1.5")
    made.add("other", "2")
    for version in 2, 3:
        made.add_engine(version, requires=["other"])
    return made


def leftovers(home):
    return sorted(path.name for path in Path(home).glob("*agent/environments/*"))


@pytest.mark.parametrize(
    "text",
    [
        "https://example.invalid/x.whl",
        "onnxruntime @ file:///tmp/x.whl",
        "git+ssh://example.invalid/x",
        "./onnxruntime",
        "/tmp/onnxruntime",
        "onnxruntime.whl",
        "onnxruntime-1.0.tar.gz",
        "-e.",
        "--index-url=x",
        "onnxruntime --no-binary :all:",
        "onnxruntime\n--index-url x",
        "onnxruntime==1; python_version>'3'",
        "onnxruntime=1.2",
        "onnxruntime numpy",
        "",
    ],
)
def test_only_names_and_versions_are_requirements(text):
    with raises("invalid_value", benchfleet.BadInput):
        package_of(text)


def test_requirements_as_people_type_them():
    for text in "ONNX_Runtime", " onnx.runtime == 1.2.* ", "onnx-runtime[a, b]>=1.2rc1, <2,!=1.5+cpu":
        assert package_of(text) == "onnx-runtime"


def test_an_environment_is_created_used_listed_and_removed(index, own_home):
    assert 'allow_packages = ["versioned"]' in cli("env", "create", "1.10", "versioned==2", status=2).stderr
    gpus.configure(ALLOWED)
    assert "created 1.10" in cli("env", "create", "1.10", "versioned==2", "tiny-dep").stdout
    packages = {"other": "2", "tiny-dep": "1.5", "versioned": "2.0"}
    flags = "--engine versioned --warmup 0 --iterations 1 --set environment=1.10 --on versioned=2.*,tiny-dep=1.5"
    (run,) = cli_json("run", models.relu(), *flags.split())["runs"]
    assert (run["conditions"]["engine_version"], run["conditions"]["packages"]) == ("2.0", packages)
    with benchfleet.connect() as client:
        with raises("no_device"):
            client.run("relu.onnx", BRIEF | {"on": "versioned=2.*"})
        created, default = client.env_list()
        assert created == benchfleet.Environment(
            "local", "1.10", {"versioned": "2.0"}, ["versioned==2", "tiny-dep"], packages
        )
        assert (default.name, default.packages) == ("default", None)
        assert [agent.changed for agent in client.env_create("1.10", "tiny-dep", "versioned == 2").agents] == [False]
        for name in "1.10", "default":
            refused = client.env_create(name, "versioned==3")
            assert (refused.exit_status, "another name" in refused.agents[0].error.message) == (1, True)
        assert client.env_remove("1.10").ok
        assert [found.name for found in client.env_list()] == ["default"]
        with raises("not_found", benchfleet.BadInput):
            client.env_remove("default")
    assert leftovers(own_home) == []


@pytest.mark.extended
def test_a_build_that_fails_leaves_nothing_and_runs_no_script(index, own_home):
    Path("setup.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    (index.folder / "source-only").mkdir()
    with tarfile.open(index.folder / "source-only/source_only-1.0.tar.gz", "w:gz") as archive:
        archive.add("setup.py", "source_only-1.0/setup.py")
    index.relist("source-only")
    index.add_engine(4, "raise RuntimeError('no such symbol')")
    gpus.configure(ALLOWED)
    with benchfleet.connect() as client:
        for requirement, cause in (
            ("source-only", "wheel"),
            ("versioned==9", "versioned==9"),
            ("versioned==4", "symbol"),
        ):
            change = client.env_create("new", requirement)
            assert change.exit_status == 1
            assert cause in change.agents[0].error.message
            assert leftovers(own_home) == []
        assert client.env_create("new", "tiny-dep").agents[0].engines == {}
    assert not Path("ran").exists()
    (own_home / "embedded-agent/environments/new/benchfleet.json").write_text("{")
    assert "created environment new is not offered" in cli("devices").stdout
    cli("env", "remove", "new")
    assert leftovers(own_home) == []


@pytest.mark.extended
def test_a_wheel_that_was_built_for_numpy_1_gets_it(index):
    for version in "1.26.4", "2.1.0":
        index.add("numpy", version, {"numpy_abi.py": f"ABI = {version[0]}"})
    index.add_engine(5, "import numpy_abi\nassert numpy_abi.ABI == 1", requires=["numpy"])
    gpus.configure('allow_packages = ["versioned", "numpy"]')
    with benchfleet.connect() as client:
        assert client.env_create("old", "versioned==5").agents[0].packages["numpy"] == "1.26.4"
        assert not client.env_create("asked", "versioned==5", "numpy>=2").ok


@pytest.mark.extended
def test_on_a_fleet_it_is_for_admins_waits_for_runs_and_needs_no_restart(index, lab):
    admin = lab.serve()
    agent = lab.agent("a", config=ALLOWED, holds=[1])
    lab.agent("b")
    operator = lab.person("op", "operator")
    with raises("missing_argument"):
        admin.env_create("new", "versioned")
    with raises("access_refused") as caught:
        admin.env_create("new", "versioned", on="all")
    assert str(caught.value).startswith("b: versioned may not")
    with raises("access_refused"):
        operator.env_create("new", "versioned", on="a")

    running = admin.submit(models.relu(), QUICK | {"on": "a"})
    pid = agent.held_runner()
    lab.ask(request := requests.ChangeEnvironment("e" * 16, EnvironmentTask("create", "new", ["versioned"]), ["a"]))
    assert admin.job(request.job).runs[0].state == "queued"
    os.kill(pid, signal.SIGCONT)
    assert admin.wait(request.job).runs[0].started_at >= admin.wait(running).runs[0].ended_at
    (run,) = operator.run("relu.onnx", BRIEF | {"on": "a", "environment": "new"}).runs
    assert run.conditions["packages"]["versioned"] == "3.0"

    # An operator can neither write such a task into a plan, nor repeat an admin's.
    task = Task("uv", {}, {}, 1, 1, environment_task=EnvironmentTask("remove", "new"))
    plan = json.dumps(serde.dump(requests.Plan("x", [requests.Point(task, ["a"], "cpu")], {}))).encode()
    runs = [run.id for run in admin.job(request.job).runs]
    for sent in (
        requests.Submit("f" * 16, operator._connection.upload_bytes([plan])),
        requests.Rerun("f" * 16, request.job, runs, 1),
        requests.Retry(request.job),
    ):
        with raises("access_refused"):
            operator._connection.call(sent)

    agent.stop()
    agent.start("connected")
    assert [(found.agent, found.name) for found in operator.env_list("a")] == [("a", "default"), ("a", "new")]
    assert [change.agent for change in admin.env_remove("new", on="all").agents] == ["a"]
    assert [found.name for found in admin.env_list("a")] == ["default"]
    lab.assert_sound()


@pytest.mark.extended
def test_a_build_that_is_cancelled_or_killed_leaves_nothing(lab):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # an index that never replies
        admin = lab.serve(settings="attempts = 1")
        agent = lab.agent("a", config=ALLOWED, UV_DEFAULT_INDEX=f"http://127.0.0.1:{silent.getsockname()[1]}/simple")
        silent.settimeout(60)
        for job, end in ("a" * 16, lambda: admin.cancel("a" * 16)), ("b" * 16, agent.kill):
            lab.ask(requests.ChangeEnvironment(job, EnvironmentTask("create", "new", ["versioned"]), ["a"]))
            with silent.accept()[0]:
                children = descendants(agent.process.pid)
                assert children and leftovers(agent.home)
                end()
                until(lambda children=children: not any(map(alive, children)))
            if agent.process.poll() is not None:
                agent.start("connected")
            until(lambda: not leftovers(agent.home))
    assert [found.name for found in admin.env_list()] == ["default"]

"""Each command in a process of its own. Its `--json` and its exit status are those of its method's result."""

import pytest
import typer

import benchfleet
import gpus
import models
from benchfleet.cli import make_app
from helpers import QUICK, QUICK_FLAGS, cli_json, start, strict_json, until
from wheels import Index

pytestmark = pytest.mark.extended

EVERYTHING = {**QUICK, "collect": {"profile": True, "layers": True}, "dims.batch": 1, "name": "nightly"}

# A command's arguments, and the call that does the same.
ON_STORED_JOBS = {
    "jobs": ("--name night*", lambda client: client.jobs(name="night*")),
    "show": ("old --group-by arch --best p99", lambda client: client.show("old", group_by="arch", best="p99")),
    "audit": ("--action pin", lambda client: client.audit(action="pin")),
    "logs": ("broken", lambda client: client.job_logs("broken")),
    "watch": ("broken", lambda client: client.watch("broken")),
    "cancel": ("old", lambda client: client.cancel("old") or client.job("old")),
    "compare": ("old new --check-outputs", lambda client: client.compare("old", "new", check_outputs=True)),
    "diff": ("old new --rtol 0.5", lambda client: client.diff("old", "new", rtol=0.5)),
    "history": ("nightly --margin 10%", lambda client: client.history("nightly", margin=0.1)),
    "outliers": ("old", lambda client: client.outliers("old")),
    "roofline": ("old", lambda client: client.roofline("old")),
    "inspect": ("old.onnx", lambda client: client.inspect("old.onnx")),
    "engines": ("", lambda client: client.engines()),
    "graph": (
        "old.onnx --dim batch=2 -s auto -e -i -v -o part",
        lambda client: client.graph(
            "old.onnx", dims={"batch": 2}, split="auto", estimate=True, naive=True, verbose=True, output="part"
        ),
    ),
    "export": ("old --format csv -o runs.csv", lambda client: client.export("old", "csv", "runs.csv")),
    "report": ("old", lambda client: client.report("old")),
    "pin": ("old release", lambda client: client.pin("old", "release")),
    "store check": ("", lambda client: client.store_check()),
    "store gc": ("--dumps-older-than 0", lambda client: client.store_gc(dumps_older_than=0)),
    "store rebuild": ("", lambda client: client.store_rebuild()),
}
TRTEXEC = "--onnx=old.onnx --warmUp=0 --duration=0 --iterations=3 --exportTimes=times.json"
# These store a result, which the other side can give again.
MEASURING = {
    "run": (f"old.onnx {' '.join(QUICK_FLAGS)}", lambda client: client.run("old.onnx", QUICK)),
    "compare": (
        f"old.onnx new.onnx {' '.join(QUICK_FLAGS)} --pairs 2 --check-outputs",
        lambda client: client.compare("old.onnx", "new.onnx", QUICK, pairs=2, check_outputs=True),
    ),
    "explain": ("old.onnx new.onnx", lambda client: client.explain("old.onnx", "new.onnx")),
    "retry": ("last", lambda client: client.retry("last") or client.watch("last")),
    "bisect": (
        "--over model=old.onnx,new.onnx --check-outputs",
        lambda client: client.bisect(over={"model": ["old.onnx", "new.onnx"]}, check_outputs=True),
    ),
    "reduce": ("old.onnx -o out", lambda client: client.reduce("old.onnx", output="out")),
    "demo": ("", lambda client: client.demo()),
    "trtexec": (TRTEXEC, lambda client: client.trtexec(TRTEXEC)),
    "import": ("times.json --warmup 0", lambda client: client.import_results("times.json", warmup=0)),
}
ON_A_FLEET = {
    "devices": ("", lambda client: client.devices()),
    "drain": ("a --reason fan", lambda client: client.drain("a", "fan")),
    "resume": ("a", lambda client: client.resume("a")),
    "release": ("a", lambda client: client.release("a")),
    "env list": ("--on a", lambda client: client.env_list("a")),
    "keys": ("", lambda client: client.keys()),
    "power-cycle": ("a", lambda client: client.power_cycle("a")),
    "revoke": ("a", lambda client: client.revoke("a")),
}
# Each call of these gives other values, so only the keys and types can be equal.
NEW_EACH_TIME = {
    "reserve": ("a --for 1h", lambda client: client.reserve("a", 3600)),
    "invite": ("--role viewer", lambda client: client.invite("viewer")),
    "doctor": ("--on a", lambda client: client.doctor("a")),
    "ceilings": (
        "--on a --set timing.duration=1ms",
        lambda client: client.ceilings({"on": "a", "timing.duration": "1ms"}),
    ),
    "env create": ("one tiny --on a", lambda client: client.env_create("two", "tiny", on="a")),
    "env remove": ("one --on a", lambda client: client.env_remove("two", on="a")),
    "store backup": ("copy", lambda client: client.store_backup("copy")),
}


def run_json(command, arguments, **variables):
    process = start(*command.split(), *arguments, "--json", **variables)
    stdout, stderr = process.communicate(timeout=180)
    assert "Traceback" not in stderr
    return strict_json(stdout), process.returncode


def outcome(result):
    assert len(repr(result)) < 200 or isinstance(result, list)
    assert result._repr_html_().startswith(("<table", "<code"))
    assert result.to_pandas().ndim == 2
    assert result.ok == (result.exit_status == 0)
    return result.to_dict(), result.exit_status


def shape_of(value):
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(shape_of, value))
    return "text" if isinstance(value, str | None) else "number"


def test_no_command_is_left_out():
    commands = typer.main.get_command(make_app()).commands
    groups = {"store", "env"}
    names = {*commands, *(f"{group} {name}" for group in groups for name in commands[group].commands)} - groups
    without_json = {"serve", "dashboard", "schema"}
    assert names - without_json == {*ON_STORED_JOBS, *MEASURING, *ON_A_FLEET, *NEW_EACH_TIME, "login"}
    methods = {
        name.replace(" ", "_").replace("-", "_").replace("import", "import_results") for name in names - without_json
    }
    assert methods <= set(vars(benchfleet.Client))


def test_commands_on_stored_jobs(client):
    client.pin(client.run(models.dense("old.onnx"), EVERYTHING), "old")
    client.pin(client.run(models.dense("new.onnx", seed=1), EVERYTHING), "new")
    client.pin(client.run(models.swelling(), QUICK), "broken")
    for command, (arguments, call) in ON_STORED_JOBS.items():
        assert run_json(command, arguments.split()) == outcome(call(client)), command
    for command, call in ("run", client.dry_run), ("compare", client.dry_run_comparison):
        sides = ["old.onnx", "new.onnx"] if command == "compare" else ["old.onnx"]
        printed, returned = run_json(command, [*sides, "--dry-run"])[0], outcome(call(*sides))[0]
        for plan in printed, returned:  # a coin orders each pair
            plan["runs"].sort(key=str)
        assert printed == returned


def test_commands_that_measure(client):
    gpus.configure(gpus.simulated())
    models.dense("old.onnx")
    models.dense("new.onnx", seed=1)
    for command, (arguments, call) in MEASURING.items():
        printed = run_json(command, arguments.split())
        again = {"explain": "explain", "bisect": "show", "reduce": "show"}.get(command, "watch")
        assert printed == outcome(getattr(client, again)("last")), command
        returned = call(client)
        status = 0 if again == "show" else returned.exit_status
        assert cli_json(again, returned.id, status=status) == outcome(returned)[0], command
        assert returned.to_dict().keys() == printed[0].keys(), command


def test_commands_on_a_fleet(lab):
    admin = lab.serve(settings='power.a = ["true"]')
    (index := Index("index")).add("tiny", "1")
    lab.agent("a", config='allow_packages = ["tiny"]', **index.variables)
    for command, (arguments, call) in NEW_EACH_TIME.items():
        assert shape_of(run_json(command, arguments.split())) == shape_of(outcome(call(admin))), command
    with benchfleet.connect("ada") as ada:
        joined = ada.login(admin.invite("viewer").token, name="ada")
        assert ada.devices()[0].name == "a/cpu"
    printed = run_json("login", [admin.invite("viewer").token, "--name", "bo"], BENCHFLEET_HOME="bo")
    assert printed == ({**joined.to_dict(), "name": "bo"}, joined.exit_status)

    admin.release("a")
    until(lambda: lab.state("a") == "idle")
    for command, (arguments, call) in ON_A_FLEET.items():
        printed, returned = run_json(command, arguments.split()), outcome(call(admin))
        for device in (
            [*printed[0], *returned[0]] if command not in ("env list", "keys", "power-cycle", "revoke") else []
        ):
            device.pop("clock_offset_s")  # which each heartbeat renews
        assert printed == returned, command

"""Each limit, from just under and from just past, in a child whose memory and time are capped."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import models
from benchfleet.engines.sources import files_in
from helpers import BIN, raises

MIB, GIB = 1 << 20, 1 << 30


def capped(*command, status=0, memory=GIB, cpu_s=20):
    """Runs a command and returns what it printed. The caps hold for each of its children too."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))

    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # or a buffer for each core counts against the cap
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200, preexec_fn=cap, env=environment)
    printed = ended.stdout + ended.stderr
    assert ended.returncode == status, printed[-2000:]
    assert "Traceback" not in printed, printed[-2000:]
    assert "a bug" not in printed, printed[-2000:]
    return printed


def cli(*arguments, **caps):
    return capped(BIN / "benchfleet", *arguments, **caps)


def python(code, **caps):
    return capped(sys.executable, "-c", code, **caps)


def configure(home, name, text):
    home.mkdir(exist_ok=True)
    (home / name).write_text(text)


def program(home, code, agent="", **options):
    configure(home, "agent.toml", f'{agent}\nprograms.python = "{sys.executable}"')
    options = {"program": "python", "args": ["-c", code], **options}
    lines = "".join(f"options.{key} = {json.dumps(value)}\n" for key, value in options.items())
    Path("spec.toml").write_text(f'engine = "command"\n{lines}')
    return "spec.toml"


def spec_of(size):
    """Writes a spec of this size. It is all keys, which cost more to parse than a comment."""
    text = f'model = "{models.relu()}"\n[tags]\n' + "".join(f"t{number:06}=1\n" for number in range(size // 10 - 4))
    Path("spec.toml").write_text(text.ljust(size))
    return "spec.toml"


@pytest.mark.extended
def test_a_spec_past_its_limit():
    assert "spec.toml: larger than the limit of 1 MiB" in cli("run", spec_of(MIB + 1), status=2)


@pytest.mark.extended
def test_a_spec_at_its_limit():
    assert len(json.loads(cli("run", spec_of(MIB), "--dim", "batch=1", "--dry-run", "--json"))["runs"]) == 1


@pytest.mark.extended
def test_runs_in_a_job():
    dry_run = "run", models.relu(), "--dry-run", "--json", "--repeats"
    assert len(json.loads(cli(*dry_run, "100000"))["runs"]) == 100_000
    assert "limit of 100,000 runs" in cli(*dry_run, "100001", status=2)
    seeds, batches = (",".join(map(str, range(1, count + 1))) for count in (9091, 11))
    sweeps = "--sweep", f"seed={seeds}", "--sweep", f"dims.batch={batches}"
    assert "100,001 points are past the limit of 100,000 runs" in cli(*dry_run, "1", *sweeps, status=2)


ASK = """
import benchfleet
from benchfleet.transport.connection import Need
from benchfleet_protocol import messages, requests
from benchfleet_protocol.errors import BenchfleetError

with benchfleet.connect() as client:
    for past in 0, 1:
        try:
            print({})
        except BenchfleetError as error:
            print(error)
"""


def test_a_models_folder():
    Path("model").mkdir()
    for number in range(2000):
        Path("model", str(number)).touch()
    assert len(files_in(Path("model"))) == 2000
    Path("model/more").touch()
    with raises("too_large"):
        files_in(Path("model"))


def test_a_control_message():
    overhead = "len(messages.encode(requests.ListJobs(1, 'a' * 70_000))) - 70_000"
    printed = python(
        ASK.format(f"client._connection.call(requests.ListJobs(1, 'a' * ({MIB} + past - ({overhead}))), Need.CONTROL)")
    )
    assert printed.splitlines() == ["[]", "a ListJobs message is past the limit of 1 MiB"]


@pytest.mark.extended
def test_a_blob_is_refused_by_its_declared_size(own_home):
    Path("huge").touch()
    os.truncate("huge", 1024 * GIB)  # which would take far past the cap to hash
    assert "past the coordinator's blob_gib of 64" in " ".join(
        cli("run", program(own_home, "", files="huge"), status=2).split()
    )
    commit = f"messages.CommitUpload('blob', 'a' * 64, {64 * GIB} + past, 'a' * 64)"
    ask = f"client._connection._persist(Need.MEASURE, lambda link: link.call({commit}, messages.UploadAck).offset)"
    printed = python(ASK.format(ask))
    at_the_limit, past_it = printed.splitlines()
    assert at_the_limit == "0" or "needs 65,536.0 MiB more" in at_the_limit  # only a smaller disk may refuse it
    assert past_it == "a blob of 68,719,476,737 bytes is past the coordinator's blob_gib of 64"


@pytest.mark.extended
def test_a_blob_with_the_limit_lowered(own_home):
    configure(own_home, "coordinator.toml", "blob_gib = 0.0625")
    spec = program(own_home, "import os; assert os.path.getsize('big') == 64 << 20", files="big")
    Path("big").touch()
    os.truncate("big", 64 * MIB)
    cli("run", spec)
    os.truncate("big", 64 * MIB + 1)
    assert "67,108,865 bytes is past the coordinator's blob_gib of 0.0625" in cli("run", spec, status=2)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("coordinator", "agent", "refusal"),
    [
        ("journal_gib = 0.0625", "", "past the coordinator's journal_gib of 0.0625"),
        ("", 'spool_size = "64MiB"', "past the agent's spool_size of 64.0 MiB"),
    ],
)
def test_a_journal_with_the_limit_lowered(own_home, coordinator, agent, refusal):
    def writing(size):
        return program(own_home, f"open('out', 'wb').truncate({size})", agent, outputs="out")

    configure(own_home, "coordinator.toml", coordinator)
    cli("run", writing(64 * MIB - 65536))  # the journal has its records' headers too
    assert refusal in " ".join(cli("run", writing(64 * MIB), status=1).split())


@pytest.mark.extended
def test_the_kept_output_of_a_runner(own_home):
    def printing(size):
        return program(
            own_home, f"import sys; sys.stdout.write(('a' * 63 + chr(10)) * {16 * MIB // 64} + 'b' * {size})"
        )

    cli("run", printing(0))
    assert cli("logs", "last").count("a" * 63) == 16 * MIB // 64
    assert "output_size" in cli("run", printing(1), status=1)
    assert "[1 bytes past the agent's output_size were cut" in cli("logs", "last")


@pytest.mark.parametrize("command", ["import", pytest.param("graph", marks=pytest.mark.extended)])
def test_an_imported_file_past_its_limit(command):
    Path("big.json").touch()
    os.truncate("big.json", GIB + 1)
    assert "big.json is past the limit of 1 GiB" in cli(command, "big.json", status=2, memory=GIB // 2)


@pytest.mark.extended
def test_an_imported_file_at_its_limit_and_a_stream_past_it():
    Path("big").touch()
    os.truncate("big", GIB)
    read = "import pathlib; from benchfleet.formats import text; print(len(text.read(pathlib.Path('big'))))"
    assert int(python(read, memory=2 * GIB + 128 * MIB, cpu_s=60)) == GIB
    assert "past the limit of 1 GiB" in cli("import", "/dev/zero", status=2, memory=GIB + GIB // 2, cpu_s=60)


def chain(count):
    nodes = [models.node("Relu", [f"t{at}"], [f"t{at + 1}"]) for at in range(count)]
    return models.save(models.graph(nodes, [models.port("t0", shape=[4])], [models.port(f"t{count}", shape=[4])]))


@pytest.mark.extended
def test_a_graph():
    assert "200,001 ops, and the limit is 200,000" in cli("graph", chain(200_001), status=2)
    assert "200000 ops" in cli("graph", chain(200_000), "--estimate", memory=GIB + GIB // 2, cpu_s=90).replace(",", "")

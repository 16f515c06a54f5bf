"""What deploy/ holds, and what the daemons do for it: tokens, readiness, the watchdog, and leaving when idle."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import benchfleet
import models
from helpers import BIN, QUICK, ROOT, cli, log_events, needed, runner_pid, until
from lab import Daemon

DEPLOY = ROOT / "deploy"
WATCHED = {"WATCHDOG_USEC": "200000"}


def call(*command, status=0, **options):
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    assert done.returncode == status, done.stdout.decode()
    return done.stdout.decode()


def need(what, present):
    if not present:
        (pytest.fail if os.environ.get("BENCHFLEET_REQUIRE_ALL") else pytest.skip)(f"this needs {what}")


def need_root():
    only_user = Path("/proc/self/uid_map").read_text().split()[2] == "1"
    need("root, and not only that of a user namespace", os.geteuid() == 0 and not only_user)


def spying(report="env", hold=False):
    """agent.toml for an environment whose runners add to the file `variables`, and with `hold` then stop."""
    spy = Path("spy").absolute()
    stop = '[ "$2" != run ] || kill -STOP $$' if hold else ""
    spy.write_text(f'#!/bin/sh\n{report} >> {spy.with_name("variables")}\n{stop}\nexec {sys.executable} "$@"\n')
    spy.chmod(0o755)
    return f'[environments.default]\npython = "{spy}"\nenv = {{ CUDA_VISIBLE_DEVICES = "0,1,2" }}\n'


def agent_with(lab, name, *flags, config="", **variables):
    """One that is given no --join."""
    agent = Daemon(lab.folder / name, [BIN / "benchfleet-agent", "--name", name, *flags], **variables)
    (agent.home / "agent.toml").write_text(config)
    lab.daemons.append(agent)
    return agent


def names(admin):
    return [device.name for device in admin.devices()]


class Systemd(socket.socket):
    """The listening end of NOTIFY_SOCKET."""

    def __init__(self, address):
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.bind(address.replace("@", "\0"))
        self.settimeout(60)
        self.variables = {"NOTIFY_SOCKET": address, **WATCHED}

    def next(self):
        return self.recv(4096).decode()

    def forget(self):
        while select.select([self], [], [], 0)[0]:
            self.next()

    def is_fed(self):
        """Eight more times, and sooner than eight heartbeats or pauses between connections could explain."""
        self.forget()
        started = time.monotonic()
        return [self.next() for _ in range(8)] == ["WATCHDOG=1"] * 8 and time.monotonic() - started < 2.5


@pytest.mark.extended
def test_a_stored_token_enrols_once_and_reaches_no_log_or_runner(lab):
    admin = lab.serve()
    tokens = [lab.invite("agent"), lab.invite("agent"), lab.invite("agent")]
    Path("token").write_text(tokens[0] + "\r\n", encoding="utf-16")
    by_file = agent_with(lab, "by-file", "--token-file", "token").start()
    by_variable = agent_with(lab, "by-variable", config=spying(), BENCHFLEET_INVITATION=tokens[1]).start("connected")
    assert admin.run(models.relu(), {**QUICK, "on": "by-variable"}).state == "succeeded"
    until(lambda: by_file.events("connected"))

    # A secret that was renewed, or a file that was deleted, is nothing to an agent that has its key.
    by_variable.variables["BENCHFLEET_INVITATION"] = tokens[2]
    Path("token").unlink()
    for agent in by_file, by_variable:
        agent.stop()
        agent.start()
    for agent in by_file, by_variable:
        until(lambda: agent.events("connected")[1:])  # noqa: B023
        assert len(agent.events("enrolled")) == 1
    assert "ORT_DISABLE_TELEMETRY=1" in Path("variables").read_text()
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    assert [path for path in files for token in tokens if token.encode() in path.read_bytes()] == []


@pytest.mark.extended
def test_login_takes_a_stored_token_and_a_misplaced_one_is_not_repeated(lab):
    lab.serve()
    Path("token").write_text(lab.invite("viewer") + "\n")
    assert "as ada," in cli("login", "--token-file", "token", "--name", "ada", BENCHFLEET_HOME="ada").stdout
    token = lab.invite("viewer")
    assert "as bob," in cli("login", "--name", "bob", BENCHFLEET_HOME="bob", BENCHFLEET_INVITATION=token).stdout
    assert "BENCHFLEET_INVITATION" in cli("login", status=2).stderr
    for flags, complaint in (["--token-file", token], "not the token itself"), ([token], "unrecognized"):
        said = call(BIN / "benchfleet-agent", "--home", "agent", *flags, status=2)
        assert complaint in said and token[4:40] not in said


@pytest.mark.extended
def test_both_daemons_say_when_they_are_ready_and_feed_the_watchdog(lab, monkeypatch):
    with Systemd(f"@benchfleet-test-{os.getpid()}") as of_server, Systemd("notify") as of_agent:
        with monkeypatch.context() as patch:
            for name, value in of_server.variables.items():
                patch.setenv(name, value)
            admin = lab.serve()
        assert of_server.next() == "READY=1" and of_server.is_fed()

        relay = lab.relay()
        agent = lab.agent("one", config=spying(hold=True), relay=relay, ready=None, **of_agent.variables)
        assert of_agent.next() == "EXTEND_TIMEOUT_USEC=260000000"  # for the probe
        assert of_agent.next() == "READY=1" and Path("variables").exists()
        until(lambda: agent.events("connected"))
        admin.submit(models.relu(), {**QUICK, "on": "all"})
        agent.held_runner()
        assert of_agent.is_fed(), "during a long run"
        assert not re.search("NOTIFY_SOCKET|WATCHDOG", Path("variables").read_text())

        relay.cut()
        until(lambda: agent.events("not connected; trying again"))
        assert of_agent.is_fed(), "between tries"

        agent.kill()
        of_agent.forget()
        relay.mend()
        relay.stall()
        agent.start()
        assert [of_agent.next() for _ in range(2)][1] == "READY=1" and of_agent.is_fed(), "while a handshake hangs"

        of_server.forget()
        lab.server.stop()
        while of_server.next() != "STOPPING=1":
            pass


@pytest.mark.extended
def test_an_idle_agent_leaves_the_fleet_but_not_before_its_result_is_delivered(lab):
    admin, relay = lab.serve(), lab.relay()
    lent = lab.agent("lent", config=spying(hold=True), relay=relay, CUDA_VISIBLE_DEVICES="1")
    lent.stop()  # so that its run is queued before its idle time begins
    job = admin.submit(models.relu(), {**QUICK, "on": "all"})
    Path("variables").unlink()
    lent.command += ["--leave-when-idle", "1s"]
    runner = lent.start().held_runner()
    relay.cut()
    os.kill(runner, signal.SIGCONT)
    until(lambda: lent.events("attempt ended"))
    with pytest.raises(subprocess.TimeoutExpired):
        lent.process.wait(1.3)

    relay.mend()
    assert lent.process.wait(60) == 0 and lent.events("idle; leaving")
    assert admin.job(job).state == "succeeded"
    assert set(re.findall("CUDA_VISIBLE_DEVICES=(.*)", Path("variables").read_text())) == {"1"}
    with pytest.raises(benchfleet.LabError, match="no agent has joined"):  # at once: it is not waited for
        admin.submit(models.relu(), {**QUICK, "on": "all"})
    lab.assert_sound()


@pytest.mark.extended
def test_a_lent_agent_that_is_killed_is_forgotten_and_may_still_deliver(lab):
    admin = lab.serve(lease="2s")
    lab.agent("stays")
    lent = lab.agent("lent", "--leave-when-idle", "1h", holds=[1])
    job = admin.submit(models.relu(), {**QUICK, "on": "lent"})
    lent.held_runner()
    lent.kill()
    until(lambda: lab.server.events("attempt lost"))
    assert [run.device for run in admin.run(models.relu(), {**QUICK, "on": "all"}).runs] == ["stays/cpu"]
    lent.start("connected")
    until(lambda: admin.job(job).state == "succeeded")
    lab.assert_sound()


@pytest.mark.extended
@pytest.mark.parametrize(
    "unit, drop_in, exposure",
    [("benchfleet", None, 20), ("benchfleet-agent", None, 30), ("benchfleet-agent", "tidl", 70)],
)
def test_systemd_accepts_the_units_and_finds_them_confined(unit, drop_in, exposure):
    need("systemd", shutil.which("systemd-analyze"))
    path = Path(f"{unit}.service").absolute()
    path.write_text((DEPLOY / "systemd" / path.name).read_text().replace(f"/opt/{unit}/bin", str(BIN)))
    if drop_in:
        Path(f"{path}.d").mkdir()
        shutil.copy(DEPLOY / "systemd" / f"{drop_in}.conf", f"{path}.d")
    assert call("systemd-analyze", "verify", path) == ""  # an unknown key is only a warning
    report = call("systemd-analyze", "security", "--offline=true", f"--threshold={exposure}", path)
    assert ("runs as root" in report) == bool(drop_in)
    assert ("has no device ACL" in report) == (unit == "benchfleet-agent")  # with one, GPUs would be out of reach


def deploy_tool(name):
    return Path(needed("BENCHFLEET_DEPLOY_TOOLS"), "bin", name)


@pytest.mark.extended
def test_the_manifests_meet_the_kubernetes_schema():
    validate = deploy_tool("kubernetes-validate"), "--strict", "--kubernetes-version", "1.33"
    said = call(*validate, *(DEPLOY / "kubernetes").glob("*.yaml"))
    assert sorted(re.findall(r"INFO .* for resource (\w+)/", said)) == ["daemonset", "service", "statefulset"]
    Path("wrong.yaml").write_text((DEPLOY / "kubernetes/agent.yaml").read_text().replace("hostPath", "hostpath"))
    assert "hostpath" in call(*validate, "wrong.yaml", status=1)


@pytest.mark.extended
def test_the_daemon_set_starts_an_agent_whose_key_is_on_the_node(lab):
    to_json = "import json, sys, yaml; print(json.dumps(yaml.safe_load(open(sys.argv[1]))))"
    pod = json.loads(call(deploy_tool("python"), "-c", to_json, DEPLOY / "kubernetes/agent.yaml"))
    pod = pod["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    image = (DEPLOY / "containers/agent.Containerfile").read_text()
    on_node = {volume["name"] for volume in pod["volumes"] if "hostPath" in volume}
    kept = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in on_node}
    assert kept == {re.search(r"BENCHFLEET_HOME=(\S+)", image)[1], "/run/lock"}
    assert container["image"] == f"benchfleet-agent:{benchfleet.__version__}"

    admin = lab.serve()
    (secret,) = [each["name"] for each in container["env"] if "secretKeyRef" in each.get("valueFrom", {})]
    flags = [each.replace("$(NODE)", "gpu-1.example.org") for each in container["args"]]
    agent_with(lab, "pod", *flags, **{secret: lab.invite("agent")}).start("connected")
    assert names(admin) == ["gpu-1.example.org/cpu"]


# A host to install on: this one, but with private copies of the folders that the role writes to. It lasts until its
# input closes, and the kernel then ends every process in it.
SCRATCH_HOST = """
for folder in /etc /opt /var/lib /var/log; do
  mkdir -p "layers$folder/upper" "layers$folder/work"
  mount -t overlay overlay -o "lowerdir=$folder,upperdir=layers$folder/upper,workdir=layers$folder/work" "$folder"
done
mount -t tmpfs tmpfs /run
mkdir -m 1777 /run/lock
mkdir -p /etc/systemd/system
echo
exec cat
"""


@pytest.fixture
def scratch_host():
    """The words that put a command on it."""
    need_root()
    command = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", SCRATCH_HOST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert host.stdout.readline()
        spaces = f"/proc/{host.pid}/ns"
        yield ["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children", f"--wdns={Path.cwd()}"]


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_the_ansible_role_installs_enrols_and_upgrades(lab, scratch_host):
    playbook = deploy_tool("ansible-playbook")
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT / "agent")
    (wheel,) = Path.cwd().glob("*.whl")
    Path("bin").mkdir()
    shutil.copy(ROOT / "tests/standins/systemctl", "bin")
    Path("inventory").write_text("[benchfleet_agents]\nhost-1 ansible_connection=local ansible_become=false\n")
    admin = lab.serve()
    token = lab.invite("agent")

    def play(status=0, invitation="", **more):
        settings = {"wheel": str(wheel), "packages": [], "config": '[programs]\nid = "id"', **more}
        settings = {f"benchfleet_agent_{key}": value for key, value in settings.items()}
        settings["ansible_python_interpreter"] = "/usr/bin/python3"
        variables = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "BENCHFLEET_INVITATION": invitation}
        variables |= {"ANSIBLE_HOME": str(Path("ansible").absolute()), "ANSIBLE_GATHERING": "explicit"}
        variables |= {"ANSIBLE_REMOTE_TMP": "/run/ansible", "ANSIBLE_PIPELINING": "1", "LC_ALL": "C.UTF-8"}
        command = (
            playbook,
            "-vvv",
            "--diff",
            "-i",
            "inventory",
            "-e",
            json.dumps(settings),
            DEPLOY / "ansible/agents.yml",
        )
        said = call(*scratch_host, *command, status=status, env=os.environ | variables)
        assert token[4:40] not in said
        return said

    def events(name):
        Path("agent.log").write_text(log := call(*scratch_host, "cat", "/run/standin-systemctl/log"))
        assert token[4:40] not in log
        return log_events("agent.log", name)

    def user_of_runs():
        until(lambda: lab.state("host-1") == "idle")
        Path("id.toml").write_text('engine = "command"\non = "host-1"\n[options]\nprogram = "id"\nargs = ["-un"]')
        (run,) = admin.run("id.toml").runs
        assert run.state == "succeeded", run.error
        return cli("logs", run.id, BENCHFLEET_HOME=lab.server.home).stdout.split()[-1]

    assert "This host has not joined" in play(status=2)
    call(*scratch_host, "groupadd", "--force", "render")  # which owns a Jetson's /dev/dri/renderD128
    play(invitation=token)
    assert {"video", "render"} <= set(call(*scratch_host, "id", "-Gn", "benchfleet-agent").split())
    until(lambda: events("connected"))
    assert user_of_runs() == "benchfleet-agent"
    call(*scratch_host, "grep", "-r", token, "/var/lib/benchfleet-agent", "/etc/systemd", status=1)
    assert " changed=0 " in play(invitation=token) and len(events("started")) == 1

    # A new build of the same version, for a host that turns out to need root.
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("benchfleet_agent/novelty.py", "")
    play(tidl=True)
    call(*scratch_host, "/opt/benchfleet-agent/bin/python", "-c", "import benchfleet_agent.novelty")
    until(lambda: events("connected")[1:])
    assert user_of_runs() == "root" and len(events("enrolled")) == 1 and names(admin) == ["host-1/cpu"]


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
PluginDir={root}/usr/lib/{libraries}/slurm-wlm
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=bench Nodes=node1 Default=YES
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """One node with two CPUs and two GPUs that are mere files. It confines no job, so the script has to."""
    root, folder = Path(needed("BENCHFLEET_SLURM")), tmp_path / "slurm"
    need_root()
    (plugins,) = root.glob("usr/lib/*/slurm-wlm")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    for name in "state", "spool", "tmp", "bin":
        (folder / name).mkdir(parents=True)
    for program in root.glob("usr/*bin/*"):  # Debian adds a suffix, and Slurm's daemons go by their names
        (folder / "bin" / program.name.removesuffix("-wlm")).symlink_to(program)
    (folder / "slurm.conf").write_text(
        SLURM_CONF.format(root=root, libraries=plugins.parent.name, folder=folder, ports=ports)
    )
    for number in range(2):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{plugins}:{plugins.parent}")
    monkeypatch.setenv("PATH", f"{folder}/bin:{BIN}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    # Slurm listens on the address of the host's name.
    daemons = """
        hostname localhost
        munged --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" \
          --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed" --log-file "$PWD/munge.log"
        slurmctld -D -L slurmctld.log &
        slurmd -D -L slurmd.log -N node1 -d "$PWD/bin/slurmstepd" &
        exec cat
    """
    command = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", daemons]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=folder):
        until(lambda: subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True).stdout == b"idle\n")
        listening = re.findall(r"(\w+):(\w+) 0+:0000 0A", Path("/proc/net/tcp").read_text())
        assert [address for address, port in listening if int(port, 16) in ports] == ["0100007F"] * 2
        yield folder


def sbatch(lab, *options, flags=(), relay=None):
    """Waits until the job's agent is connected. Returns the job's id and its output's file."""
    Path(token := f"token-{len(list(Path().glob('token-*')))}").write_text(lab.invite("agent", relay))
    script = DEPLOY / "slurm/agent.sbatch"
    job = call("sbatch", "--parsable", "--cpus-per-task=1", *options, script, "--token-file", token, *flags).strip()
    until(lambda: log_events(f"slurm-{job}.out", "connected"))
    return job, Path(f"slurm-{job}.out")


def slurm_end(job):
    return until(lambda: re.findall(r"JobState=(COMPLETED|CANCELLED|FAILED)", call("scontrol", "show", "job", job)))[0]


@pytest.mark.extended
def test_two_slurm_jobs_share_a_node_keep_to_their_own_and_leave_when_idle(lab, slurm, monkeypatch):
    admin = lab.serve()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")  # the submitter's, which Slurm passes on
    report = 'echo "$SLURM_JOB_ID [$CUDA_VISIBLE_DEVICES] $(taskset -cp $$ | cut -d: -f2)"'
    Path("agent.toml").write_text(spying(report))
    first, _ = sbatch(lab, "--gpus=1", flags=["--leave-when-idle", "12s"])
    second, _ = sbatch(lab, flags=["--leave-when-idle", "12s"])

    runs = admin.run(models.relu(), {**QUICK, "on": "slurm_partition=bench"}).runs
    assert [(run.device, run.state, run.conditions["cores"]) for run in runs] == [
        (f"node1-{job}/cpu", "succeeded", "1") for job in (first, second)
    ]
    seen = sorted({tuple(line.split()) for line in Path("variables").read_text().splitlines()})
    assert [(job, gpus) for job, gpus, _ in seen] == [(first, "[0]"), (second, "[]")]
    assert sorted(cpus for _, _, cpus in seen) == ["0", "1"]
    assert (slurm_end(first), slurm_end(second)) == ("COMPLETED", "COMPLETED")
    assert list((slurm / "tmp").glob("benchfleet-node1*")) == []
    lab.agent("stays")
    assert names(admin) == ["stays/cpu"]


@pytest.mark.extended
def test_a_runner_that_is_told_to_end_before_its_agent_does_not_fail_the_job(lab):
    admin = lab.serve()
    agent = lab.agent("one", holds=[1])
    job = admin.submit(models.relu(), {**QUICK, "on": "all"})
    runner = agent.held_runner()
    for number in signal.SIGTERM, signal.SIGCONT:
        os.kill(runner, number)
    until(lambda: admin.job(job).state not in ("queued", "running"))
    assert [(run.state, run.attempts) for run in admin.job(job).runs] == [("succeeded", 2)]


@pytest.mark.extended
def test_a_cancelled_slurm_job_keeps_what_it_could_not_deliver(lab, slurm):
    admin, relay = lab.serve(), lab.relay()
    job, log = sbatch(lab, relay=relay)
    measured = admin.submit(models.relu(), {**QUICK, "on": "all", "timing.duration": "1h", "timing.timeout": "2h"})
    runner_pid(log)
    relay.cut()
    call("scancel", job)
    assert slurm_end(job) == "CANCELLED" and "A result is not delivered yet" in log.read_text()

    relay.mend()
    kept = agent_with(lab, f"benchfleet-node1-{job}").start()
    until(lambda: lab.server.events("attempt retried"))  # and not failed: the job is not to blame
    admin.cancel(measured)
    kept.stop()
    lab.assert_sound()

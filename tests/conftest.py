import contextlib
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.pop("BENCHFLEET_LOGIN", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def quick_embedded_daemons(tmp_path_factory):
    """Saves a third of the time of the tests that measure in this process. Commands and daemons are not affected.

    The worker is a fork, as a command's is, and this Python is probed once instead of once for each home.
    """
    from benchfleet.engines import registry
    from benchfleet.server.ingest import fork, worker, worker_process
    from benchfleet_agent import config, inventory, probe

    for name in registry.BUILT_IN:  # so that a fork imports nothing, which another thread may be importing
        registry.built_in(name)
    shared = tmp_path_factory.mktemp("probe") / "probe.json"

    def cached_probe(environment, path, timeout_s):
        is_plain = environment == config.Environment(sys.executable) and not os.environ.get("PYTHONPATH")
        return probe.cached_probe(environment, shared if is_plain else path, timeout_s)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(worker_process, "_spawn", lambda: fork.Fork(worker.main))
        patches.setattr(inventory, "cached_probe", cached_probe)
        yield


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Each test has a folder, a home and a host lock of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BENCHFLEET_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path / "home"


@pytest.fixture
def client():
    import benchfleet

    with benchfleet.connect() as connected:
        yield connected


@pytest.fixture
def lab(tmp_path):
    from lab import Lab

    with Lab(tmp_path) as made:
        yield made


@pytest.fixture
def samples():
    from helpers import needed

    return Path(needed("BENCHFLEET_SAMPLES"))


@pytest.fixture
def small_disk():
    """Mounts a disk of so many MiB at a folder. Ask for it before `lab`, so that it outlasts the daemons."""
    import disks
    from helpers import needed

    needed("BENCHFLEET_MAY_MOUNT")
    with contextlib.ExitStack() as mounts:
        yield lambda folder, mebibytes: mounts.enter_context(disks.small(folder, mebibytes))

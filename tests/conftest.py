import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.pop("BENCHFLEET_LOGIN", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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

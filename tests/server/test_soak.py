"""A short, seeded run of `make soak`."""

import subprocess
import sys

import pytest

from helpers import ROOT, needed


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_short_soak():
    needed("BENCHFLEET_MAY_MOUNT")
    done = subprocess.run([sys.executable, ROOT / "tests/soak.py", "64", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "delete_index" in done.stdout
    assert "kill_worker" in done.stdout

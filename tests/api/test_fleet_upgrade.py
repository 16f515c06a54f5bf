"""`outliers`, `history` and `compare` of stored jobs, over the upgrade of a fleet of boards with exact times."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import boards
from benchfleet import BadInput
from benchfleet.report.comparisons import comparison_view
from benchfleet.report.history import history_view
from benchfleet.report.outliers import outliers_view
from benchfleet.report.text import render
from helpers import raises
from lab import Lab

pytestmark = pytest.mark.extended


def config(name, slowdown, version="01.05.01"):
    return boards.am57x(alternate=slowdown, version=version, heap=Path(f"{name}.heap").absolute())


def upgrade(agent, *settings):
    agent.kill()
    (agent.home / "agent.toml").write_text(config(agent.home.name, *settings))
    agent.start("connected")


def measure(admin, commit, **values):
    usual = {"on": "all", "name": "net", "tags.commit": commit, "timing.warmup": "0", "timing.iterations": 4}
    job = admin.run(boards.model(), usual | values)
    assert job.ok
    return job.id


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The jobs of four boards. b1 and then b2 get a 30% slower engine, and at last c1 and c2 drift by 10%."""
    folder = tmp_path_factory.mktemp("fleet")
    with pytest.MonkeyPatch.context() as patch, Lab(folder) as lab:
        patch.chdir(folder)
        admin = lab.serve()
        b1, b2, c1, c2 = (lab.agent(name, config=config(name, 1)) for name in ("b1", "b2", "c1", "c2"))
        jobs = SimpleNamespace(admin=admin, first=measure(admin, "a"), before=measure(admin, "b", repeats=3))
        upgrade(b1, 1.3, "01.06.00")
        jobs.one_upgraded = measure(admin, "c")
        Path("net.bin").unlink()  # the coordinator has it
        jobs.confirmation = admin.outliers(jobs.one_upgraded, confirm=True)
        upgrade(b2, 1.3, "01.06.00")
        upgrade(c1, 1.1)
        upgrade(c2, 1.1)
        jobs.after = measure(admin, "d", repeats=3)
        jobs.paced = measure(admin, "e", name="paced", timing={"idle": "1s"})
        yield jobs
        assert len(admin.jobs()) == 6  # only the confirmation made a job of its own


def test_like_boards_have_no_outlier(fleet):
    found = fleet.admin.outliers(fleet.before)
    assert (found.ok, found.outliers) == (True, [])
    assert "No outlier among 4 devices" in render(outliers_view(found))


def test_the_upgraded_board_is_a_suspect_and_its_version_is_named(fleet):
    found = fleet.admin.outliers(fleet.one_upgraded)
    (suspect,) = found.outliers
    assert (found.exit_status, suspect.device, suspect.confirmed) == (5, "b1/tidl", False)
    differences = found.to_dict()["outliers"][0]["differences"]
    assert differences == [{"key": "engine_version", "value": "01.06.00", "peers": "01.05.01"}]


def test_a_suspect_is_confirmed_without_the_models_files(fleet):
    (outlier,) = fleet.confirmation.outliers
    assert (fleet.confirmation.exit_status, outlier.device, outlier.confirmed) == (3, "b1/tidl", True)
    assert "confirmed  b1/tidl" in render(outliers_view(fleet.confirmation))


def test_a_group_of_one_is_not_judged(fleet):
    found = fleet.admin.outliers(fleet.one_upgraded, group_by="engine_version")
    assert found.exit_status == 5
    assert "too small to judge" in render(outliers_view(found))


def test_every_board_is_slower_and_the_upgraded_ones_are_named(fleet):
    found = fleet.admin.compare(fleet.before, fleet.after)
    assert (found.exit_status, [cell.verdict for cell in found.cells]) == (3, ["slower"] * 4)
    shown = render(comparison_view(found))
    assert re.match(r"what differs.*\nengine_version +01.05.01 +01.06.00 +b[12]/tidl, b", shown)
    assert shown.count("%): slower") == 4


def test_controls_take_the_drift_out(fleet):
    found = fleet.admin.compare(fleet.before, fleet.after, controls="c*")
    (cell,) = found.cells
    assert (found.exit_status, cell.device, cell.ratio) == (3, "b1/tidl, b2/tidl", pytest.approx(131 / 111))


def test_not_every_board_can_be_a_control(fleet):
    with raises("invalid_value", BadInput) as caught:
        fleet.admin.compare(fleet.before, fleet.after, controls="all")
    caught.match("`controls`.*every device")


def test_one_launch_is_no_evidence_even_to_let_off(fleet):
    found = fleet.admin.compare(fleet.first, fleet.after)
    assert (found.exit_status, [cell.needed for cell in found.cells]) == (5, [5] * 4)
    assert fleet.admin.compare(fleet.first, fleet.before, inconclusive="pass").exit_status == 5


def test_a_paced_job_is_compared_only_on_request(fleet):
    with raises("not_comparable", BadInput) as caught:
        fleet.admin.compare(fleet.after, fleet.paced)
    caught.match("`allow_unlike=True`")
    assert fleet.admin.compare(fleet.after, fleet.paced, allow_unlike=True).exit_status == 5


def test_the_history_has_a_step_at_the_upgrade(fleet):
    found = fleet.admin.history("net")
    (series,) = found.series
    (step,) = series.steps
    assert (found.ok, len(series.entries), step.job, step.confirmed) == (True, 4, fleet.after, False)
    assert ("tags.commit", "c", "d") in [(change.key, change.a, change.b) for change in step.changes]
    assert "worse since" in render(history_view(found.series))


def test_a_misspelt_name_has_no_history(fleet):
    with raises("not_found", BadInput) as caught:
        fleet.admin.history("nett")
    caught.match("did you mean net")

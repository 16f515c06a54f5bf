"""A task's settings, between their types and the flat map on the wire."""

from pathlib import Path

import pytest

import boards
import models
from benchfleet.engines.sources import FileResolver
from benchfleet.journal import passes
from benchfleet.journal.readers import read_settings, settings_of
from benchfleet.journal.settings import AnalysisSettings, CollectSettings, TaskSettings, TimingSettings
from benchfleet.results import RunWarning
from benchfleet.spec import document
from benchfleet.spec.plan import make_plan
from benchfleet_protocol.journal import Journal, encode
from helpers import ROOT

PROGRAM = {"engine": "command", "options": {"program": "sleep"}}
CORE_KEYS = {"seed", "timing", "profile", "keep_inputs", "batch", "expect", "unstable_above", "warnings", "conditions"}


def planned(source, values=None):
    here = Path.cwd()
    return make_plan(document.read(source, values), FileResolver(here, here, here)).points[0].task.settings


def test_each_key_of_the_flat_map_has_its_field():
    wire = {
        "model": "m.onnx",
        "seed": 7,
        "timing": {"warmup_s": 0.2, "duration_s": 3.0, "iterations": 10, "idle_s": 0.0, "rate": 20, "deadline_s": 0.05},
        "profile": True,
        "keep_inputs": False,
        "batch": 4,
        "expect": [{"metric": "p99", "bound": "max", "limit": 33}],
        "unstable_above": 5.0,
        "warnings": [{"code": "dim_ignored", "message": "No effect."}],
        "conditions": {"seed": 7},
        "expected": {"y": [1.0]},
        "metrics": ["wall_s"],
        "lead": "wall_s",
    }
    settings = TaskSettings(
        seed=7,
        timing=TimingSettings(warmup_s=0.2, duration_s=3.0, iterations=10, idle_s=0.0, rate=20, deadline_s=0.05),
        collect=CollectSettings(profile=True, keep_inputs=False),
        analysis=AnalysisSettings(
            batch=4,
            budgets=[{"metric": "p99", "bound": "max", "limit": 33}],
            unstable_above=5.0,
            warnings=[RunWarning("dim_ignored", "No effect.")],
            conditions={"seed": 7},
            known_outputs={"y": [1.0]},
            metrics=["wall_s"],
            primary_metric="wall_s",
        ),
        engine={"model": "m.onnx"},
    )
    assert TaskSettings.from_wire(wire) == settings
    assert settings.to_wire() == wire


@pytest.mark.parametrize(
    ("source", "values", "more_keys"),
    [
        (models.relu, {"timing.rate": 30, "expect.p99.max": 33}, set()),
        (models.relu, {"engine": "tensorrt", "collect.profile": True}, set()),
        (boards.model, {}, set()),
        (lambda: PROGRAM, {}, {"lead", "metrics"}),
    ],
    ids=["onnxruntime", "tensorrt", "tidl", "command"],
)
def test_a_planned_task_survives_the_round_trip(source, values, more_keys):
    wire = planned(source(), values)
    settings = TaskSettings.from_wire(wire)
    assert settings.to_wire() == wire
    assert wire.keys() - settings.engine.keys() == CORE_KEYS | more_keys


def test_a_program_is_sent_a_timing_loop_of_zeros():
    assert planned(PROGRAM)["timing"] == {"warmup_s": 0, "duration_s": 0, "iterations": 0, "idle_s": 0}


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/released/*/journal")), ids=lambda path: path.parent.name)
def test_the_settings_of_a_released_journal_survive_the_round_trip(path):
    journal = Journal.open(path)
    assert read_settings(journal).to_wire() == settings_of(journal)


@pytest.mark.parametrize("header", [{}, {"imported": True, "task": {"engine": "tensorrt", "settings": {}}}])
def test_a_journal_without_settings_has_the_defaults(header):
    journal = Journal.open(encode({"kind": "attempt", **header}))
    assert read_settings(journal) == TaskSettings(0, TimingSettings(), CollectSettings(), AnalysisSettings(), {})
    assert passes.conditions(journal) == {}
    assert passes.warnings(journal) == []

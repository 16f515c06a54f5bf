"""Templates, and the parsers of what programs write."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import models
from benchfleet import BadInput, Metric
from benchfleet.formats import ck, importing, metric_search, templates
from benchfleet.formats.cntk import log, script
from benchfleet.formats.templates import Late
from helpers import QUICK, raises

SCRIPT = """\ufeffdeviceid=-1;DataDir\t=  "." # deviceId = 3\r
#minibatchSize = 1
shown = 5
train =
[
    Builder = { x = Dense {10, minibatchSize = 7} ; f(x) = { minibatchSize = 9 } }
    sgd = [minibatchSize=8:16;shown = 1]   # caf\udce9 {
    reader = { steps = ( { kind = "a;]" } :
                         { kind = "b#c" } ) }
]
Eval = { minibatchSize = 2 }"""
KNOWN = {"n": 4, "late": Late(), "index": Late(is_number=True), "odd": 'a"b\\c <&', "cash": "$x$"}


def edited(text, values):
    return templates.show(templates.edit_brainscript(text, values, KNOWN.__getitem__)[0])


@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("DeviceId", "{index}", "deviceid=-1;", "deviceid={index};"),
        ("datadir", "$Root$/{late}/a b", '"." #', '"$Root$/{late}/a b" #'),
        ("SGD.minibatchSize", "{n}", "=8:16;", "=4;"),
        ("Train.minibatchSize", [1, "2*3"], "=8:16;", "=1:2*3;"),
        ("Eval.minibatchSize", True, "= 2 }", "= true }"),
        ("steps.2.kind", "{{n}}", '"b#c"', '"{n}"'),
    ],
)
def test_brainscript_is_edited_by_key_and_every_other_byte_stays(key, value, old, new):
    assert edited(SCRIPT, {key: value}) == SCRIPT.replace(old, new) != SCRIPT


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"minibatchSize": 1}, "ambiguous; name one of: train.sgd.minibatchSize, Eval.minibatchSize"),
        ({"kind": 1}, "train.reader.steps.1.kind, train.reader.steps.2.kind"),
        ({"Test.minibachSize": 1}, "matches nothing; the nearest are: train.sgd.minibatchSize, Eval.minibatchSize"),
        ({"sgd": 1}, "is a block; name one of its values: train.sgd.minibatchSize, train.sgd.shown"),
        ({"sgd.shown": 1, "Train.SGD.shown": 2}, "both set train.sgd.shown"),
        ({"DataDir": 'a"\nstderr="b'}, "cannot hold"),
        ({"DataDir": "a #1"}, "cannot hold the ' #'"),
        ({"DataDir": "{odd}"}, "cannot hold"),
        ({"DataDir": "{cash}"}, "cannot hold the '$'"),
        ({"DataDir": ["a;b"]}, "plain words"),
    ],
)
def test_a_key_or_value_that_does_not_fit_is_refused(values, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        edited(SCRIPT, values)


def test_repeats_shadows_and_broken_brackets():
    assert edited("a = 1\nA = 2\n", {"a": 3}) == "a = 3\nA = 3\n"
    (warning,) = templates.edit_brainscript(SCRIPT, {"shown": 2}, KNOWN.__getitem__)[1]
    assert "train.sgd.shown has a value of its own" in warning.message
    for text, message in ("a = [\nb = (1]", "] on line 2 closes nothing"), ("\na = {", "{ on line 2 is not closed"):
        with pytest.raises(ValueError, match=message):
            script.assignments(text)


@given(st.text('ab =;#"\n[]{}():1', max_size=40))
def test_any_value_that_is_found_can_be_replaced(text):
    with contextlib.suppress(ValueError):
        found = script.assignments(text)
    for each in locals().get("found", []):
        if not each.is_block:
            changed = f"{text[: each.start]}77 {text[each.end :]}"
            assert "77" in [changed[it.start : it.end] for it in script.assignments(changed) if it.path == each.path]


def test_values_are_quoted_for_the_files_format():
    def filled(name, text):
        return templates.show(templates.expand_file(name, text, KNOWN.__getitem__))

    assert json.loads(filled("a.json", '{"a": {odd}, "it\'s": "x{odd}", "c": {"d":{n}}}')) == {
        "a": KNOWN["odd"],
        "it's": "x" + KNOWN["odd"],
        "c": {"d": 4},
    }
    assert filled("a.xml", "<a>{odd}</a>") == "<a>a&quot;b\\c &lt;&amp;</a>"
    assert filled("a.ini", "{odd} ${HOME} {{n}} { n }") == KNOWN["odd"] + " ${HOME} {n} { n }"
    with pytest.raises(ValueError, match="YAML, outside quotes, cannot hold"):
        filled("a.yaml", "a: {odd}")


@pytest.mark.parametrize(
    "name", ["InceptionV3", "BN-Inception", "AlexNet_ImageNet", "ResNet50_ImageNet1K", "01_OneHidden"]
)
def test_the_samples_take_a_batch_size_a_device_and_a_data_folder(samples, name):
    text = (samples / f"ck/brainscript/{name}.cntk").read_text()
    expected = re.sub(r"(?s)(\bSGD = .*?minibatchSize = )\d+", r"\g<1>33", text, count=1)
    expected = re.sub(
        r'(?i)(dataDir += )"[^"]*"', r'\1"/d"', re.sub(r'(?i)deviceId = "auto"', "deviceId = 1", expected)
    )
    result = edited(text, {"SGD.minibatchSize": 33, "deviceId": 1, "DataDir": "/d"})
    assert result == expected
    assert sum(a != b for a, b in zip(text.splitlines(), result.splitlines(), strict=True)) == 3


def figures_of(text):
    return {name: metric.value for name, metric in log.parse(text).metrics.items()}


def test_the_sample_logs_give_the_figures_printed_in_them(samples):
    def read(name):
        result = importing.read([samples / f"ck/cntk-logs/{name}.log"], None)[0].reported
        assert result.summary is None
        return {name: metric.value for name, metric in result.metrics.items()}

    assert read("01_OneHidden") == pytest.approx(
        {
            "samples_per_s": 2 / (1 / 51174.2 + 1 / 50940.6),
            "startup_samples_per_s": 14296.2,
            "epoch_s": (1.18173 + 1.18468) / 2,
            **{"epoch_1_s": 2.81153, "epoch_2_s": 1.18173, "epoch_3_s": 1.18468},
            **{"train_ce": 0.06414283, "train_errs": 1.988, "final_errs": 2.56, "final_ce": 0.08479329},
        }
    )
    quiet = read("InceptionV3")
    assert (quiet["epoch_1_s"], quiet["epoch_s"], quiet["final_top5Errs"]) == (3.2748, 0.617874, 99.023)
    assert quiet["samples_per_s"] == pytest.approx(4 / 0.617874)

    text = (samples / "ck/cntk-logs/SimpleMultiGPU-mpi.log").read_text()
    rates = [float(each) for each in re.findall(r"MPI Rank 0: .*samplesPerSecond = (\S+)", text)]
    ranks = read("SimpleMultiGPU-mpi")
    assert len(rates) == 160
    assert ranks["startup_samples_per_s"] == rates[0]
    assert ranks["epoch_4_s"] == 1.54081
    assert ranks["samples_per_s"] == pytest.approx(159 / sum(1 / rate for rate in rates[1:]))


LOG = """Starting Epoch 1: learning rate
 Epoch[ 1 of 1]-Minibatch[   1-  10, 5.00%]: ce = 1e+14 * 100; time = 10.0000s; samplesPerSecond = 10.0
 Epoch[ 1 of 1]-Minibatch[  11-  20]: ce = nan * 100; time = 1.0000s; samplesPerSecond = 100.0
 Epoch[ 1 of 1]-Minibatch[  21-  30]: ce = 0.5 * 300; time = 1.0000s; samplesPerSecond = 300.0
Finished Epoch[ 1 of 1]: [Training] ce = 0.5 * 500; epochTime=12s
COMPLETED.
"""


def test_cntk_logs_of_our_own():
    expected = {"samples_per_s": 200, "startup_samples_per_s": 10, "epoch_1_s": 12, "train_ce": 0.5}
    assert figures_of(LOG) == expected == figures_of("".join(2 * line for line in LOG.splitlines(keepends=True)))
    python = "Finished Epoch[1 of 1]: [Training] loss = 0.7 * 640, metric = 48.44% * 640 0.027s (23703.7 samples/s);"
    assert figures_of(python)["startup_samples_per_s"] == 23703.7
    assert [each.code for each in log.parse(python).warnings] == ["only_startup"]
    assert "out of memory" in log.parse(LOG + "EXCEPTION occurred: out of memory").error.message
    for text, message in (
        (LOG[:-11], "cut short"),
        (2 * LOG, "several trainings"),
        ("COMPLETED.", "stderr=-"),
        (python.replace("of 1", "of 2"), "cut short"),
        (f"{python}\n{python}", "several"),
    ):
        with pytest.raises(ValueError, match=message):
            log.parse(text)


@pytest.mark.parametrize("name", ["alexnet-fp32-b2", "alexnet-fp16-b2", "googlenet-fp16-b16"])
def test_profiles_come_out_as_cks_own_results(client, samples, name):
    stem = samples / "ck/tensorrt-time" / name
    expected = json.loads(Path(f"{stem}.results.json").read_text())
    for kind in ["profiler", "results"][: 1 + name.startswith("google")]:
        job = client.import_results(f"{stem}.{kind}.json")
        assert job.ok
        client.export(job, "ck", "results.json")
        found = json.loads(Path("results.json").read_text())
        assert found == (expected if kind == "results" else {**expected, ck.MODEL_KEY: ""})
        assert len(found) == 17


def test_any_profiled_run_has_cks_results_with_its_memory(client):
    (run,) = client.run(models.dense(), {**QUICK, "collect.profile": True}).runs
    client.export(run, "ck", "results.json")
    found = json.loads(Path("results.json").read_text())
    assert len(found) == 17
    assert found["memory_bytes"] == run.metrics["peak_memory_mib"].value * 2**20 > 0
    assert [(each["label"], each["time_ms"]) for each in found["per_layer_info"]] == [
        (f"{number:02}: {each.name}", each.mean_ms) for number, each in enumerate(run.profile)
    ]
    again = importing.read([Path("results.json")], None)[0].reported
    assert again.metrics["peak_memory_mib"] == run.metrics["peak_memory_mib"]


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("[]", "has no layers"),
        ('[{"name": "a", "time_ms": NaN}]', "no figure"),
        ('[{"name": "a", "time_ms": 0}]', "nothing was measured"),
        ('[{"name": "a", "time_ms": 1}], "time_fw_ms": 2', "add up to 1 ms"),
        ('[{"time_ms": 1}]', "has no name"),
    ],
)
def test_a_profile_without_figures_is_refused(layers, cause):
    Path("profiler.json").write_text(f'{{"per_layer_info": {layers}}}')
    with raises("invalid_file", BadInput) as caught:
        importing.read([Path("profiler.json")], None)
    caught.match(f"profiler.json .*{cause}")


def test_named_figures():
    assert metric_search.fold(metric_search.by_pattern("fps 1,234.5\nfps 2", r"fps (\S+)"), "max") == 1234.5
    assert metric_search.fold(metric_search.by_key('{"a.b": [{"c": [1, 2, 6]}]}', "a.b.0.c"), "mean") == 3
    for found, message in (["1", "2"], "choose with take"), (["1,234"], "not a number"), (["nan"], "not a number"):
        with pytest.raises(ValueError, match=message):
            metric_search.fold(found, None)


def test_an_import_can_use_a_specs_figures(client):
    shutil.copy(Path(__file__).parents[2] / "examples/program.toml", "spec.toml")
    Path("tool.log").write_text("\x1b[32mavg latency: 1.5 ms\x1b[0m\r\n", encoding="utf-16")
    (run,) = client.import_results("tool.log", spec="spec.toml").runs
    assert (run.ok, run.metrics) == (True, {"mean_ms": Metric(1.5, "ms", "lower")})
    with raises("invalid_file", BadInput) as caught:
        client.import_results("tool.log")
    caught.match("`spec`")

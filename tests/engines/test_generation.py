"""Token generation with a small decoder, whose right tokens numpy computes without a cache."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import benchfleet
import models
import small_decoder as small
from benchfleet.analysis.generation import summarise
from benchfleet.analysis.token_agreement import judge
from benchfleet.spec import document, keys
from benchfleet_agent.sensors import sampler
from benchfleet_agent.sensors.board import Board
from gpus import codes, succeeded
from helpers import QUICK, cli, cli_json, needed_package, raises
from small_decoder import decoder, encoder_decoder, greedy

PROMPT = [3, 1, 4, 1, 5]
GENERATE = QUICK | {"generate.prompt": PROMPT, "generate.new_tokens": 12}


def cases(**models_by_name):
    return {"case": [{"case": name, "model": model} for name, model in models_by_name.items()]}


@pytest.fixture(params=["onnxruntime", pytest.param("openvino", marks=pytest.mark.extended)])
def engine(request):
    needed_package(request.param)
    return {"engine": request.param} | ({"options.precision": "fp32"} if request.param == "openvino" else {})


def test_each_layout_gives_the_tokens_of_an_uncached_pass(client, engine):
    layouts = {layout: decoder(layout, layout) for layout in ("plain", "merged", "two files", "genai")}
    expected = greedy(PROMPT, 12)
    assert len(set(expected)) > 5
    for run in succeeded(client.run(cases(**layouts), GENERATE | engine | {"generate.batch": 2})):
        outputs = client.tensors(run)
        assert outputs["tokens"].tolist() == [expected] * 2 and run.generation.tokens == expected
        np.testing.assert_allclose(outputs["last_logits"][1], small.logits(PROMPT + expected[:-1]), atol=1e-3)


def test_an_encoder_runs_once_and_its_cache_is_kept(client, engine):
    np.save("speech.npy", features := np.random.RandomState(1).randn(1, 6, small.WIDTH).astype(np.float32))
    given = {"inputs": {"input_features": {"file": "speech.npy"}}}
    spec = [
        {"model": encoder_decoder("merged") + "/encoder_model.onnx", **given},
        {"model": encoder_decoder("apart", merged=False), **given},
        {"model": encoder_decoder("text", reads="text"), "generate": {"prompt": "the cat"}},
    ]
    runs = succeeded(client.run({"case": spec}, QUICK | engine | {"generate.new_tokens": 9, "generate": True}))
    heard, read = np.tanh(features[0]), np.tanh(small.WEIGHTS["tokens"][[0, 1, 2]])
    assert [run.generation.tokens for run in runs] == [greedy([small.START], 9, each) for each in (heard, heard, read)]
    assert [run.generation.prompt_tokens for run in runs] == [1, 1, 3]


def test_the_figures_follow_from_the_stamps():
    token_ms = np.array([[100, 10, 20, 30], [300, 10, 10, 160]])
    found = summarise(token_ms * 10**6, 50, np.zeros((2, 4), int))
    assert (found.ttft_ms.mean, found.itl_ms.max, found.tpot_ms.min, found.tpot_ms.max) == (200, 160, 20, 60)
    assert (found.prefill_tokens_per_s, found.decode_tokens_per_s) == (500, 50)
    single = summarise(token_ms[:, :1] * 10**6, 50, np.zeros((1, 1), int))
    assert (single.itl_ms, single.tpot_ms, single.decode_tokens_per_s) == (None, None, None)


def test_sweeps_budgets_tables_and_the_report_have_the_figures(client):
    Path("spec.toml").write_text(
        f'model = "{decoder()}"\ntiming = {{ iterations = 4, warmup = "5ms" }}\n'
        'expect = { "ttft_ms.p99" = { max = 1e6 }, decode_tokens_per_s = { min = 1e9 } }\n'
        "[generate]\nnew_tokens = 6\nbatch = 3\n[sweep]\ngenerate.prompt_tokens = [2, 40]\n"
    )
    assert "TTFT ms" in cli("run", "spec.toml", status=3).stdout
    job = client.job("last")
    for run, length in zip(job.runs, (2, 40), strict=True):
        found, trace = run.generation, client.trace(run.id)
        token_ms = trace.token_ns[trace.warmup :] / 1e6
        assert (found.prompt_tokens, found.new_tokens, found.batch, token_ms.shape) == (length, 6, 3, (4, 6))
        assert trace.warmup and (token_ms.sum(axis=1) <= trace.latency_ms).all()
        assert found.ttft_ms.max == pytest.approx(token_ms[:, 0].max())
        assert found.decode_tokens_per_s == pytest.approx(3 * 5 * 4 / token_ms[:, 1:].sum() * 1000)
        assert {check.metric: check.ok for check in run.checks} == {"ttft_ms.p99": True, "decode_tokens_per_s": False}
        assert len({tuple(row) for row in client.tensors(run)["tokens"]}) == 3  # each has a prompt of its own
        assert run.metrics["peak_memory_mib"].value > 0
    assert "itl_ms.p99" in cli("export", "last", "-o", "-", "--format", "csv").stdout
    client.report(job)
    assert "Time for each token" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("code", "words", "values"),
    [
        ("invalid_value", "context of 48", {"generate.prompt_tokens": 40, "generate.new_tokens": 10}),
        ("invalid_value", "context of 48", {"generate.prompt": "the " * 48, "generate.new_tokens": 1}),
        ("invalid_value", "0 to 95", {"generate.prompt": [1, 96]}),
        ("invalid_value", "vocabulary", {"generate.prompt": [-1]}),
        ("invalid_value", "prompt_tokens", {"generate.prompt": 7}),
        ("invalid_value", "empty", {"generate.prompt": ""}),
        ("invalid_value", "not both", {"generate.prompt": [1], "generate.prompt_tokens": 1}),
        ("no_effect", "generate.prompt_tokens", {"generate.prompt": [1], "dims.sequence_length": 4}),
        ("no_effect", "generate.prompt", {"generate.prompt": [1], "inputs.input_ids.range": [0, 1]}),
        ("conflict", "one size", {"generate.prompt": [1], "generate.batch": 2, "dims.batch_size": 3}),
        ("unsupported", "collect.layers", {"generate.prompt": [1], "collect.layers": True}),
        ("unsupported", "tensorrt", {"generate.prompt": [1], "engine": "tensorrt"}),
        ("no_effect", "without [generate]", {"collect.logits": True, "engine": "onnxruntime"}),
    ],
)
def test_what_is_refused_before_anything_is_queued(client, code, words, values):
    with raises(code, benchfleet.BadInput) as caught:
        client.run(decoder() + "/model.onnx", values)
    assert words in str(caught.value)
    assert client.jobs() == []


def test_what_is_no_usable_decoder_is_refused_with_the_cause(client):
    Path("empty").mkdir()
    Path(decoder("no_tokenizer"), "tokenizer.json").unlink()
    Path(decoder("cut"), "tokenizer.json").write_text(small.TOKENIZER[:99])
    Path(decoder("uncached", "two files"), "decoder_with_past_model.onnx").unlink()
    Path(encoder_decoder("no_encoder"), "encoder_model.onnx").unlink()
    Path(decoder("no_sizes", "genai"), "genai_config.json").unlink()
    shutil.copy("uncached/decoder_model.onnx", "uncached.onnx")
    for model, words in {
        models.relu(): "is no decoder",
        "uncached.onnx": "-with-past",
        "empty": "no ONNX model",
        "no_tokenizer": "no tokenizer.json",
        "cut": "cannot tokenise",
        "uncached": "needs decoder_with_past_model.onnx",
        "no_encoder": "needs encoder_model.onnx",
        "no_sizes": "dims.kv_cache_dim=N",
    }.items():
        with pytest.raises(benchfleet.BadInput, match=words):
            client.run(model, {"generate.prompt": "the cat"})
    assert client.jobs() == []


def test_text_fills_the_context_to_its_last_position(client):
    tokenizer = Path(decoder(), "tokenizer.json")
    tokenizer.write_text(small.TOKENIZER, encoding="utf-8-sig", newline="\r\n")
    run = succeeded(client.run("decoder", QUICK | {"generate": {"prompt": "the café sat", "new_tokens": 45}}))
    assert run.generation.tokens == greedy([0, 1, 4, 3], 45)


def test_a_decoder_without_generate_gets_a_hint(client):
    Path(decoder(), "generation_config.json").write_text("{}")
    assert "[generate]" in cli("run", "decoder", status=2).stderr
    sizes = {"dims": {"past": 0, "sequence_length": 1, "past_sequence_length + sequence_length": 1}}
    run = succeeded(client.run("decoder/model.onnx", QUICK | sizes))
    assert "not_generating" in codes(run) and run.generation is None
    with raises("not_comparable"):
        client.compare("decoder/model.onnx", set_a=sizes, set_b=GENERATE)


def compare(client, a, b, values=(), **others):
    lenient = {"pairs": 2, "margin": "1000000%", "inconclusive": "pass", "metric": "tpot_ms"}
    return client.compare(a, b, GENERATE | dict(values), check_outputs=True, **lenient, **others)


def test_a_sound_int8_decoder_passes_the_check_of_tokens(client):
    comparison = compare(client, decoder("a"), small.int8(decoder("b")), {"generate.new_tokens": 40})
    (cell,) = comparison.cells
    assert (comparison.exit_status, cell.generation.ok, cell.generation.positions) == (0, True, 40)
    assert 0 < cell.generation.kl_mean < cell.generation.kl_limit
    jobs = len(client.jobs())
    assert "KL divergence" in cli("compare", comparison.id).stdout
    assert len(client.jobs()) == jobs  # the logits are found again


@pytest.mark.parametrize(
    "fault", [small.FAULTS[0], *(pytest.param(fault, marks=pytest.mark.extended) for fault in small.FAULTS[1:])]
)
def test_a_faulty_decoder_fails_it(client, fault):
    models = {"a": decoder("a"), "b": small.int8(decoder("b", fault=fault))}
    a, b = succeeded(client.run(cases(**models), GENERATE))
    found = client.diff(a, b)
    assert (found.exit_status, found.generation.ok) == (4, False)
    parting = next(at for at in range(12) if a.generation.tokens[at] != b.generation.tokens[at])
    logits = small.logits(PROMPT + a.generation.tokens[:parting])
    assert found.generation.first_diverging == parting
    assert found.generation.margin == pytest.approx(logits.max() - logits[b.generation.tokens[parting]], abs=1e-3)
    assert "the tokens differ" in cli("diff", a.id, b.id, status=4).stdout


@pytest.mark.extended
def test_coarse_weights_do_not_hide_a_stale_cache(client):
    models = {"a": decoder("a"), "b": small.int4(decoder("b")), "c": small.int4(decoder("c", fault="stale cache"))}
    a, sound, stale = succeeded(client.run(cases(**models), GENERATE | {"tolerance.kl": 100}))
    assert (sound.conditions["model_precision"], sound.conditions["quantised"]) == ("int4", "weights")
    assert client.diff(a, sound).ok
    assert "its own pass without a cache" in client.diff(a, stale).generation.reason


@pytest.mark.extended
def test_a_near_tie_is_no_fault(client):
    """B's head makes a second token a hair likelier than A's first, which it otherwise equals."""
    first = greedy(PROMPT, 1)[0]
    for folder, factor in ("a", 1 - 1e-5), ("b", 1 + 1e-5):
        model = onnx.load(path := Path(decoder(folder), "model.onnx"))
        head = small.WEIGHTS["head"].copy()
        head[:, 0] = head[:, first] * factor
        next(each for each in model.graph.initializer if each.name == "head").raw_data = head.tobytes()
        onnx.save(model, path)
    comparison = compare(client, "a", "b")
    found = comparison.cells[0].generation
    assert (comparison.exit_status, found.first_diverging, found.near_tie) == (0, 0, True)
    assert found.top1_percent < 100


def test_logits_that_do_not_give_as_own_tokens_decide_nothing():
    logits = np.array([[5.0, 0, 0]])
    found = judge([(logits, logits)], tokens_a=np.array([[1]]), tokens_b=np.array([[0]]), precision="fp32")
    assert (found.ok, "A chooses otherwise" in found.reason) == (None, True)


@pytest.mark.extended
def test_the_check_works_on_a_batch_and_after_its_logits_were_collected(client, engine):
    models = cases(a=decoder("a"), b=small.int8(decoder("b")))
    a, b = succeeded(client.run(models, GENERATE | engine | {"generate.batch": 2}))
    assert (first := client.diff(a, b).generation).ok
    client.store_gc(dumps_older_than=0, delete=True)
    assert client.diff(a, b).generation == first
    assert client.diff(client.jobs(tags={"logits_of": b.id})[0], b).ok


@pytest.mark.parametrize(
    ("text", "prompts"),
    [("the cat's sat,it's, the", ["the cat's sat", "it's", "the"]), ('"a, b",[1,2]', ["a, b", [1, 2]])],
)
def test_prompts_are_read_as_they_are_typed(text, prompts):
    assert keys.parse_values(text, "generate.prompt") == prompts
    assert keys.parse_value(" the\n", "generate.prompt") == " the\n"
    with raises("ambiguous"):
        keys.parse_value("1,2", "generate.prompt")
    table = document.read({"generate": {"prompt_tokens": 4}}, {"generate.prompt": "a"}).table
    assert table == {"generate": {"prompt": "a"}}


@pytest.mark.extended
def test_history_outliers_and_bisect_take_the_figures(client):
    for _ in range(2):
        job = client.run(decoder(), GENERATE | {"name": "nightly"})
    points = cli_json("history", "nightly", "--metric", "ttft_ms.p99")
    assert f"{job.runs[0].generation.ttft_ms.p99}" in json.dumps(points)
    ranked = client.outliers(job.id, metric="decode_tokens_per_s")
    (best,) = client.show(job.id, best="prefill_tokens_per_s", where=["itl_ms.p99 > 0"]).best
    assert best.value == job.runs[0].generation.prefill_tokens_per_s
    assert (ranked.unmeasured, ranked.groups[0].devices) == ([], ["local/cpu"])
    versions = [decoder("v1"), decoder("v2"), decoder("v3", fault="stale cache")]
    assert client.bisect(None, GENERATE, over={"model": versions}, check_outputs=True).first_bad == "v3"
    with raises("not_comparable"):
        client.diff(job, client.run("decoder", GENERATE | {"generate.prompt": [1] * 5}))


@pytest.mark.extended
def test_parquet_has_each_tokens_time(client):
    needed_package("pyarrow")
    import pyarrow.parquet

    job = client.run(decoder(), GENERATE)
    client.export(job, "parquet", "tables")
    table = pyarrow.parquet.read_table("tables/tokens.parquet").to_pydict()
    assert table["token"] == list(range(12)) * 3
    assert table["time_ms"] == pytest.approx(client.trace(job.runs[0].id).token_ns.ravel() / 1e6)


@pytest.mark.extended
def test_energy_is_shared_among_all_tokens_of_a_request(client, monkeypatch):
    (sensor := Path("sys/class/hwmon/hwmon0")).mkdir(parents=True)
    (sensor / "name").write_text("ina238\n")
    (sensor / "power1_input").write_text("40000000\n")
    monkeypatch.setattr(sampler, "Board", lambda: Board(Path.cwd()))
    run = succeeded(client.run(decoder(), GENERATE | {"timing.duration": "1500ms", "generate.batch": 2}))
    tokens_per_s = 2 * 12 * run.summary.throughput_qps
    assert run.metrics["energy_per_token_mj"].value == pytest.approx(40_000 / tokens_per_s)

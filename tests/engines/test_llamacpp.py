"""llama.cpp: its real llama-bench on a tiny model, and the import of its JSON."""

import json
from pathlib import Path

import pytest

import benchfleet
import gpus
import llama_files
import small_decoder
from gpus import failure, succeeded
from helpers import journal_of, needed, raises
from llama_files import RESULTS, TESTS, gguf

SIZES = {"generate.prompt_tokens": 16, "generate.new_tokens": 8, "timing.iterations": 3, "options.threads": 1}


@pytest.mark.extended
def test_a_gguf_model_runs_through_llama_bench():
    gpus.configure("[programs]", f'llama-bench = "{needed("BENCHFLEET_LLAMA_BENCH")}"')
    with benchfleet.connect() as client:
        run = succeeded(client.run(gguf(), SIZES | {"expect.tpot_ms.p99.max": 1e6}))
        found, journal = run.generation, journal_of(client, run.id)
        (prefill,), (decode,) = (json.loads(journal.file(name)) for name in ("prefill", "decode"))
        assert (prefill["n_prompt"], decode["n_depth"], decode["n_gen"], decode["n_threads"]) == (16, 16, 8, 1)
        assert found.prefill_tokens_per_s == pytest.approx(3 * 16e9 / sum(prefill["samples_ns"]))
        assert found.tpot_ms.max == pytest.approx(max(decode["samples_ns"]) / 8e6)
        assert (found.ttft_ms, found.itl_ms, found.tokens, run.summary) == (None,) * 4
        assert run.checks[0].ok and run.metrics["peak_memory_mib"].value > 0
        comparison = client.compare("tiny.gguf", values=SIZES, set_b={"options.cache_type": "q8_0"}, pairs=2)
        assert comparison.metric == "decode_tokens_per_s" and comparison.cells[0].ratio > 0
        both = client.compare(small_decoder.decoder(), "tiny.gguf", SIZES, pairs=2)
        assert (both.metric, both.cells[0].pairs) == ("decode_tokens_per_s", 2)
        Path("tiny.gguf").write_bytes(Path("tiny.gguf").read_bytes()[:-5000])
        assert "in its prefill test" in failure(client.run("tiny.gguf", SIZES))


@pytest.mark.parametrize(
    ("code", "values"),
    [
        ("invalid_value", {"generate.prompt_tokens": llama_files.CONTEXT}),
        ("unsupported", {"generate.prompt": "text"}),
        ("unsupported", {"generate.batch": 2}),
        ("unknown_name", {"expect.ttft_ms.p99.max": 1}),
        ("no_effect", {"timing.duration": "1s"}),
    ],
)
def test_what_llama_bench_cannot_do_is_refused(client, code, values):
    with raises(code, benchfleet.BadInput):
        client.run(gguf(), values)


LOG = "ggml_cuda_init: found 1 CUDA devices:\n"


@pytest.mark.parametrize(
    "text",
    [RESULTS, "\n".join(map(json.dumps, TESTS)), LOG + RESULTS.replace("  },\n", "  },\n" + LOG).replace("\n", "\r\n")],
    ids=["json", "jsonl", "with its log"],
)
def test_its_json_imports_into_the_same_figures(client, text):
    Path("results.json").write_text(text)
    prompt, tokens, both = client.import_results("results.json").runs
    assert [run.case for run in (prompt, tokens, both)] == ["pp100", "tg10 @ d64", "pp6+tg4"]
    assert (prompt.generation.prefill_tokens_per_s, prompt.generation.ttft_ms) == (500, None)
    assert (tokens.generation.tpot_ms.mean, tokens.generation.prompt_tokens) == (15, 64)
    assert tokens.generation.decode_tokens_per_s == pytest.approx(1000 / 15)
    assert (both.generation.decode_tokens_per_s, both.metrics["tokens_per_s"].value) == (None, 10)
    assert prompt.conditions["engine_version"] == "b9222-3c585b3"


@pytest.mark.parametrize(
    ("text", "words"),
    [(RESULTS[:-2], "cut short"), ("| model | size | test | t/s |\n| --- |\n", "-o json")],
    ids=["cut", "table"],
)
def test_what_cannot_be_imported_says_why(client, text, words):
    Path("results.txt").write_text(text)
    with pytest.raises(benchfleet.BadInput, match=words):
        client.import_results("results.txt")


def test_two_models_are_not_taken_for_repeats(client):
    Path("results.json").write_text(json.dumps([TESTS[0], {**TESTS[0], "model_filename": "other.gguf"}]))
    assert len(client.import_results("results.json").cells) == 2

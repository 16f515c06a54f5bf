"""Graphs: reading, splitting, costs, and that the parts compute what the whole does."""

import json
from pathlib import Path

import numpy as np
import pytest

import composites
import models
from benchfleet import BadInput
from benchfleet.api import subgraphs
from benchfleet.formats import graph_files, onnx_graph
from benchfleet.graph import cost, fusion, split
from benchfleet.graph.cost import NOMINAL
from benchfleet.report.graphs import graph_text
from composites import kernel
from helpers import QUICK, raises
from models import node, port

PROFILED = QUICK | {"collect.profile": True}


def read(path, **dims):
    return graph_files.read(Path(path), dims, {})


def names(graph, parts):
    return [[graph.ops[at].outputs[0] for at in part] for part in parts]


def reloaded(source, part):
    Path(f"part{source.suffix}").write_bytes(source.write(part, "part"))
    return read(f"part{source.suffix}")


def valid_auto(source):
    graph = source.graph
    parts, known = fusion.split(graph, NOMINAL), set(graph.reads(graph.whole))
    assert sorted(at for part in parts for at in part) == list(graph.whole)
    for part in parts:
        assert known.issuperset(graph.reads(part))  # so they are in order, and have no cycle
        known.update(graph.writes(part))
        assert sum(graph.ops[at].kind in ("reduce", "opaque") for at in part) <= 1
    return parts


def assert_chained_parts_give_the_whole(source, parts, rtol=1e-5):
    """Through the files that -o writes."""
    live = subgraphs.feed(source.graph, {})
    whole = onnx_graph.run(source.to_onnx(source.graph.whole), live, "the whole")
    for part in (reloaded(source, each) for each in parts):
        live |= onnx_graph.run(part.to_onnx(part.graph.whole), live, "a part")
    for name, expected in whole.items():
        scale = float(np.nan_to_num(np.abs(expected.astype(float)), posinf=0).max(initial=0))
        np.testing.assert_allclose(live[name].astype(float), expected.astype(float), rtol, rtol * scale)
    return whole


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_split_into_parts_that_give_the_whole(seed):
    random = np.random.RandomState(seed)
    source = read(composites.random_kernel(random, random.randint(2, 50)))
    assert_chained_parts_give_the_whole(source, valid_auto(source))


def test_a_softmax_is_cut_after_each_reduction_and_lowers_to_a_softmax():
    source = read(composites.softmax())
    parts = valid_auto(source)
    assert names(source.graph, parts) == [["top"], ["shifted", "raised", "total"], ["y"]]
    raised = np.exp(subgraphs.feed(source.graph, {})["x"])
    found = assert_chained_parts_give_the_whole(source, parts)["y"]
    np.testing.assert_allclose(found, raised / raised.sum(1, keepdims=True), 1e-5)


def test_a_cut_moves_to_where_it_is_narrow():
    ops = [
        ("ReduceSum", ["x"], "sum", [1]),
        ("Neg", ["sum"], "negative", [1]),
        ("Maximum", ["sum", "negative"], "size", [1]),
        ("RealDiv", ["x", "size"], "y", [64]),
    ]
    graph = read(kernel({"x": [64]}, ops)).graph
    assert sum(map(graph.bytes, fusion.split(graph, NOMINAL))) == 3 * 256 + 2 * 4


def test_costs_are_as_the_docs_define_them(client):
    Path("device.toml").write_text("bandwidth_gb_s = 1\nvector_gflops = 2\nlanes = 256\nlaunch_us = 3")
    found = client.graph(
        composites.softmax(), split="y|top", estimate=True, naive=True, output="p", ceilings="device.toml"
    )
    assert found.ok
    shown = graph_text(found, with_costs=True)
    # 1,024 bytes take 1.024 us. 128 x (1 + 1 + 8 + 1 + 4) operations take 0.96 us. Half the lanes have work.
    figures = f"dma_ratio={1.024 / 1.984:f}, saturation=0.500000, mix_saturation={1.024 / 5.048:f}, type=latency"
    assert f"MainGraph:\t{figures}\tmacs=0, bytes=1024, bound=5.048us\nSubgraphs:\t" in shown
    assert "naive estimate; ceilings: the file device.toml" in shown
    assert "bound=2.048us" in shown
    written = [read(f"p_softmax_{number}.json").graph for number in range(3)]
    assert [names(each, [each.whole])[0] for each in written] == [["top"], ["shifted", "raised", "total"], ["y"]]


def test_a_lookup_is_charged_only_for_the_rows_that_it_reads():
    graph = read(kernel({"table": [1000, 8], "at": [2]}, [("Gather", ["table", "at"], "rows", [2, 8])])).graph
    found = cost.estimate(graph, graph.whole, NOMINAL)
    assert (found.bytes, found.memory_us) == (32000 + 8 + 64, pytest.approx((64 + 8 + 64) / 900e3))


def test_an_op_without_a_rule_is_listed_and_its_source_never_runs(client):
    source = {"func_source_str": "open('ran', 'w')"}
    path = kernel({"x": [4]}, [("Custom", ["x"], "odd", [4], source), ("Neg", ["odd"], "y", [4])])
    found = client.graph(path, split="auto", estimate=True)
    assert found.ok
    assert [(each.op, each.type) for each in found.unpriced] == [("odd", "Custom")]
    with raises("unsupported", BadInput) as caught:
        client.graph(path, measure=True)
    caught.match("Custom that writes odd")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("config", "code", "cause"),
    [
        ("totl", "unknown_name", "no op writes totl; did you mean total"),
        ("x", "unknown_name", "no op writes x; it is an input"),
        ("top|top", "conflict", "top is named twice"),
        (
            "top,y",
            "invalid_value",
            "depend on each other: part 0 reads total of part 1, and part 1 reads top of part 0",
        ),
        ("|", "invalid_value", "expected output tensors"),
    ],
)
def test_a_bad_split_names_the_tensor(config, code, cause):
    with raises(code, BadInput) as caught:
        split.by_names(read(composites.softmax()).graph, config)
    caught.match(cause)


@pytest.mark.parametrize(
    ("ops", "code", "cause"),
    [
        ([("Neg", ["b"], "a", [4]), ("Neg", ["a"], "b", [4])], "invalid_file", "a cycle, through a, b"),
        ([("Neg", ["ghost"], "a", [4])], "invalid_file", "ghost is read, but"),
        ([("Neg", ["x"], "a", [4]), ("Abs", ["x"], "a", [4])], "invalid_file", "a is defined twice"),
        ([("Neg", ["x"], "a", [-1])], "invalid_file", "a has the shape .* unbound"),
        ([("MatMul", [], "a", [4])], "damaged", "damaged composite kernel"),
    ],
)
def test_a_bad_kernel_names_the_tensor(ops, code, cause):
    with raises(code, BadInput) as caught:
        read(kernel({"x": [4]}, ops))
    caught.match(cause)


def test_onnx_needs_its_dimensions_and_computed_shapes_are_weights():
    with raises("missing_argument", BadInput) as caught:
        read(models.dense())
    caught.match("batch of the input x is unbound; pass `dims.batch=N`")
    graph = read("dense.onnx", batch=3).graph
    found = cost.estimate(graph, graph.whole, NOMINAL)
    assert (found.macs, found.bytes) == (3 * 8 * 8, 4 * (24 + 64 + 24))
    nodes = [node("Shape", ["x"], ["s"]), node("Sin", ["x"], ["t"]), node("Reshape", ["t", "s"], ["y"])]
    source = read(models.save(models.graph(nodes, [port("x", shape=["n", 2])], [port("y")])), n=5)
    assert names(source.graph, [source.graph.whole]) == [["t", "y"]]
    assert_chained_parts_give_the_whole(source, [[0], [1]])


@pytest.mark.parametrize(
    ("name", "macs"),
    {
        "resnet50": 4_089_184_256,
        "squeezenet": 349_151_936,
        "shufflenet": 124_664_528,
        "bvlc_alexnet": 654_560_384,
        "zfnet512": 1_481_727_008,
        "inception_v1": 1_431_556_352,
        "inception_v2": 2_018_851_840,
        "densenet121": 2_834_161_664,
        "vgg19": 19_632_062_464,
    }.items(),
)
def test_the_macs_of_known_networks(name, macs):
    source = read(composites.LIGHT / f"light_{name}.onnx")
    assert sum(cost.estimate(source.graph, part, NOMINAL).macs for part in valid_auto(source)) == macs


@pytest.mark.extended
def test_the_parts_of_resnet50_give_its_logits():
    source = read(composites.resnet50())
    (logits,) = assert_chained_parts_give_the_whole(source, valid_auto(source)).values()
    assert np.isfinite(logits).all()
    assert len(np.unique(logits)) > 990


def test_parts_are_measured_on_the_tensors_that_reach_them(client):
    path = composites.softmax()
    source, x = read(path), np.linspace(-2, 2, 128, dtype=np.float32).reshape(8, 16)
    np.save("x.npy", x)
    values = {"timing.warmup": 0, "timing.iterations": 3}
    job = client.wait(subgraphs.submit(client._connection, source, parts := valid_auto(source), {"x": "x.npy"}, values))
    outputs = {run.case: client.tensors(run.id) for run in job.runs}
    np.testing.assert_allclose(outputs["2"]["y"], np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
    found = subgraphs.measurement(job, "local/cpu", source.graph, parts, NOMINAL, False)
    assert found.cuts_ms == pytest.approx(sum(each.measured_ms for each in found.parts) - found.whole.measured_ms)


@pytest.mark.extended
def test_measured_ceilings_are_kept_and_bound_a_measurement_and_a_roofline(client):
    peaks = client.ceilings({"timing.duration": "50ms"})
    assert peaks.ok
    (probed,) = peaks.devices
    path = composites.softmax(rows=512, width=512)
    found = client.graph(path, QUICK, split="auto", measure=True)
    assert found.ok
    (measured,) = found.measured
    assert measured.ceilings == probed.ceilings
    assert len(measured.parts) == 3
    assert client.graph(path, ceilings="local/cpu").ceilings == probed.ceilings
    assert client.run(path, PROFILED).ok
    assert {"top", "raised", "y"} <= {op for each in client.roofline("last").layers for op in each.ops}


@pytest.mark.extended
def test_a_roofline_names_each_layers_limit_and_needs_the_model_that_ran(client):
    job = client.run(models.dense(width=512), PROFILED | {"dims.batch": 512})
    assert job.ok
    layers = client.roofline(job, ceilings="nominal").layers
    limits = {op: each.limit for each in layers for op in each.ops}
    assert (limits["product"], limits["y"]) == ("compute", "memory")
    assert layers[0].above_ms == max(each.measured_ms - each.bound_ms for each in layers)
    models.dense(width=512, seed=1)
    with raises("conflict", BadInput) as caught:
        client.roofline(job)
    caught.match("dense.onnx is not the model")


def expected(samples):
    return json.loads((samples / "composite/expected_splits.json").read_text())


def test_every_sample_splits_as_well_as_mindspore_does_and_its_parts_load(samples):
    for name, known in expected(samples)["files"].items():
        source = read(samples / "composite" / name)
        graph, parts = source.graph, valid_auto(source)
        assert graph.bytes(graph.whole) == known["bytes_one_part"], name
        limit = known["splits"]["v2.0-cuda"].get("boundary_bytes", known["bytes_one_op_per_part"])
        assert sum(map(graph.bytes, parts)) <= limit, name
        for part in parts:
            again = reloaded(source, part).graph
            assert (names(again, [again.whole]), again.bytes(again.whole)) == (names(graph, [part]), graph.bytes(part))


def test_the_config_example_gives_mindspores_parts_and_files(client, samples):
    example = expected(samples)["config_example"]
    found = client.graph(samples / "composite" / example["file"], split=example["config"], output="part")
    assert [[each.ops, each.cost.bytes, each.file] for each in found.parts] == [
        [ops, size, Path(file).name]
        for ops, size, file in zip(example["parts"], example["part_bytes"], example["written"], strict=True)
    ]
    graph = read(samples / "composite" / example["file"]).graph
    two = cost.total_cost([cost.estimate(graph, part, NOMINAL) for part in (range(5), range(5, 9))])
    keys = "flops", "bytes", "time_us", "dma_ratio", "mix_saturation"
    assert [getattr(found.whole, key) for key in keys] == pytest.approx(
        [25190400, 25165824, 32.962, 0.943344, 0.84831], 1e-5
    )
    assert [getattr(two, key) for key in keys[1:]] == pytest.approx([44236800, 59.152, 0.966962, 0.830944], 1e-5)


@pytest.mark.extended
def test_the_parts_of_every_sample_that_can_be_lowered_give_its_outputs(samples):
    refused = []
    for name in expected(samples)["files"]:
        source = read(samples / "composite" / name)
        try:
            source.to_onnx(source.graph.whole)
        except BadInput as error:
            assert error.code == "unsupported"
            assert "complex arithmetic and no FRACTAL_NZ" in str(error)
            refused.append(name)
            continue
        # On a CPU, ONNX Runtime keeps float16 in float32 between ops, but must round it at a cut.
        half = any(each.dtype == "float16" for each in source.graph.values.values())
        print(name)
        assert_chained_parts_give_the_whole(source, valid_auto(source), 4e-3 if half else 1e-5)
    assert refused == ["gather_complex.info", "matmul_add_fractal.info"]


def test_generated_inputs_follow_the_seed():
    graph = read(composites.softmax()).graph
    first, again, other = (subgraphs.feed(graph, {}, seed)["x"] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert 0.1 <= first.min() < first.max() <= 1

"""The conformance suite for engines. It needs pytest, and runs the engine for real on this machine.

    class TestMine(EngineConformance):
        engine = "mine"

The names in `__all__` are public. docs/engines.md is their guide.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from benchfleet_protocol.errors import BadInput, LabError

from .api.client import Client, connect
from .engines import DUMP_KEYS, PROFILE_KEYS, Engine, registry
from .engines.prepared import METRICS
from .results import WARNING_CODES, Run

__all__ = ["EngineConformance", "Example"]

Arrays = dict[str, NDArray[Any]]
ITERATIONS = 4
# A value for each key that an engine may leave undeclared.
_OPTIONAL_KEYS = {
    "timing.warmup": "1ms",
    "timing.iterations": 2,
    "timing.rate": 10,
    "timing.streams": 2,
    "timing.cuda_graph": True,
    "timing.transfers": False,
    "collect.profile": True,
    "collect.layers": True,
    "collect.inputs": True,
}


@dataclass(frozen=True)
class Example:
    """A small model, and what it computes. The inputs and outputs have a batch of 1 as their first axis."""

    spec: dict[str, Any]  # its `model`, and any other keys that it needs
    inputs: Arrays = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)
    layers: Arrays = field(default_factory=dict)  # some of the tensors that a dump has
    nodes: list[str] = field(default_factory=list)  # some of the nodes that a profile covers
    atol: float = 1e-4


def _onnx_example(folder: Path) -> Example:
    """Returns two dense layers with a Relu between them, as an ONNX model."""
    from onnx import TensorProto, helper, numpy_helper

    random = np.random.default_rng(0)
    shapes = (1, 1024), (1024, 512), (512, 8)  # large enough for a profiler that counts microseconds
    x, first, second = ((random.uniform(-1, 1, shape) / shape[0] ** 0.5).astype("f") for shape in shapes)
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["product"], "first"),
        helper.make_node("Relu", ["product"], ["active"], "relu"),
        helper.make_node("MatMul", ["active", "w2"], ["y"], "second"),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])] for name, size in (("x", 1024), ("y", 8))
    )
    weights = [numpy_helper.from_array(first, "w1"), numpy_helper.from_array(second, "w2")]
    graph = helper.make_graph(nodes, "example", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (path := folder / "example.onnx").write_bytes(model.SerializeToString())
    layers = {"product": x @ first, "active": (x @ first).clip(0)}
    return Example({"model": str(path)}, {"x": x}, {"y": layers["active"] @ second}, layers, ["first", "second"])


class EngineConformance:
    """The tests that every engine must pass. A subclass names its `engine`, and may override `example`."""

    engine: str
    kind: str | None = None  # of the device to test. The default is the first that the engine declares

    def example(self, folder: Path) -> Example:
        """Writes a small model to `folder`. The default is an ONNX model."""
        return _onnx_example(folder)

    def agent_config(self) -> str:
        """Returns the text of an `agent.toml`, if the engine needs one."""
        return ""

    @pytest.fixture
    def bench(self, tmp_path: Path) -> Iterator["_Bench"]:
        (home := tmp_path / "conformance").mkdir()
        (home / "agent.toml").write_text(self.agent_config())
        declared = registry.load(self.engine)
        with connect(home, local=True) as client:
            yield _Bench(
                client, self.engine, declared, self.kind or declared.kinds[0], self.example(tmp_path), tmp_path
            )

    def test_both_sides_are_installed_and_know_the_same_keys(self, bench: "_Bench") -> None:
        (listed,) = (engine for engine in bench.client.engines() if engine.name == self.engine)
        assert listed.problem is None, listed.problem
        devices = bench.client.devices()
        device = next(
            (device for device in devices if device.facts["kind"] == bench.kind and self.engine in device.engines), None
        )
        assert device, f"no {bench.kind} device has the engine: {devices[0].problems + devices[0].notes}"
        if bench.declared.runner_lists_keys:
            declared = {f"options.{name}" for name in listed.options} | (
                (PROFILE_KEYS | DUMP_KEYS | {"generate"}) & set(listed.spec_keys)
            )
            known = set(device.spec_keys.get(self.engine, {}).get("default", []))
            assert known == declared, f"SPEC_KEYS and the client side differ in {sorted(known ^ declared)}"

    def test_a_run_gives_the_right_outputs_and_only_what_is_declared(self, bench: "_Bench") -> None:
        run = bench.run()
        bench.check(dict(bench.client.tensors(run)), bench.example.outputs)
        if "timing.iterations" in bench.declared.spec_keys:
            assert run.summary and run.summary.iterations == ITERATIONS, run.summary
            assert run.conditions.get("engine_version"), "the session records no condition called engine_version"
            patterns = [*METRICS, *bench.declared.metrics]
            unknown = [name for name in run.metrics if not any(fnmatchcase(name, pattern) for pattern in patterns)]
            assert not unknown, f"the metrics {unknown} are not declared"
        codes = {warning.code for warning in run.warnings}.difference(WARNING_CODES, bench.declared.warnings)
        assert not codes, f"the warnings {sorted(codes)} are not declared"

    def test_the_health_check_gives_its_known_outputs(self, bench: "_Bench") -> None:
        check = bench.declared.health_check(bench.folder, bench.kind)
        if check is None:
            pytest.skip("the engine has no health check")
        tensors = bench.client.tensors(bench.run(spec=check[0]))
        actual = {name: tensors[name].ravel().tolist() for name in check[1]}
        assert actual == check[1], f"the health check gave {actual}"

    def test_queries_come_at_a_fixed_rate(self, bench: "_Bench") -> None:
        bench.needs("timing.rate")
        run = bench.run({"timing.rate": 100})
        assert run.summary and run.summary.response_ms and run.summary.iterations == ITERATIONS, run.summary

    def test_each_sample_gives_its_own_outputs(self, bench: "_Bench") -> None:
        bench.needs("data")
        (folder := bench.folder / "samples").mkdir()
        for sample, factor in ("a", 1), ("b", 0), ("c", 1):
            arrays: dict[str, Any] = {name: array[0] * factor for name, array in bench.example.inputs.items()}
            np.savez(folder / f"{sample}.npz", **arrays)
        first, zeros, again = bench.client.answers(bench.run({"data.files": str(folder)}))
        for answer in first, again:
            bench.check(answer.outputs, {name: array[0] for name, array in bench.example.outputs.items()})
        differs = any(not np.array_equal(array, zeros.outputs[name]) for name, array in first.outputs.items())
        assert differs, "a sample of zeros gave the outputs of the sample before it"

    def test_a_profile_covers_the_models_nodes(self, bench: "_Bench") -> None:
        bench.needs("collect.profile")
        profile = bench.run({"collect.profile": True}).profile
        assert profile and sum(layer.total_ms for layer in profile) > 0, f"the profile has no times: {profile}"
        covered = [node for layer in profile for node in layer.nodes or [layer.name]]
        for node in bench.example.nodes:
            assert covered.count(node) == 1, f"{node} must be in one layer of the profile, which covers {covered}"

    def test_a_dump_has_the_right_layers(self, bench: "_Bench") -> None:
        bench.needs("collect.layers")
        run = bench.run({"collect.layers": True})
        bench.check(dict(bench.client.tensors(run)), {**bench.example.layers, **bench.example.outputs})
        assert not [warning.message for warning in run.warnings if warning.code == "layers_missing"], run.warnings

    def test_what_is_not_declared_is_refused(self, bench: "_Bench") -> None:
        undeclared = {key: value for key, value in _OPTIONAL_KEYS.items() if key not in bench.declared.spec_keys}
        for key, value in {**undeclared, "options.no_such_option": 1}.items():
            with pytest.raises(BadInput, match=key):
                bench.client.dry_run(bench.spec(), {key: value})

    def test_it_does_not_run_on_another_kind_of_device(self, bench: "_Bench") -> None:
        with pytest.raises(LabError):
            bench.client.dry_run(bench.spec(), {"on": "kind=absent"})

    def test_a_damaged_model_is_the_jobs_fault(self, bench: "_Bench") -> None:
        if "model" not in bench.example.spec:
            pytest.skip("the example has no model")
        model = Path(bench.example.spec["model"])
        for path in [path for path in model.rglob("*") if path.is_file()] or [model]:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
        try:
            (run,) = bench.client.run(bench.spec()).runs
        except BadInput:
            return
        assert run.error and run.error.fault == "job", f"a model that is cut short gave {run.error or run.state}"


@dataclass(frozen=True)
class _Bench:
    """An engine with its example, on this machine."""

    client: Client
    name: str
    declared: Engine
    kind: str
    example: Example
    folder: Path

    def needs(self, key: str) -> None:
        if key not in self.declared.spec_keys:
            pytest.skip(f"the engine does not declare {key}")

    def spec(self, spec: dict[str, Any] | None = None) -> dict[str, Any]:
        """Returns a short run of `spec`, or else of the example on its inputs."""
        if spec is None:
            spec = dict(self.example.spec)
            for number, (name, array) in enumerate(self.example.inputs.items()):
                np.save(path := self.folder / f"input{number}.npy", array)
                spec["inputs"] = {**spec.get("inputs", {}), name: {"file": str(path)}}
        if "timing.iterations" in self.declared.spec_keys:
            spec = {**spec, "timing": {"warmup": "1ms", "iterations": ITERATIONS}}
        return {**spec, "engine": self.name, "on": f"kind={self.kind}", "pick": "any"}

    def run(self, values: dict[str, Any] | None = None, spec: dict[str, Any] | None = None) -> Run:
        (run,) = self.client.run(self.spec(spec), values).runs
        assert run.state == "succeeded", f"{run.error}\n{self.client.logs(run)}"
        return run

    def check(self, actual: Arrays, expected: Arrays) -> None:
        for name, array in expected.items():
            assert name in actual, f"there is no tensor {name}, only {list(actual)}"
            assert actual[name].shape == array.shape, f"{name} has the shape {actual[name].shape}, not {array.shape}"
            np.testing.assert_allclose(actual[name], array, atol=self.example.atol, err_msg=f"the tensor {name}")

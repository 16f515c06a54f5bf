"""PyTorch, for `torch.export` archives, on a CPU or a GPU."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from benchfleet_protocol.journal import Journal as Journal

from ...formats import torch_archive
from ...formats.torch_archive import Archive
from ...results import RunResult as RunResult
from ...results.models import LayerSpec, ModelInfo, TensorSpec
from ..base import DUMP_KEYS, INFERENCE_KEYS, PROFILE_KEYS, Engine, HealthCheck
from ..binding import Binding
from ..dumps import choose_layers, outputs_before
from ..prepared import Prepared
from ..setup import CUDA_KEYS, BackEnd, Setup, SpecModel, Threads
from ..sources import FileResolver

MODEL = "model.pt2"
HEALTH_CHECK = "benchfleet-health-check"  # a file that stands for a program which the runner exports itself


class Options(SpecModel):
    threads: Threads | None = None
    driver: BackEnd | None = None
    tf32: bool | None = None


_HEALTH_ARCHIVE = Archive(
    [TensorSpec("x", "float32", [8, 8])], [TensorSpec("y", "float32", [8, 8])], [], "the runner", {"x": [0, 1]}
)


class Torch(Engine):
    options_type = Options
    models = "a torch.export archive"
    suffixes = ".pt2", ".pt", ".pth"  # the last two get an error that says how to export
    kinds = "cpu", "cuda"
    spec_keys = INFERENCE_KEYS | CUDA_KEYS | PROFILE_KEYS | DUMP_KEYS
    runner_lists_keys = False

    def inspect(self, model: Path) -> ModelInfo:
        archive = torch_archive.declare(model)
        layers = [
            LayerSpec(
                name=layer.module or layer.output.name,
                type=layer.type,
                shape=layer.output.shape,
                output=layer.output.name,
            )
            for layer in archive.layers
        ]
        return ModelInfo(archive.inputs, [output for output in archive.outputs if output], layers)

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        path = sources.locate(setup.model)
        archive = (
            _HEALTH_ARCHIVE
            if path.name == HEALTH_CHECK
            else sources.cached_metadata(path, Archive, torch_archive.declare)
        )
        binding = Binding(archive.inputs, setup, sources)
        model = sources.blob(path)
        outputs = [output and output.name for output in archive.outputs]
        settings: dict[str, Any] = {
            **options.model_dump(),
            "model": None if archive is _HEALTH_ARCHIVE else MODEL,
            "exported_by": archive.exported_by,
            "inputs": binding.inputs,
            "dimension_orders": archive.dimension_orders,
            "outputs": outputs,
            "cuda": setup.timing.cuda(options.driver),
        }
        if setup.collect.layers:
            modules = {layer.output.name: layer.module for layer in archive.layers}
            settings["dump"] = choose_layers(setup, modules, [output.name for output in archive.outputs if output])
        output_names = [name for name in outputs if name]
        order = [layer.output.name for layer in archive.layers]
        settings["outputs_before"] = outputs_before(order, output_names, output_names + settings.get("dump", []))
        types = {layer.output.dtype for layer in archive.layers}
        precisions = [
            name for name, dtype in (("fp16", "float16"), ("bf16", "bfloat16"), ("int8", "int8")) if dtype in types
        ]
        conditions = {"model_sha256": model.sha256, "model_precision": "+".join(precisions) or "fp32"}
        on_gpu_only = setup.timing.needs_cuda() or options.driver or options.tf32 is not None
        prepared = binding.prepared({MODEL: model}, settings, conditions, ["cuda"] if on_gpu_only else ["cpu", "cuda"])
        return replace(prepared, outputs=output_names)

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        """Returns a spec that squares a matrix, and its right output.

        The runner exports that program itself, since only torch can write an archive, and only for its own version.
        """
        import numpy as np

        x = (np.arange(64).reshape(8, 8) % 7 - 3).astype(np.float32)
        np.save(folder / "square.npy", x)
        (folder / HEALTH_CHECK).touch()
        spec = {"model": str(folder / HEALTH_CHECK), "inputs": {"x": {"file": str(folder / "square.npy")}}}
        return {**spec, "options": {"threads": 1}}, {"y": (x @ x).ravel().tolist()}


ENGINE = Torch()

"""TIDL, on the EVEs and DSPs of TI's AM57x. A model is one of TI's configuration files."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.util.units import format_shape, parse_size

from ...formats import tidl
from ...formats.text import refuse_lfs_pointer
from ...formats.tidl.config import GROUPS, QUANTISATION, SIZES, Config
from ...formats.tidl.network import Buffer, Network
from ...results import RunError, RunResult, RunWarning
from ...results.models import LayerSpec, ModelInfo, TensorSpec
from ..base import DUMP_KEYS, INFERENCE_KEYS, Engine, HealthCheck
from ..dumps import choose_layers
from ..prepared import Prepared
from ..setup import ANY_CASE, Collect, Setup, SpecModel
from ..sources import FileResolver
from . import faults, frames

HEALTH_CHECK = "benchfleet-tidl-health-check"  # a file that stands for TI's example on the board


def _cores(value: object) -> object:
    if value != "all" and not (type(value) is int and 0 <= value <= 4):
        raise ValueError(f"expected 0 to 4, or all, got {value!r}")
    return value


def _layer_indices(value: object) -> object:
    """Converts an index, `12-14`, `3+12-14` or `none` to a list of indices. A list stays as it is."""
    if not isinstance(value, str):
        return [value] if type(value) is int else value
    spans = [
        re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", word) for word in re.split(r"[+, ]+", value.strip()) if word != "none"
    ]
    if not all(span and int(span[1]) <= int(span[2] or span[1]) for span in spans):
        raise ValueError(f"expected layers such as 12-14, or none, got {value!r}")
    return [index for span in spans if span for index in range(int(span[1]), int(span[2] or span[1]) + 1)]


Cores = Annotated[int | Literal["all"], BeforeValidator(_cores), ANY_CASE]
Heap = Annotated[int, BeforeValidator(parse_size), Field(gt=0, lt=2**31)]
WholePercent = Annotated[int, Field(ge=0, le=100)]


class Options(SpecModel):
    eves: Cores | None = None
    dsps: Cores | None = None
    dsp_layers: Annotated[list[int], BeforeValidator(_layer_indices), ANY_CASE] | None = None
    double_buffer: bool | None = None
    network_heap: Heap | None = None
    param_heap: Heap | None = None
    quant_history_1: WholePercent | None = None
    quant_history_2: WholePercent | None = None
    quant_margin: WholePercent | None = None
    file_channels: Annotated[int, Field(ge=1)] | None = None


class Tidl(Engine):
    options_type = Options
    models = "a TIDL configuration or network"
    suffixes = ".txt", ".cfg", ".bin"
    kinds = ("tidl",)
    spec_keys = INFERENCE_KEYS | DUMP_KEYS
    hints: ClassVar = {
        "collect.profile": "AM57x has no per-layer timing, since TIDL times only whole frames; `collect.layers` works",
        "timing": "see options.eves and options.double_buffer",
    }
    runner_lists_keys = False

    def inspect(self, model: Path) -> ModelInfo:
        config = Config(model) if _is_network(model) else tidl.config.read(model)
        network = tidl.network.read(model if _is_network(model) else config.find("netBinFile"))
        groups = _groups(config, network)
        layers = []
        for layer in network.layers:
            row = LayerSpec(str(layer.index), layer.type, shape=None, output=None, group=groups.get(layer.index, 0))
            layers += [
                replace(row, shape=buffer.shape, output=buffer.name, dtype=buffer.dtype) for buffer in layer.outputs
            ] or [row]
        inputs, outputs = (
            [TensorSpec(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in _tensors(role, buffers)]
            for role, buffers in (("input", network.inputs), ("output", network.outputs))
        )
        return ModelInfo(inputs, outputs, layers)

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        if options.eves == 0 == options.dsps:
            raise BadInput("options.eves and options.dsps are both 0", "conflict")
        path = sources.locate(setup.model)
        settings = options.model_dump(include={"eves", "dsps", "double_buffer", "network_heap", "param_heap"})
        settings["must_split"] = bool(options.dsp_layers)
        if path.name == HEALTH_CHECK:
            settings |= {"health_check": True, "dsp_layers": [], "quantisation": {}}
            return Prepared(files={}, settings=settings, conditions={}, kinds=["tidl"])
        if _is_network(path) and path.with_suffix(".xml").exists():
            raise BadInput(
                f"{path} has only weights; run {path.with_suffix('.xml')}, which has their model", "invalid_file"
            )
        if _is_network(path):
            raise BadInput(f"{path} has no weights or frames; run the configuration file that names it", "invalid_file")
        config = sources.memoize((path, Config), lambda: tidl.config.read(path))
        network = sources.memoize((path, Network), lambda: tidl.network.read(config.find("netBinFile")))
        input_buffer = _checked_input(config, network)
        dsp_layers = _dsp_layers(config, network, options)
        warnings = _ignored_sizes(config, input_buffer)
        frames_blob = sources.memoize(
            (path, setup.seed, repr(setup.inputs), options.file_channels),
            lambda: sources.blob_of(frames.read(setup, config, input_buffer, options.file_channels, sources)),
        )
        model_files = {"network": config.find("netBinFile"), "parameters": _checked_parameters(config, network)}
        files = {**{f"{role}.bin": sources.blob(file) for role, file in model_files.items()}, "frames.y": frames_blob}
        frame_count = frames_blob.size // input_buffer.size

        overrides = options.quant_history_1, options.quant_history_2, options.quant_margin
        quantisation = {key: config.values[key] for key in QUANTISATION if key in config.values}
        quantisation |= {key: value for key, value in zip(QUANTISATION, overrides, strict=True) if value is not None}
        settings |= {
            **{role: f"{role}.bin" for role in model_files},
            "frames": {"file": "frames.y", "dtype": input_buffer.dtype, "shape": [frame_count, *input_buffer.shape]},
            "outputs": _tensors("output", network.outputs),
            "layers": [layer.index for layer in network.computing],
            "dsp_layers": dsp_layers,
            "quantisation": quantisation,
        }
        if setup.collect.layers or (
            config.values.get("enableTrace") and "layers" not in setup.collect.model_fields_set
        ):
            settings["dump"] = _dump(
                setup if setup.collect.layers else setup.model_copy(update={"collect": Collect(layers=["*"])}), network
            )
        conditions = {
            "model_sha256": hashlib.sha256(
                (files["network.bin"].sha256 + files["parameters.bin"].sha256).encode()
            ).hexdigest(),
            "model_precision": "int8",
            "inputs_sha256": frames_blob.sha256,
            **{f"{role}_file": str(file) for role, file in model_files.items()},
            "frames": frame_count,
            "shapes": {frames.NAME: [1, *input_buffer.shape]},
            "quantisation": dict(zip(QUANTISATION, (20, 5, 0), strict=True)) | quantisation,
        }
        frame = {
            "dtype": input_buffer.dtype,
            "shape": [1, *input_buffer.shape],
            "raw_size": frames.raw_size(input_buffer, options.file_channels),
        }
        return Prepared(
            files,
            settings,
            conditions,
            kinds=["tidl"],
            batch=1,
            warnings=warnings,
            inputs={frames.NAME: frame},
            outputs=[output["name"] for output in settings["outputs"]],
        )

    def interpret(self, journal: Journal) -> RunResult:
        from ...journal import passes
        from ...journal.readers import read_settings

        if not journal.find("trace") and read_settings(journal).engine.get("health_check"):
            return RunResult(warnings=passes.recorded_warnings(journal))
        return passes.interpret(journal)

    def explain(self, error: RunError, journal: Journal) -> RunError:
        """Replaces the error of a run that TIDL ended with one that says what to do."""
        return faults.explain(
            error, journal.output(), any(header["name"] == "dump" for header in journal.headers("pass"))
        )

    def health_check(self, folder: Path, kind: str) -> HealthCheck:
        """Returns a spec that runs TI's example on the board. Its known output is there too, so the runner compares."""
        (folder / HEALTH_CHECK).touch()
        return {"model": str(folder / HEALTH_CHECK)}, {}


ENGINE = Tidl()


def _is_network(model: PurePath) -> bool:
    return model.suffix.lower() == ".bin"


def _tensors(role: str, buffers: list[Buffer]) -> list[dict[str, Any]]:
    """Describes the inputs or outputs. A network gives them no names, so they are `ROLE`, `ROLE_1` and so on."""
    return [
        {**buffer.described(), "name": f"{role}_{index}" if index else role} for index, buffer in enumerate(buffers)
    ]


def _groups(config: Config, network: Network) -> dict[int, int]:
    """Returns the group of each layer that computes: the configuration's if it gives one, or else the network's."""
    groups = {layer.index: layer.group for layer in network.computing}
    for index, group in config.values.get(GROUPS, {}).items():
        if index >= len(network.layers):
            raise config.error(GROUPS, f"names layer {index}, but the network ends at {len(network.layers) - 1}")
        if index in groups:
            groups[index] = group
    return groups


def _dsp_layers(config: Config, network: Network, options: Options) -> list[int]:
    """Returns the layers of group 2, which run on a DSP, or none if the network is not split in two."""
    groups = _groups(config, network)
    if options.dsp_layers is not None:
        if unknown := set(options.dsp_layers) - groups.keys():
            raise BadInput(
                f"options.dsp_layers: layer {min(unknown)} does not compute, or is not there; see `benchfleet inspect`",
                "invalid_value",
            )
        if set(options.dsp_layers) == groups.keys():
            raise BadInput("options.dsp_layers has every layer; for a DSP alone, set options.eves = 0", "invalid_value")
        groups = {index: 2 if index in options.dsp_layers else 1 for index in groups}
    if len(set(groups.values())) == 1:
        return []
    if set(groups.values()) != {1, 2}:
        raise BadInput(
            f"{config.path}: the layers are in groups {sorted(set(groups.values()))}; use 1 for EVE and 2 for DSP",
            "invalid_value",
        )
    writers = {buffer.id: layer.index for layer in network.computing for buffer in layer.outputs}
    for layer in network.computing:
        for source in (writers[id] for id in layer.inputs if id in writers):
            if groups[source] > groups[layer.index]:
                raise BadInput(
                    f"{config.path}: layer {layer.index} is in group 1 but reads layer {source} of group 2, "
                    "which runs later",
                    "invalid_value",
                )
    return [index for index, group in groups.items() if group == 2]


def _checked_input(config: Config, network: Network) -> Buffer:
    """Returns the network's one input. Raises if it has several, or a batch."""
    input_buffer, *others = network.inputs
    if others or any(buffer.batch != 1 for buffer in (input_buffer, *network.outputs)):
        raise config.error(
            "netBinFile", "names a network with several inputs or a batch; benchfleet feeds one frame", "unsupported"
        )
    return input_buffer


def _ignored_sizes(config: Config, input_buffer: Buffer) -> list[RunWarning]:
    """Warns of sizes in the configuration that differ from the network's.

    TIDL takes the sizes from the network, and asks only that the configuration's are above zero.
    """
    warnings = []
    for key, size in zip(SIZES, input_buffer.shape, strict=True):
        if config.values.get(key, size) != size:
            takes = f"{format_shape(input_buffer.shape)} (channels, height, width)"
            error = config.error(key, f"is {config.values[key]}, but the network takes {takes}")
            if not config.values[key]:
                raise error
            warnings.append(RunWarning("size_ignored", f"{error}. Frames are read at the network's size."))
    return warnings


def _checked_parameters(config: Config, network: Network) -> Path:
    """Returns the parameter file. Raises if it is too small for the network's weights."""
    path = config.find("paramsBinFile")
    least = sum(layer.weight_bytes for layer in network.layers)
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) < max(least, 1) or path == config.find("netBinFile"):
        raise config.error(
            "paramsBinFile",
            f"names {path}, of {size:,} bytes, which is cut short or not this network's: its weights take {least:,}",
        )
    return path


def _dump(setup: Setup, network: Network) -> dict[str, Any]:
    """Returns the settings of the dump pass: the tensors to keep, and the layout of every buffer."""
    aliases = {buffer.name: str(layer.index) for layer in network.computing for buffer in layer.outputs}
    tensors = [
        {**buffer.described(), "id": buffer.id, "height": buffer.shape[1], "width": buffer.shape[2]}
        for buffer in network.buffers.values()
    ]
    return {"names": choose_layers(setup, aliases, []), "tensors": tensors}

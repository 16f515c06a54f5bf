"""The contract of an engine's client side. docs/engines.md is its guide."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, ClassVar

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob

from ..results import RunError, RunResult
from ..results.models import ModelInfo
from .binding import Binding
from .dumps import choose_layers, outputs_before
from .prepared import Prepared
from .setup import Setup, SpecModel, with_paths
from .sources import FileResolver, identity

# Sets of spec keys that an engine can declare. All engines take the keys that say when, where and how often to run.
PROCESS_KEYS = frozenset({"timing.timeout", "timing.cool_to", "timing.cool_timeout"})
INFERENCE_KEYS = PROCESS_KEYS | {
    *("timing.warmup", "timing.duration", "timing.iterations", "timing.idle", "timing.rate", "timing.deadline"),
    *("timing.build_timeout", "timing.unstable_above", "inputs", "tolerance", "data", "collect.inputs"),
}
PROFILE_KEYS = frozenset({"collect.profile"})
DUMP_KEYS = frozenset({"collect.layers"})
GENERATE_KEYS = frozenset({"generate", "collect.logits"})  # for an `OnnxEngine`

GENERATE_HINT = "To time that, give it [generate], as with --set generate.new_tokens=32."

HealthCheck = tuple[dict[str, Any], dict[str, list[float]]]  # a short spec, and its outputs' right values


class Engine:
    """The client side of an engine: declares what it supports, and prepares its runner's files and settings.

    The core refuses whatever is not declared. An engine for a format of its own need only implement `inspect`.
    """

    options_type: ClassVar[type[SpecModel]] = SpecModel  # the spec's `[options]`
    models: ClassVar[str] = "a model"  # what it takes, for messages
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files for which it is the default engine
    takes_folders: ClassVar[bool] = False
    needs_model: ClassVar[bool] = True
    kinds: ClassVar[tuple[str, ...]] = ("cpu",)  # of device. A selector that names none means the first
    spec_keys: ClassVar[Collection[str]] = INFERENCE_KEYS
    hints: ClassVar[Mapping[str, str]] = {}  # what to do in place of an unsupported key, or any key of a table
    metrics: ClassVar[Sequence[str]] = ()  # the names or patterns of those that its runner adds
    warnings: ClassVar[Sequence[str]] = ()  # the codes of those that its runner adds
    describes_layers: ClassVar[bool] = False  # whether a run records its layers without a profile
    half_options: ClassVar[Mapping[str, Any]] = {}  # what it must be told to compute a float16 model in float16
    rebuild_settings: ClassVar[Mapping[str, Any]] = {}  # the settings that make it build anew, where it has them
    # False for the first release's engines, whose older runners list no keys. They use `Prepared.features`.
    runner_lists_keys: ClassVar[bool] = True

    def recognises(self, model: PurePath) -> bool:
        """Tells whether this is the default engine of a file or folder, which may not exist."""
        return model.suffix.lower() in self.suffixes

    def inspect(self, model: Path) -> ModelInfo:
        """Returns a model's inputs, outputs and layers, without running it."""
        raise BadInput(
            "this engine does not read models; `benchfleet run --dry-run` shows what it would do", "unsupported"
        )

    def prepare(self, setup: Setup, options: Any, sources: FileResolver) -> Prepared:
        """Checks one point of a spec, and returns what its run needs. `options` is an instance of `options_type`."""
        path = sources.locate_model(setup.model)
        model = sources.memoize((path, type(self)), lambda: self.inspect(path))
        files = sources.blobs(path, name := f"model/{path.name}")
        return self.prepare_files(setup, options, sources, model, files, name)

    def prepare_files(
        self, setup: Setup, options: Any, sources: FileResolver, model: ModelInfo, files: dict[str, Blob], name: str
    ) -> Prepared:
        """Fits the spec's inputs and dumps to a model. The runner gets its `files`, and loads the one called `name`."""
        outputs = [tensor.name for tensor in model.outputs]
        binding = Binding(model.inputs, setup, sources, outputs)
        tensors = {layer.output: layer.output.lstrip("/") for layer in model.layers if layer.output}
        settings: dict[str, Any] = {"model": name, "inputs": binding.inputs, "output_names": outputs}
        if setup.collect.layers:
            settings["dump"] = choose_layers(setup, tensors, outputs)
        settings["outputs_before"] = outputs_before(list(tensors), outputs, outputs + settings.get("dump", []))
        prepared = binding.prepared(files, settings, {"model_sha256": identity(files)}, list(self.kinds))
        prepared.outputs = outputs
        return add_options(prepared, options, sources)

    def health_check(self, folder: Path, kind: str) -> HealthCheck | None:
        """Returns what `doctor` runs on a kind of device, or None. Its files go to `folder`."""
        return None

    # A coordinator loads no plug-in, so only a built-in engine can override the two methods below.

    def interpret(self, journal: Journal) -> RunResult:
        """Reads the journal of an attempt that ended without an error."""
        from ..journal import passes

        return passes.interpret(journal)

    def explain(self, error: RunError, journal: Journal) -> RunError:
        """Returns a better error than the runner's, if the run's log gives one."""
        return error

    def can_saturate(self, conditions: Mapping[str, Any]) -> bool:
        """Tells whether a run summed the products of 8-bit integers in 16 bits."""
        return False


def add_options(prepared: Prepared, options: SpecModel, sources: FileResolver) -> Prepared:
    """Adds the options to the runner's settings and to the conditions, and ships the files that they name."""
    numbers = itertools.count()

    def ship(reference: str) -> str:
        path = sources.locate_model(reference)
        name = f"options/{next(numbers)}/{path.name}"
        prepared.files = prepared.files | sources.blobs(path, name)
        return name

    def content_hash(reference: str) -> str:
        return identity(sources.blobs(sources.locate_model(reference), ""))

    prepared.settings["options"] = with_paths(options, ship)
    prepared.conditions["options"] = with_paths(options, content_hash)
    return prepared

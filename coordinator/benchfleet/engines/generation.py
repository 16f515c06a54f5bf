"""Prepares an ONNX model to generate tokens: checks it, and tells the runner's loop what goes into each input."""

import re
import struct
from typing import Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob

from ..analysis.metrics import GENERATION_METRICS
from ..formats import decoder, model_kinds
from ..formats.decoder import COMPUTED, ENCODED, ENCODER_MASK, LOGITS, TOKENS, Limits
from ..formats.onnx_model import Declared
from ..journal.dtypes import is_extended
from ..results import RunWarning
from ..results.models import TensorSpec
from . import decoder_files, prompts
from .binding import Binding, input_file_name
from .onnx_files import declared_by, files_of
from .prepared import METRICS, Prepared
from .prompts import Rows
from .setup import Generate, Setup
from .sources import FileResolver, identity

PROMPT = "prompt"
# The configuration's names for the most positions that a decoder takes.
_CONTEXT_KEYS = "context_length", "max_target_positions", "max_position_embeddings", "n_positions", "n_ctx"


def prepare(setup: Setup, sources: FileResolver, kinds: list[str]) -> Prepared:
    """Returns the files, settings and conditions that all engines share."""
    return _Model(setup, sources).prepared(kinds)


def tokens_input(rows: Rows, sources: FileResolver, dtype: str = "int64") -> tuple[dict[str, Any], Blob]:
    """Stores token ids, and returns the runner's description of them, with their blob."""
    code = {"int64": "q", "int32": "i"}[dtype]
    blob = sources.blob_of(b"".join(struct.pack(f"<{len(row)}{code}", *row) for row in rows))
    return {"dtype": dtype, "shape": [len(rows), len(rows[0])], "file": input_file_name(blob)}, blob


class _Model:
    def __init__(self, setup: Setup, sources: FileResolver) -> None:
        self._setup, self._sources, self._generate = setup, sources, setup.generate or Generate()
        if (path := sources.locate_model(setup.model)).is_file():
            model_kinds.refuse_others(path, model_kinds.ONNX)
        self._found = decoder_files.find(setup.model, sources)
        self._graphs = {stage: declared_by(reference, sources) for stage, reference in self._found.graphs.items()}
        self._tokens = _check_decoder(setup.model, self._graphs)
        self._config = sources.memoize((setup.model, "config"), self._found.config)
        self._limits = sources.cached_metadata(
            sources.locate(self._found.graphs["decode"]), Limits, decoder.read_limits
        )
        self._batch = self._batch_size()
        self._files: dict[str, Blob] = {}
        self._inputs: dict[str, Any] = {}
        self._dims = [size for size in (self._tokens.shape or [])[:1] if isinstance(size, str)]
        self._warnings: list[RunWarning] = []

    def prepared(self, kinds: list[str]) -> Prepared:
        generate, graphs = self._generate, self._graphs
        stages = {stage: self._stage(stage) for stage in graphs}
        model_sha256 = identity(self._files)
        prompt_tokens = self._bind_inputs()
        filled = set(stages["encoder"]["feeds"].values()) if "encoder" in stages else set()
        caches = [tensor for tensor in graphs["prefill"].inputs if decoder.is_cache(tensor.name)]
        sizes = {"prompt_tokens": prompt_tokens, "new_tokens": generate.new_tokens}
        loop = {
            "stages": stages,
            "empty": {
                cache.name: [cache.dtype, self._empty_shape(cache)] for cache in caches if cache.name not in filled
            },
            "logits": self._setup.collect.logits,
            **sizes,
        }
        if ignored := sorted(self._setup.dims.keys() - set(self._dims)):
            message = f"dims.{ignored[0]} would have no effect; set generate.prompt_tokens and generate.new_tokens"
            raise BadInput(message, "no_effect")
        conditions: dict[str, Any] = {
            "model_sha256": model_sha256,
            "model_precision": (precision := self._precision()),
            "generate": {**sizes, "batch": self._batch, "random_prompt": self._is_random},
            "shapes": {name: given["shape"] for name, given in self._inputs.items()},
        }
        if re.search("int|fp[48]", precision):
            conditions["quantised"] = "weights and activations" if self._limits.quantises_activations else "weights"
        return Prepared(
            files=self._files,
            settings={"generate": loop, "inputs": self._inputs},
            conditions=conditions,
            kinds=kinds,
            batch=self._batch,
            warnings=self._warnings,
            dims=self._dims,
            metrics=[*METRICS, *GENERATION_METRICS, "energy_per_token_mj"],
        )

    def _batch_size(self) -> int:
        """Returns generate.batch, which the model's own name for that dimension can set too."""
        declared = (self._tokens.shape or [None])[0]
        by_name = self._setup.dims.get(declared) if isinstance(declared, str) else None
        sizes = {size for size in (self._generate.batch, by_name) if size is not None}
        if len(sizes) > 1 or 0 in sizes:
            raise BadInput(f"generate.batch and dims.{declared} must be one size, of 1 or more", "conflict")
        if isinstance(declared, int) and sizes - {declared}:
            raise BadInput(f"generate.batch: {self._setup.model} takes only a batch of {declared}", "invalid_value")
        return declared if isinstance(declared, int) else min(sizes, default=1)

    def _stage(self, stage: str) -> dict[str, Any]:
        """Adds a stage's files, and returns its description for the runner. Stages that are one file share it."""
        graphs, reference = self._graphs, self._found.graphs[stage]
        folder = next(name for name, other in self._found.graphs.items() if other == reference)
        files = files_of(reference, self._sources.locate(reference), self._sources)
        self._files |= {f"{folder}/{name}": blob for name, blob in files.items()}
        inputs, outputs = graphs[stage].inputs, [tensor.name for tensor in graphs[stage].outputs]
        takers = {tensor.name for later in ("prefill", "decode") for tensor in graphs[later].inputs}
        caches = {decoder.present_of(name): name for name in takers if decoder.is_cache(name)}
        feeds = {name: caches[name] for name in outputs if name in caches}
        if stage == "encoder" and ENCODED in takers:
            feeds[next((name for name in outputs if "hidden" in name), outputs[0])] = ENCODED
        lasting = [name for name in feeds.values() if decoder.is_of_encoder(name)]
        if stage == "decode":  # a merged decoder gives dummies for those
            feeds, lasting = {output: name for output, name in feeds.items() if name not in lasting}, []
        computed = (
            {} if stage == "encoder" else {t.name: [COMPUTED[t.name], t.dtype] for t in inputs if t.name in COMPUTED}
        )
        return {
            "file": f"{folder}/{next(iter(files))}",
            "computed": computed,
            "carried": [tensor.name for tensor in inputs if tensor.name not in computed],
            "feeds": feeds,
            "kept": lasting if stage == "prefill" else [],
            "logits": None if stage == "encoder" else LOGITS,
        }

    def _bind_inputs(self) -> int:
        """Adds the prompt and the encoder's inputs, and returns the prompt's length.

        The prompt goes to an encoder that takes tokens, and otherwise to the decoder.
        """
        generate, setup, encoder = self._generate, self._setup, self._graphs.get("encoder")
        given = list(encoder.inputs) if encoder else []
        reads_text = any(tensor.name in TOKENS for tensor in given)
        start = prompts.start_tokens(self._config) if encoder else []
        starts_bare = bool(encoder) and (reads_text or not (generate.prompt or generate.prompt_tokens))
        if starts_bare and not start:
            raise BadInput(f"{setup.model} needs a config.json with a decoder_start_token_id, as an int", "not_found")
        if starts_bare and not reads_text:
            generate = generate.model_copy(update={"prompt": start})
        self._is_random = generate.prompt is None
        first = start[0] if start and not reads_text else None
        self._check_context(len(start) if reads_text else generate.prompt_tokens or 1)  # before a long one is made
        rows = prompts.prompt(generate, self._found, self._batch, self._vocabulary(), setup.seed, first)
        self._add_tokens(PROMPT, for_decoder := [start] * self._batch if reads_text else rows)
        self._check_context(len(for_decoder[0]))
        if reads_text:
            masks = [tensor for tensor in self._graphs["decode"].inputs if tensor.name == ENCODER_MASK]
            for tensor in [tensor for tensor in given if tensor.name in COMPUTED] + masks:
                ones = [[1] * len(row) for row in rows]
                self._add_tokens(tensor.name, rows if tensor.name in TOKENS else ones, tensor.dtype)
        self._bind_encoder([tensor for tensor in given if tensor.name not in self._inputs])
        return len(rows[0])

    def _add_tokens(self, name: str, rows: Rows, dtype: str = "int64") -> None:
        self._inputs[name], blob = tokens_input(rows, self._sources, dtype)
        self._files[input_file_name(blob)] = blob

    def _bind_encoder(self, tensors: list[TensorSpec]) -> None:
        """Binds inputs such as Whisper's features as any model's are, from files or generated."""
        setup = self._setup
        if unknown := sorted(setup.inputs.keys() - {tensor.name for tensor in tensors}):
            message = f"inputs.{unknown[0]}: with [generate], only an encoder's features are given; see generate.prompt"
            raise BadInput(message, "no_effect")
        if not tensors:
            return
        sizes: dict[Any, int] = {tensor.shape[0]: self._batch for tensor in tensors if tensor.shape}
        if "num_mel_bins" in self._config:  # Whisper's exporter leaves these open, though only one size works
            frames = 2 * self._config.get("max_source_positions", 1500)
            sizes |= {"feature_size": self._config["num_mel_bins"], "encoder_sequence_length": frames}
        dims = {name: size for name, size in sizes.items() if isinstance(name, str)} | setup.dims
        binding = Binding(tensors, setup.model_copy(update={"dims": dims}), self._sources)
        self._inputs |= binding.inputs
        self._files |= binding.files
        self._dims += binding.symbols
        self._warnings += binding.warnings

    def _vocabulary(self) -> int | None:
        logits = next(tensor for tensor in self._graphs["decode"].outputs if tensor.name == LOGITS)
        sizes = self._limits.vocabulary, (logits.shape or [None])[-1], self._config.get("vocab_size")
        return next((size for size in sizes if type(size) is int), None)

    def _check_context(self, prompt_tokens: int) -> None:
        configured = next((size for key in _CONTEXT_KEYS if type(size := self._config.get(key)) is int), None)
        context = min(filter(None, [configured, self._limits.context]), default=None)
        check_context(prompt_tokens, self._generate.new_tokens, context)

    def _empty_shape(self, cache: TensorSpec) -> list[int]:
        """Returns a cache's shape before the first token. Unless it is named, its length is the last axis but one."""
        declared = cache.shape or []
        names = {axis: size for axis, size in enumerate(declared) if not isinstance(size, int)}
        lengths = [axis for axis, name in names.items() if re.search("seq|past|len", name or "")] or [len(declared) - 2]
        if len(declared) < 2 or lengths[0] not in names:
            message = f"the cache {cache.name} of {self._setup.model} has a fixed or unknown shape"
            raise BadInput(f"{message}; export it with a length that can grow", "unsupported")
        batch_axis = next((axis for axis, name in names.items() if name in self._dims[:1]), 0)
        sizes = {batch_axis: self._batch, lengths[0]: 0}
        return [
            size if isinstance(size, int) else sizes[axis] if axis in sizes else self._cache_size(cache, axis)
            for axis, size in enumerate(declared)
        ]

    def _cache_size(self, cache: TensorSpec, axis: int) -> int:
        """Returns the size of a cache's heads, or their number, where its graph leaves that open."""
        shape = cache.shape or []
        name, config = str(shape[axis]), self._config
        self._dims.append(name)
        heads = config.get("num_attention_heads")
        if axis == len(shape) - 1:
            size = (
                config.get("head_size") or config.get("head_dim") or (heads and config.get("hidden_size", 0) // heads)
            )
        else:
            size = config.get("num_key_value_heads") or heads
        if not (size := self._setup.dims.get(name, size)):
            message = f"the cache {cache.name} has the dimension {name}, and no configuration beside the model has it"
            raise BadInput(f"{message}; set it with `dims.{name}=N`", "missing_argument")
        return int(size)

    def _precision(self) -> str:
        precisions = [name for graph in self._graphs.values() for name in graph.precisions]
        if any(graph.integer_ops for graph in self._graphs.values()):
            precisions.append("int4" if (self._limits.bits or 8) < 8 else "int8")
        return "+".join(dict.fromkeys(precisions)) or "fp32"


def check_context(prompt_tokens: int, new_tokens: int, context: int | None) -> None:
    """Refuses a request that is longer than the model's context. The last new token is never fed back."""
    if context and prompt_tokens + new_tokens - 1 > context:
        raise BadInput(
            f"a prompt of {prompt_tokens:,} tokens and {new_tokens:,} new ones are past the model's context of "
            f"{context:,}; shorten the prompt, or lower generate.new_tokens",
            "invalid_value",
        )


def _check_decoder(model: str, graphs: dict[str, Declared]) -> TensorSpec:
    """Refuses what is no decoder that the loop can drive. Returns the input that takes the prompt."""
    for stage in "prefill", "decode":
        inputs = {tensor.name: tensor for tensor in graphs[stage].inputs}
        outputs = {tensor.name for tensor in graphs[stage].outputs}
        if not (inputs.keys() & TOKENS and LOGITS in outputs):
            raise BadInput(
                f"{model} is no decoder, which takes input_ids and gives logits; run it without [generate]",
                "unsupported",
            )
        caches = [name for name in inputs if decoder.is_cache(name)]
        if stage == "decode" and not caches:
            raise BadInput(
                f"{model} is no decoder with a cache: it has no input past_key_values; export it with a task that ends "
                "in -with-past, or run it without [generate]",
                "unsupported",
            )
        known = {*COMPUTED, *caches, *([ENCODED] if "encoder" in graphs else [])}
        if "encoder" in graphs and any(tensor.name in TOKENS for tensor in graphs["encoder"].inputs):
            known.add(ENCODER_MASK)
        if unknown := [name for name in inputs if name not in known]:
            raise BadInput(f"{model} has the input {unknown[0]}, and [generate] cannot fill that", "unsupported")
        if stale := [
            name for name in caches if not (decoder.is_of_encoder(name) or decoder.present_of(name) in outputs)
        ]:
            message = (
                f"{model} takes the cache {stale[0]}, and has no output {decoder.present_of(stale[0])} to renew it"
            )
            raise BadInput(message, "unsupported")
    first = graphs["prefill"]
    if odd := next((tensor for tensor in first.inputs + first.outputs if is_extended(tensor.dtype)), None):
        raise BadInput(f"{odd.name} of {model} is of {odd.dtype}; export it in float32 or float16", "unsupported")
    tokens = next(tensor for tensor in first.inputs if tensor.name in TOKENS)
    if isinstance(length := (tokens.shape or [None])[-1], int):
        message = f"{model} takes only {length} token{'s' * (length > 1)} at a time, so it cannot read a prompt"
        raise BadInput(f"{message}; export it with a length that can vary", "unsupported")
    return tokens

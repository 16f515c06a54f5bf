"""The types of the JSON request that an agent sends to a runner.

Import this module, and each engine's `settings`, only under TYPE_CHECKING: Python 3.5 cannot parse them.
"""

from __future__ import annotations

from typing import Any, TypedDict


class Timing(TypedDict, total=False):
    """How long the timing loop runs. It goes on until both the duration and the iterations are met."""

    warmup_s: float
    duration_s: float
    iterations: int
    idle_s: float
    rate: float  # queries a second; only in a fixed-rate run
    deadline_s: float  # only with a rate


class CudaTiming(TypedDict, total=False):
    """How the CUDA loop passes queries through the GPU."""

    streams: int
    in_flight: int
    transfers: bool
    cuda_graph: bool
    spin_wait: bool


class Location(TypedDict):
    """A path in one of the agent's datasets, or among the job's own files if `dataset` is empty."""

    dataset: str
    path: str


class Data(TypedDict, total=False):
    """The samples of the data pass."""

    files: list[Location]  # empty if the samples came with the job
    archive: str  # the tar file of what came with the job, if anything did
    labels: Location | None
    label_array: str | None
    output: str | None
    outputs: list[str]
    limit: int | None
    whole: bool  # a sample is a whole input, not a row of the batch
    ports: dict[str, dict[str, Any]] | None  # each input's tensor spec for one sample
    keep: list[str]  # only to fetch samples: the names of those whose inputs to record
    # `data.locate` adds these.
    paths: list[str]
    labels_path: str | None
    root: str


class Stage(TypedDict):
    """One graph's part in generating: the encoder, the pass over the prompt, or each later step."""

    file: str
    computed: dict[str, list[str]]  # the inputs that the loop makes, each with its kind and its type
    carried: list[str]  # the inputs that are given, or that an earlier step computed
    feeds: dict[str, str]  # the input that each output goes to
    kept: list[str]  # of those inputs, the ones that no later step replaces
    logits: str | None


class Generate(TypedDict, total=False):
    """How to generate tokens. The prompt is one of the run's inputs."""

    stages: dict[str, Stage]  # `prefill`, `decode`, and perhaps `encoder`
    empty: dict[str, Any]  # the type and shape of each empty cache
    prompt_tokens: int
    new_tokens: int
    logits: bool  # whether to record them
    forced: dict[str, Any]  # an input's description: the tokens to feed back while the logits are recorded


class Settings(TypedDict, total=False):
    """The keys of a task's settings that mean the same for every engine."""

    seed: int
    batch: int | None
    timing: Timing
    profile: bool
    keep_inputs: bool
    data: Data  # only if there is a data pass
    generate: Generate  # only for that workload


class GpuSettings(Settings, total=False):
    """The settings of an engine that uses the CUDA loop."""

    cuda: CudaTiming
    driver: str | None
    start_delay: float  # seconds before the warm-up; may be absent


class Request(TypedDict, total=False):
    """One run, and what the runner needs to know of its host."""

    engine: str
    settings: Any  # the engine's own subclass of Settings
    device: str  # such as `cpu` or `cuda:0`
    facts: dict[str, str]
    cores: int
    cache: str  # the folder of the BuildCache
    # These three map the names in the agent's config to paths.
    plugins: dict[str, str]
    programs: dict[str, str]
    datasets: dict[str, str]
    spec_keys: list[str]  # those that the engine's SPEC_KEYS must have
    action: str  # only in place of a run: the function of the engine's module to call, such as `recover`
    build_on: int  # only in a request to build a TensorRT engine: the GPU's ordinal

"""The options of the TensorRT engine. The values of TensorRT's enumerations keep their names, in lower case."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from benchfleet_protocol.util.units import parse_size

from ..setup import ANY_CASE, BackEnd, LocalPath, Names, Seconds, Shape, SpecModel, Texts

TYPES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    **{name: name for name in ("int4", "int8", "int32", "int64", "uint8", "bool")},
}
LAYOUTS = "linear chw2 chw4 chw16 chw32 cdhw32 hwc hwc8 hwc16 dhwc dhwc8 dla_linear dla_hwc4".split()  # noqa: SIM905


def _split_words(value: object) -> object:
    """Takes `fp16+int8` or `fp16,int8` for a list."""
    return value.replace(",", "+").split("+") if isinstance(value, str) else value


def _format(text: str) -> str:
    """Checks a tensor's format, and returns it as `TYPE:LAYOUT+LAYOUT`."""
    name, _, layouts = text.strip().lower().partition(":")
    layout_names = ["linear" if layout in ("chw", "") else layout for layout in layouts.split("+")]
    if name not in TYPES or not set(layout_names) <= set(LAYOUTS):
        raise ValueError(f"expected a type and layouts, as in fp16:chw or int8:chw4+chw32, got {text}")
    return f"{name}:{'+'.join(layout_names)}"


def _streaming_budget(value: object) -> object:
    is_share = isinstance(value, str) and re.fullmatch(r"(100(\.0*)?|\d\d?(\.\d*)?)%", value)
    return value if is_share or value == "auto" else parse_size(value)


Size = Annotated[int, BeforeValidator(parse_size), Field(lt=2**53)]
Precision = Annotated[Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4"], ANY_CASE]
Type = Annotated[Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4", "int32", "int64", "uint8", "bool"], ANY_CASE]
Formats = Annotated[
    list[Annotated[str, AfterValidator(_format)]],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
]
Flag = Literal[
    "direct_io",
    "disable_compilation_cache",
    "disable_timing_cache",
    "enable_tactic_heuristic",
    "error_on_timing_cache_miss",
    "exclude_lean_runtime",
    "refit",
    "safety_scope",
    "version_compatible",
    "weight_streaming",
]
Pool = Literal["dla_managed_sram", "dla_local_dram", "dla_global_dram", "tactic_shared_memory"]
Tactics = Literal["cublas", "cublas_lt", "cudnn", "edge_mask_convolutions", "jit_convolutions"]


class Profile(SpecModel):
    min_shapes: dict[str, Shape] = Field(default_factory=dict)
    opt_shapes: dict[str, Shape] = Field(default_factory=dict)
    max_shapes: dict[str, Shape] = Field(default_factory=dict)


class Loading(SpecModel):
    """The options that a built engine takes too."""

    driver: BackEnd | None = None
    plugins: Texts = Field(default_factory=list)
    optimization_profile: Annotated[int, Field(ge=0, le=1000)] = 0
    keep_engine: bool = False
    allocation: Annotated[Literal["static", "profile", "runtime"], ANY_CASE] = "static"
    weight_streaming_budget: Annotated[int | str, BeforeValidator(_streaming_budget)] | None = None
    persistent_cache: Annotated[float, Field(ge=0, le=1)] = 0.0
    temporary_files: list[Literal["in_memory", "temporary"]] | None = None
    start_delay: Seconds = 0.0


class Options(Loading, Profile):
    precision: Annotated[list[Precision], BeforeValidator(_split_words)] = Field(default_factory=list)
    strongly_typed: bool = False
    tf32: bool = True
    sparsity: bool = False
    calibration_cache: LocalPath | None = None
    workspace: Size | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    timing_cache: bool | LocalPath = False
    gpu_fallback: bool = False
    cache: bool = True
    best: bool = False
    dummy_scales: bool = False
    dla_defaults: bool = False
    profiles: list[Profile] = Field(default_factory=list)
    calibration_shapes: dict[str, Shape] = Field(default_factory=dict)
    input_formats: Formats = Field(default_factory=list)
    output_formats: Formats = Field(default_factory=list)
    precision_constraints: Annotated[Literal["obey", "prefer"], ANY_CASE] | None = None
    layer_precisions: dict[str, Type] = Field(default_factory=dict)
    layer_output_types: dict[str, Annotated[list[Type], BeforeValidator(_split_words)]] = Field(default_factory=dict)
    layer_devices: dict[str, Annotated[Literal["gpu", "dla"], ANY_CASE]] = Field(default_factory=dict)
    builder_flags: Annotated[list[Annotated[Flag, ANY_CASE]], BeforeValidator(_split_words)] = Field(
        default_factory=list
    )
    memory_pools: dict[Pool, Size] = Field(default_factory=dict)
    tactic_sources: dict[Tactics, bool] = Field(default_factory=dict)
    preview_features: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], bool] = Field(default_factory=dict)
    hardware_compatibility: Annotated[Literal["ampere_plus", "same_compute_capability"], ANY_CASE] | None = None
    aux_streams: Annotated[int, Field(ge=0, le=64)] | None = None
    timing_iterations: Annotated[int, Field(ge=1, le=10**6)] | None = None
    plugin_instance_norm: bool = False
    debug_tensors: Names = Field(default_factory=list)

    @model_validator(mode="after")
    def _consistent(self) -> "Options":
        for key, needs in (
            ("layer_precisions", "precision_constraints"),
            ("layer_output_types", "precision_constraints"),
            ("calibration_shapes", "calibration_cache"),
        ):
            if getattr(self, key) and not getattr(self, needs):
                raise ValueError(f"{key} would have no effect without options.{needs}")
        if self.profiles and (self.min_shapes or self.opt_shapes or self.max_shapes):
            raise ValueError("give profiles, or the shapes of a single one, not both")
        is_compatible = "version_compatible" in self.builder_flags or self.hardware_compatibility == "ampere_plus"
        if self.plugin_instance_norm and is_compatible:
            raise ValueError("plugin_instance_norm does not work in an engine for other versions or other GPUs")
        return self


# Every agent knows the first release's options, below.
# The others are sent only when they are set, and only to an agent that has `FEATURE`.
FEATURE = "tensorrt_options"
FIRST_LOADING = {"driver", "plugins", "optimization_profile", "keep_engine"}
FIRST_BUILD = {
    *("precision", "strongly_typed", "tf32", "sparsity", "calibration_cache", "workspace", "optimization_level"),
    *("timing_cache", "gpu_fallback"),
}


def split_options(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings for loading an engine, and those for building it, less the shapes."""
    values = options.model_dump(include=FIRST_LOADING | FIRST_BUILD) | options.model_dump(exclude_defaults=True)
    not_for_building = {*Loading.model_fields, *Profile.model_fields, "profiles", "cache"}
    loading = {key: value for key, value in values.items() if key in Loading.model_fields}
    return loading, {key: value for key, value in values.items() if key not in not_for_building}

"""ONNX Runtime's execution providers: their names, and which of their options a spec may set."""

import re
from typing import NamedTuple

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.suggest import suggest

SUFFIX = "ExecutionProvider"
CPU = "CPU" + SUFFIX
TIDL = "TIDL" + SUFFIX


class OptionNames(NamedTuple):
    """The names of a provider's options in three groups, with spaces between the names."""

    plain: str = ""
    on_agent: str = ""  # these name a file, folder, library or address in memory
    of_tensors: str = ""  # these hold names of tensors, in which a slash does not mean a path


_ALLOCATOR = "gpu_external_alloc gpu_external_free gpu_external_empty_cache"
_STREAM = "has_user_compute_stream user_compute_stream"
_GPU = """
    gpu_mem_limit arena_extend_strategy do_copy_in_default_stream
    tunable_op_enable tunable_op_tuning_enable tunable_op_max_tuning_duration_ms
"""

PROVIDERS = {
    "CUDA": OptionNames(
        f"""{_GPU} cudnn_conv_algo_search cudnn_conv_use_max_workspace cudnn_conv1d_pad_to_nc1d enable_cudnn
        enable_cuda_graph enable_skip_layer_norm_strict_mode prefer_nhwc use_ep_level_unified_stream use_tf32
        fuse_conv_bias sdpa_kernel external_data_loader_reading_threads""",
        f"{_ALLOCATOR} {_STREAM}",
    ),
    "Tensorrt": OptionNames(
        """trt_auxiliary_streams trt_bf16_enable trt_build_heuristics_enable trt_builder_optimization_level
        trt_context_memory_sharing_enable trt_cuda_graph_enable trt_detailed_build_log trt_dla_core trt_dla_enable
        trt_dump_ep_context_model trt_dump_subgraphs trt_engine_cache_enable trt_engine_cache_prefix
        trt_engine_decryption_enable trt_engine_hw_compatible trt_ep_context_embed_mode
        trt_force_sequential_engine_build trt_force_timing_cache trt_fp16_enable trt_int8_enable
        trt_int8_use_native_calibration_table trt_layer_norm_fp32_fallback trt_load_user_initializer
        trt_max_partition_iterations trt_max_workspace_size trt_min_subgraph_size trt_op_types_to_exclude
        trt_preview_features trt_sparsity_enable trt_tactic_sources trt_timing_cache_enable
        trt_weight_stripped_engine_enable""",
        f"""{_STREAM} trt_engine_cache_path trt_engine_decryption_lib_path trt_ep_context_file_path
        trt_external_data_bytestream trt_external_data_bytestream_size trt_extra_plugin_lib_paths
        trt_int8_calibration_table_name trt_onnx_bytestream trt_onnx_bytestream_size trt_onnx_model_folder_path
        trt_timing_cache_path""",
        "trt_profile_min_shapes trt_profile_opt_shapes trt_profile_max_shapes",
    ),
    "NvTensorRTRTX": OptionNames(
        """nv_max_workspace_size nv_max_shared_mem_size nv_dump_subgraphs nv_detailed_build_log nv_cuda_graph_enable
        enable_cuda_graph nv_multi_profile_enable nv_use_external_data_initializer""",
        f"""{_STREAM} nv_onnx_bytestream nv_onnx_bytestream_size nv_external_data_bytestream
        nv_external_data_bytestream_size nv_runtime_cache_path""",
        "nv_profile_min_shapes nv_profile_opt_shapes nv_profile_max_shapes",
    ),
    "TIDL": OptionNames(
        "priority max_pre_empt_delay core_number core_start_idx advanced_options:flow_ctrl",
        "artifacts_folder advanced_options:trace_base_name advanced_options:temp_buffer_dir",
    ),
    "OpenVINO": OptionNames(
        """device_type device_id device_luid precision num_of_threads num_streams model_priority
        enable_opencl_throttling enable_qdq_optimizer enable_causallm disable_dynamic_shapes""",
        "cache_dir load_config context",
        "reshape_input layout",
    ),
    "QNN": OptionNames(
        """backend_type profiling_level rpc_control_latency vtcm_mb htp_performance_mode qnn_context_priority
        htp_graph_finalization_optimization_mode soc_model htp_arch device_id enable_htp_fp16_precision
        offload_graph_io_quantization enable_htp_spill_fill_buffer enable_htp_shared_memory_allocator extended_udma""",
        "backend_path profiling_file_path qnn_saver_path op_packages",
    ),
    "MIGraphX": OptionNames(
        """device_id migraphx_fp16_enable migraphx_bf16_enable migraphx_fp8_enable migraphx_int8_enable
        migraphx_int8_use_native_calibration_table migraphx_exhaustive_tune migraphx_mem_limit
        migraphx_arena_extend_strategy migraphx_max_dynamic_batch migraphx_max_compiled_models
        migraphx_save_compiled_model migraphx_load_compiled_model""",
        """migraphx_int8_calibration_table_name migraphx_model_cache_dir migraphx_save_model_name
        migraphx_load_model_name migraphx_external_alloc migraphx_external_free migraphx_external_empty_cache""",
    ),
    "ROCM": OptionNames(f"{_GPU} device_id miopen_conv_exhaustive_search miopen_conv_use_max_workspace", _ALLOCATOR),
    "CoreML": OptionNames(
        """ModelFormat MLComputeUnits EnableOnSubgraphs SpecializationStrategy ProfileComputePlan
        AllowLowPrecisionAccumulationOnGPU""",
        "ModelCacheDirectory",
    ),
    "CANN": OptionNames(
        """device_id npu_mem_limit arena_extend_strategy enable_cann_graph dump_graphs precision_mode
        op_select_impl_mode optypelist_for_implmode"""
    ),
    "Dnnl": OptionNames("use_arena", "threadpool_args"),
    "WebGpu": OptionNames(on_agent="dawnProcTable webgpuInstance webgpuDevice", of_tensors="forceCpuNodeNames"),
    **dict.fromkeys(
        ("CPU", "ACL", "Azure", "Dml", "Js", "Nnapi", "Rknpu", "SNPE", "VitisAI", "VSINPU", "WebNN", "Xnnpack"),
        OptionNames(),
    ),
}

# An unlisted option, which a later release may add, is refused if its name suggests that it reaches into the agent.
_SUSPECT = "path|lib|dir|folder|file|plugin|load_config|stream|external|context"
_NO_GRAPHS = (
    "a graph replays without the copies to and from the GPU that each timed call includes; "
    'use timing.cuda_graph with `engine="tensorrt"`'
)
_WRONG_IF_ON = {
    **dict.fromkeys(("enable_cuda_graph", "trt_cuda_graph_enable", "nv_cuda_graph_enable"), _NO_GRAPHS),
    "trt_dla_enable": 'a DLA\'s work would be stored as the GPU\'s; use `engine="tensorrt"` `on="kind=dla"`',
}


def full_name(typed: str) -> str:
    """Spells a provider as ONNX Runtime does."""
    short = typed.strip()[: len(typed.strip().lower().removesuffix(SUFFIX.lower()))]
    return next((name for name in PROVIDERS if name.lower() == short.lower()), short) + SUFFIX


def kind(provider: str) -> str:
    """Returns the kind of device that a provider runs on."""
    on_cuda = provider.lower().startswith(("cuda", "tensorrt", "nvtensorrt"))
    return "tidl" if provider == TIDL else "cuda" if on_cuda else "cpu"


def only_launches(provider: str) -> bool:
    """Tells whether a node's call returns before the device has done its work."""
    return kind(provider) == "cuda" or provider.lower().startswith("rocm")


def check_option(provider: str, key: str, value: str) -> None:
    """Refuses an option that reaches into the agent, has no effect or would give a wrong result."""
    plain, on_agent, of_tensors = map(str.split, PROVIDERS.get(provider.removesuffix(SUFFIX), OptionNames()))
    where = f"options.provider_options.{key}"
    if key == "debug_level":
        raise BadInput(f"{where} would distort the times; `collect.layers` collects traces", "unsupported")
    if key == "device_id" and kind(provider) == "cuda":
        raise BadInput(f'{where}: choose the GPU with `on`, as in `on="*/cuda:1"`', "unsupported")
    if provider == CPU:
        raise BadInput(f"{where} would have no effect: the CPU provider takes no options", "no_effect")
    if key in of_tensors:
        return
    suspect = key not in plain and re.search(_SUSPECT, key.lower())
    if key in on_agent or suspect or re.search(r"[/\\]|\.so", value):
        raise BadInput(f"{where}: a spec cannot name a path, library or address on an agent", "unsupported")
    if key in _WRONG_IF_ON and value.lower() not in ("0", "false"):
        raise BadInput(f"{where}: {_WRONG_IF_ON[key]}", "unsupported")
    if provider == TIDL and key not in plain:  # NVIDIA's providers refuse an unknown option themselves
        raise BadInput(
            f"{where}: TI's provider would ignore it, as it does the compiler's; {suggest(key, plain)}", "no_effect"
        )

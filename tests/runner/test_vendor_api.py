"""Every name and call that the source has of TensorRT, PyCUDA, cuda-bindings and NVML, against the real packages."""

import ast
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest

from benchfleet.engines.tensorrt import options
from helpers import ROOT, needed, needed_package

RUNNER = ROOT / "agent" / "benchfleet_runner"
COVERED = Path(__file__).with_name("vendor_names.txt")

# What variables of these names hold.
TENSORRT = {
    "trt": "",
    "builder": "Builder.",
    "network": "INetworkDefinition.",
    "parser": "OnnxParser.",
    "config": "IBuilderConfig.",
    "profile": "IOptimizationProfile.",
    "timing_cache": "ITimingCache.",
    "registry": "IPluginRegistry.",
    "runtime": "Runtime.",
    "engine": "ICudaEngine.",
    "context": "IExecutionContext.",
    "inspector": "EngineInspector.",
    "layer": "ILayer.",
    "tensor": "ITensor.",
}
PYCUDA = {
    "cuda": "",
    "device": "Device.",
    "context": "Context.",
    "stream": "Stream.",
    "event": "Event.",
    "end": "Event.",
}

# The names that a version lacks, or cannot call with so many arguments.
# The source uses each only behind a check of the version.
WEAK_TYPING = {
    *(f"BuilderFlag.{name}" for name in ("FP16", "INT8", "BF16", "FP8")),
    *(
        "Builder.platform_has_fast_fp16",
        "Builder.platform_has_fast_int8",
        "NetworkDefinitionCreationFlag.EXPLICIT_BATCH",
    ),
    *("IBuilderConfig.int8_calibrator=", "IBuilderConfig.set_calibration_profile", "ICudaEngine.device_memory_size"),
    *("IInt8EntropyCalibrator2", "IInt8MinMaxCalibrator", "BuilderFlag.PREFER_PRECISION_CONSTRAINTS"),
    *(
        "ILayer.precision=",
        "ILayer.set_output_type",
        "ITensor.dtype=",
        "ITensor.dynamic_range",
        "ITensor.set_dynamic_range",
    ),
    *(
        f"IInt8EntropyCalibrator2.{name}"
        for name in ("get_batch", "get_batch_size", "read_calibration_cache", "write_calibration_cache")
    ),
}
RTX_ONLY = {
    "ComputeCapability.CURRENT",
    "IBuilderConfig.num_compute_capabilities=",
    "IBuilderConfig.set_compute_capability",
}
SINCE_10 = {
    *("NetworkDefinitionCreationFlag.STRONGLY_TYPED", "ICudaEngine.device_memory_size_v2", "BuilderFlag.BF16"),
    *("IOutputAllocator.reallocate_output_async", "DataType.BF16", "DataType.FP4", "DataType.E8M0"),
    *("ExecutionContextAllocationStrategy.USER_MANAGED", "ICudaEngine.create_execution_context(1)"),
    *("ICudaEngine.get_device_memory_size_for_profile_v2", "ICudaEngine.get_tensor_profile_values"),
    *("ICudaEngine.get_weight_streaming_automatic_budget", "ICudaEngine.streamable_weights_size"),
    *("ICudaEngine.weight_streaming_budget_v2=", "INetworkDefinition.mark_debug"),
    *("IExecutionContext.set_device_memory", "IExecutionContext.update_device_memory_size_for_shapes"),
}
BEFORE_10 = {"ICudaEngine.get_profile_shape_input"}
LACKS = {
    "8.6.1": RTX_ONLY | SINCE_10,
    "10.16.1.11": RTX_ONLY | BEFORE_10,
    "11.4.0.106": RTX_ONLY | BEFORE_10 | WEAK_TYPING,
    "rtx": BEFORE_10 | WEAK_TYPING,
}


def uses(paths, receivers):
    """Yields each name with the number of its arguments, or None if it is not called.

    One that is assigned to ends in `=`.
    """
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and node not in inner
                and re.fullmatch(r"[\w.]+", text := ast.unparse(node))
            ):
                receiver, _, name = text.partition(".")
                if receiver in receivers and not name.endswith(("__init__", ".split", "type.name")):
                    assert not (node in calls and calls[node].keywords)
                    suffix = "=" if isinstance(node.ctx, ast.Store) else ""
                    yield receivers[receiver] + name + suffix, len(calls[node].args) if node in calls else None


def callbacks(paths):
    """Yields the methods of our subclasses that TensorRT calls."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            base = ast.unparse(node.bases[0]) if isinstance(node, ast.ClassDef) and node.bases else ""
            if base.startswith("trt.") or base == "base":
                for method in node.body:
                    if isinstance(method, ast.FunctionDef) and method.name not in (
                        "__init__",
                        "failure",
                        "output",
                        "take",
                    ):
                        owner = "IInt8EntropyCalibrator2" if base == "base" else base.removeprefix("trt.")
                        yield f"{owner}.{method.name}", len(method.args.args) - 1


def source_uses(vendor):
    """Returns the names that the source uses of a vendor's package, as `uses` gives them."""
    if vendor == "tensorrt":
        paths = list(RUNNER.glob("engines/tensorrt/*.py"))
        return [*uses(paths, TENSORRT), *callbacks(paths)]
    path, receivers = {
        "bindings": (RUNNER / "cuda/bindings.py", {"cu": ""}),
        "pycuda": (RUNNER / "cuda/pycuda.py", PYCUDA),
        "nvml": (ROOT / "agent/benchfleet_agent/sensors/nvml.py", {"pynvml": ""}),
    }[vendor]
    return list(uses([path], receivers))


def occurrences():
    """Returns a line for each name that is checked, with the number of places that use it."""
    lines = []
    for vendor in "bindings", "nvml", "pycuda", "tensorrt":
        counts = Counter(name for name, _ in source_uses(vendor))
        lines += [f"{vendor} {name} {count}" for name, count in sorted(counts.items())]
    return lines


def test_no_use_of_a_vendors_package_has_dropped_out_of_the_check():
    """A use is found by its variable's name, so a renamed variable would hide it.

    If a use was really added or removed, change its line in vendor_names.txt.
    """
    assert set(occurrences()) == set(COVERED.read_text().splitlines())


def real_api(module, python=sys.executable, **variables):
    command = [python, ROOT / "tests" / "vendor_api.py", module]
    return json.loads(
        subprocess.run(command, env={**os.environ, **variables}, stdout=subprocess.PIPE, check=True).stdout
    )


def check(used, api, lacks=frozenset()):
    used = set(used)
    called = {(name, count) for name, count in used if count is not None and name in api}
    wrong = {f"{name}({count})" for name, count in called if not any(a <= count <= b for a, b in api[name])}
    assert {name for name, _ in used if name not in api} | wrong == lacks


def placeholder_libraries(bindings):
    """Makes empty libraries with the names and symbols that the bindings link to. Returns their folder."""
    (extension,) = bindings.glob("tensorrt_bindings/tensorrt*.so")
    symbols = re.findall(r" U (\w+)$", subprocess.check_output(["nm", "-D", "-u", extension], text=True), re.MULTILINE)
    Path("empty.c").write_text(
        "".join(f"void {name}(void) {{}}\n" for name in symbols if not name.lstrip("_").startswith("Py"))
    )
    for name in re.findall(r"\[(libnv.*)\]", subprocess.check_output(["readelf", "-d", extension], text=True)):
        subprocess.run(["cc", "-shared", "-fPIC", "-w", "empty.c", "-o", name], check=True)
    return str(Path.cwd())


def tensorrt_api(version):
    if version == "rtx":
        needed_package("tensorrt_rtx")
        return real_api("tensorrt_rtx")
    folder = Path(needed("BENCHFLEET_TENSORRT_BINDINGS"), version)
    return real_api("tensorrt_bindings", PYTHONPATH=str(folder), LD_LIBRARY_PATH=placeholder_libraries(folder))


@pytest.mark.extended
def test_each_name_that_an_option_takes_is_one_of_tensorrts():
    taken = {
        "BuilderFlag": [*get_args(options.Flag), "int4", "fp4", "obey_precision_constraints", "sparse_weights"],
        "MemoryPoolType": [*get_args(options.Pool), "workspace"],
        "TacticSource": get_args(options.Tactics),
        "TensorFormat": options.LAYOUTS,
        "HardwareCompatibilityLevel": ["ampere_plus", "same_compute_capability"],
        "TempfileControlFlag": ["allow_in_memory_files", "allow_temporary_files"],
        "OnnxParserFlag": ["native_instancenorm"],
    }
    known = tensorrt_api("8.6.1") | tensorrt_api("10.16.1.11")
    assert {f"{kind}.{name.upper()}" for kind, names in taken.items() for name in names} - known.keys() == set()


@pytest.mark.extended
@pytest.mark.parametrize("version", LACKS)
def test_tensorrt(version):
    api = tensorrt_api(version)
    by_text = [
        *(f"BuilderFlag.{name}" for name in ("FP16", "BF16", "FP8", "INT8")),
        *(
            f"DataType.{name}"
            for name in re.findall(r'"([A-Z\d]+)": "b?float', (RUNNER / "engines/tensorrt/library.py").read_text())
        ),
        *(f"ILogger.Severity.{name}" for name in ("VERBOSE", "ERROR", "INTERNAL_ERROR")),
    ]
    check([*source_uses("tensorrt"), *((name, None) for name in by_text)], api, LACKS[version])


@pytest.mark.extended
def test_cuda_bindings():
    needed_package("cuda.bindings")
    check(source_uses("bindings"), real_api("cuda.bindings.driver"))


@pytest.mark.extended
def test_the_numbers_that_stand_for_cudas_constants():
    needed_package("cuda.bindings")
    from cuda.bindings import driver as cu

    from benchfleet_runner.cuda import bindings, devices

    attributes = "MULTIPROCESSOR_COUNT", "INTEGRATED", "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"
    assert cu.CUdevice_attribute(devices._PERSISTING_L2).name.endswith("MAX_PERSISTING_L2_CACHE_SIZE")
    address = [
        cu.CUdevice_attribute(number).name.removeprefix("CU_DEVICE_ATTRIBUTE_") for number in devices._PCI_ADDRESS
    ]
    assert address == ["PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID"]
    expected = [getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in attributes]
    assert expected == [devices._MULTIPROCESSORS, devices._INTEGRATED, devices._MAJOR, devices._MINOR]
    assert [cu.CUresult(devices._STUB_LIBRARY).name, cu.CUresult(devices._NO_DEVICE).name] == [
        "CUDA_ERROR_STUB_LIBRARY",
        "CUDA_ERROR_NO_DEVICE",
    ]
    assert cu.CUevent_flags(bindings._BLOCKING_SYNC).name == "CU_EVENT_BLOCKING_SYNC"


@pytest.mark.extended
def test_pycuda():
    prefix = Path(needed("BENCHFLEET_PYCUDA"))
    Path("libcuda.so.1").symlink_to(prefix / "lib/stubs/libcuda.so")
    api = real_api("pycuda.driver", prefix / "bin/python", LD_LIBRARY_PATH=str(Path.cwd()))
    check(source_uses("pycuda"), api)


@pytest.mark.extended
def test_nvml_and_that_nothing_is_set():
    used = source_uses("nvml")
    check(used, real_api("pynvml"))
    assert all(re.match(r"nvml(Device|System)Get|nvmlInit|nvmlShutdown|NVML", name) for name, _ in used)

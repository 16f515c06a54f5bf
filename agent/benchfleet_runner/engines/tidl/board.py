"""What an AM57x board has: TI's module, its cores, its shared memory and its examples. Runs on Python 3.5."""

import importlib
import os
import re
import subprocess
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, Optional, Tuple

from ...faults import Absent

if TYPE_CHECKING:
    from .settings import TidlSettings

API_FOLDER = "/usr/share/ti/tidl/tidl_api"
EXAMPLES = "/usr/share/ti/tidl/examples", "/usr/share/ti/examples/tidl"  # in the SDK, and in Debian
NO_CORES = "TIDL finds neither an EVE nor a DSP; it needs an AM57x, and for TIDL 1.5 OpenCL 01.01.19 or later"

Memory = NamedTuple("Memory", [("total", int), ("free", int)])


def import_tidl() -> Any:
    """Imports TI's module. Raises Absent if it is not installed."""
    for name in list(os.environ):
        if re.match(r"TIDL_\w+_HEAP_SIZE_", name):  # these would silently override the run's own sizes
            del os.environ[name]
    if os.path.isdir(API_FOLDER):
        sys.path.append(API_FOLDER)
    try:
        module = importlib.import_module("tidl")
    except ImportError as error:
        if error.name == "tidl" and "No module" in str(error):
            raise Absent("it is not installed") from None
        raise RuntimeError("{}; name the Python that TI built it for in agent.toml".format(error)) from None
    if not hasattr(module, "Executor"):  # such as a folder of that name
        raise Absent("it is not installed")
    return module


def count_cores(tidl: Any) -> Tuple[int, int]:
    """Returns the numbers of EVEs and DSPs."""
    return tidl.Executor.get_num_devices(tidl.DeviceType.EVE), tidl.Executor.get_num_devices(tidl.DeviceType.DSP)


def count_cores_in_child() -> Tuple[int, int]:
    """Counts the cores in a child process, since TI's runtime ends a process that is not root or finds no daemon."""
    script = "import sys; sys.path[:] = sys.argv[1:]; from tidl import DeviceType as D, Executor as E; "
    script += "print('cores', E.get_num_devices(D.EVE), E.get_num_devices(D.DSP))"
    child = subprocess.run([sys.executable, "-c", script, *sys.path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = child.stdout.decode(errors="replace").strip()
    match = re.search(r"^cores (\d+) (\d+)$", output, re.MULTILINE)
    if not match:
        raise RuntimeError(
            "TIDL needs the agent to be root, and ti-mct-daemon running; it said: {}".format(output[-300:])
        )
    if match.groups() == ("0", "0"):
        raise RuntimeError(NO_CORES)
    return int(match.group(1)), int(match.group(2))


def _heap_check(*flags: str) -> str:
    try:
        command = ["ti-mct-heap-check", *flags]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=20).stdout.decode(
            errors="replace"
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""


def clean_heaps() -> str:
    """Frees the shared memory that dead processes still hold. Living ones keep theirs."""
    return _heap_check("-c")


def shared_memory() -> Optional[Memory]:
    """Returns the sizes of the DDR heaps from which TIDL's own come, or None if TI's tool does not tell."""
    heaps = re.findall(r"ddr_heap.*?Size\s*:\s*(0x\w+).*?Avail\s*:\s*(0x\w+)", _heap_check(), re.DOTALL)
    total, free = (sum(int(heap[column], 16) for heap in heaps) for column in (0, 1))
    return Memory(total, free) if total else None


def use_example(settings: "TidlSettings") -> bool:
    """Points a health check at JacintoNet11 v2 and the output that TI's tests demand, if the board has them."""
    for examples in filter(None, (os.environ.get("TIDL_EXAMPLES"), *EXAMPLES)):
        folder = os.path.join(examples, "test/testvecs/")
        network = folder + "config/tidl_models/tidl_net_imagenet_jacintonet11v2.bin"
        parameters = folder + "config/tidl_models/tidl_param_imagenet_jacintonet11v2.bin"
        reference = folder + "reference/j11_v2_ref.bin"
        frames = folder + "input/preproc_0_224x224.y"
        if all(map(os.path.isfile, [frames, network, parameters, reference])):
            settings["network"], settings["parameters"], settings["reference"] = network, parameters, reference
            settings["frames"] = {"file": frames, "dtype": "uint8", "shape": [1, 3, 224, 224]}
            settings["outputs"] = [{"name": "output", "dtype": "uint8", "shape": [1, 1, 1000], "size": 1000}]
            return True
    return False

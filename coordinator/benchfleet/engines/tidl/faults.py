"""Explains TIDL's errors, and says whose fault they are. It often dies with no more than a line on stderr."""

import re
from typing import Literal

from ...results import RunError

_RESTART = "If it persists, stop ti-mct-daemon, delete /dev/shm/HeapManager and start it again, or reboot the board"

# The first that matches the runner's error or output counts.
_CAUSES: list[tuple[str, Literal["job", "lab"], str]] = [
    (r"Failed to open file /dev/mem", "lab", "TIDL cannot open /dev/mem; run the agent as root"),
    (r"daemon .* is not running", "lab", "TI's daemon is not running; start it: systemctl start ti-mct-daemon"),
    (
        r"Communication to a DSP has been lost",
        "lab",
        "a DSP has crashed; if the next attempt fails too, reboot the board",
    ),
    (r"TIOCL FATAL: (.*)", "lab", "TI's OpenCL runtime failed: {}"),
    (r"ERROR: \[ ?Line: \d+\] (CL_\w+)", "lab", "an OpenCL call failed with {}. " + _RESTART),
    (
        r"headers inconsistent with OpenCL",
        "lab",
        "the board's TIDL API and OpenCL firmware do not match; install both from one SDK",
    ),
    (
        r"OpenCL (EVE|DSP) device not found",
        "lab",
        "OpenCL no longer finds an {}; see /sys/kernel/debug/remoteproc, or reboot",
    ),
    (
        r"(Network|Param)\w* heap must be >= (\d+)",
        "job",
        'the {0} heap must have at least {1} bytes; set options.{0}_heap = "{1}B", with fewer cores if need be',
    ),
    (
        r"Memory allocation failed on device",
        "job",
        "a heap is too small for the network; raise options.network_heap or options.param_heap",
    ),
    (
        r"malloc_ddr.*|val != nullptr",
        "job",
        "the board's shared memory ran out; lower options.network_heap, use fewer cores, or stop what else uses TIDL",
    ),
    (
        r"Wrong network binary size",
        "job",
        "this board's TIDL cannot read the network's format; import it with that version's tool",
    ),
    (
        r"Process call failed on device",
        "job",
        "a frame failed on the device; a layer may be beyond what that kind of core supports",
    ),
    (
        r"Initialization failed on device",
        "job",
        "the device cannot set the network up; check that the parameter file is this network's",
    ),
]
_ABORTED = r"exited with status 6 |SIGABRT"  # TI's runtime turns the signal into a status


def explain(error: RunError, output: str, dumping: bool) -> RunError:
    """Returns a clearer error if the message or the output has a known cause, or else the same error."""
    if dumping and re.search("Memory allocation failed|malloc_ddr", f"{error.message}\n{output}"):
        return RunError(
            "job",
            "the dump pass must hold every layer, and its heap is too small; raise options.network_heap if the board "
            "has shared memory to spare, or run with collect.layers = false",
        )
    for pattern, fault, message in _CAUSES:
        if match := re.search(pattern, f"{error.message}\n{output}"):
            words = (
                group.lower() if group in ("Network", "Param") else group.strip()[:300] for group in match.groups()
            )
            return RunError(fault, message.format(*words))
    if "met its time limit" in error.message:
        return RunError("job", f"TIDL did not return, and has no time limit of its own: {error.message}")
    if re.search(f"{_ABORTED}|SIGSEGV", error.message):
        return RunError(
            "job", f"TIDL {'aborted' if re.search(_ABORTED, error.message) else 'crashed'}: {error.message}"
        )
    return error

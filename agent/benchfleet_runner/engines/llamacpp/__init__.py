"""The llama.cpp engine: starts the agent's llama-bench once for the prompt, and once for the tokens after it."""

from __future__ import annotations

from typing import Any

from ...faults import Fault
from ...session import Tensors
from .. import command

PROGRAM = "llama-bench"
SPEC_KEYS = "generate", "options.threads", "options.gpu_layers", "options.flash_attention", "options.cache_type"
ALL_LAYERS = 999


def probe() -> dict[str, Any]:
    return {**command.probe(), "version": PROGRAM, "program": PROGRAM}


class LlamaSession(command.ProgramSession):
    def load(self) -> None:
        self._program = self.find_program(PROGRAM)
        self._variables = self.variables({})

    def measure(self, inputs: Tensors) -> int:
        """Runs each test in a process of its own. In one, llama-bench would run both tests at both depths."""
        test, recorder = self.settings["test"], self.recorder
        sizes = {
            "prefill": ["-p", test["prompt_tokens"], "-n", 0],
            "decode": ["-p", 0, "-n", test["new_tokens"], "-d", test["prompt_tokens"]],
        }
        endings = []
        with recorder.quiet("timing"):
            for name, flags in sizes.items():
                with open(f"{name}.json", "wb") as output:
                    words = [self._program, *map(str, self._flags() + flags)]
                    endings.append(command.run_program(words, self._variables, output))
                if endings[-1].failure:
                    raise Fault(f"{PROGRAM} {endings[-1].failure} in its {name} test; `benchfleet logs` has its words")
        for name in sizes:
            with open(f"{name}.json", "rb") as written:
                recorder.file(name, written.read())
        recorder.metric("peak_memory_mib", max(ending.peak_kib for ending in endings) / 1024, "MiB")
        start_ns, end_ns = endings[0].start_ns, endings[-1].start_ns + endings[-1].duration_ns
        recorder.write("program", start_ns=start_ns, duration_ns=end_ns - start_ns)
        return 1

    def _flags(self) -> list[Any]:
        test, options = self.settings["test"], self.settings["options"]
        layers = 0 if self.device == "cpu" else options["gpu_layers"] or ALL_LAYERS
        flags = ["-m", self.settings["model"], "-o", "json", "-r", test["repetitions"], "-ngl", layers]
        flags += ["-t", options["threads"] or self.request["cores"]]
        flash = options["flash_attention"]
        if flash is not None or options["cache_type"] in ("q8_0", "q4_0"):  # a quantised cache needs it
            flags += ["-fa", int(flash is not False)]
        if options["cache_type"]:
            flags += ["-ctk", options["cache_type"], "-ctv", options["cache_type"]]
        return flags if test["warmup"] else [*flags, "--no-warmup"]


create_session = LlamaSession

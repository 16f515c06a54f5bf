"""Runs the benchmarks that are named, or all. Exits 1 if a target is missed. docs/performance.md has their methods."""

import compileall
import os
import resource
import sys
import tempfile

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import commands
import fleet
import intel
import litert
import measuring
import model_files
import scale
import sharing
import stored
import tokens
from common import ROOT

MODULES = commands, measuring, intel, litert, tokens, fleet, sharing, scale, stored, model_files
BENCHMARKS = {each.__name__: each for module in MODULES for each in module.BENCHMARKS}


def main(names: list[str]) -> bool:
    if set(names) - BENCHMARKS.keys():
        sys.exit(f"the benchmarks are: {' '.join(BENCHMARKS)}")
    for package in "coordinator", "protocol", "agent":  # as pip does when it installs, and did for the others
        compileall.compile_dir(ROOT / package, quiet=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    missed = False
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="benchfleet-") as folder:
            os.chdir(folder)
            os.environ.update(BENCHFLEET_HOME=f"{folder}/home", BENCHFLEET_LOCK_DIR=folder)
            for row in BENCHMARKS[name]():
                print(row, flush=True)
                missed |= row.missed
            os.chdir(ROOT)
    return not missed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))

"""Checks on a real AM57x what benchfleet only infers about TIDL. Run it where `benchfleet run` works.

    python deploy/check_board.py tidl_config_j11_v2.txt BOARD

The network should end in a softmax. Exits 1 unless every check holds.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import benchfleet


def checks(client: benchfleet.Client, config: str, board: str) -> Iterator[tuple[str, bool]]:
    """Yields each statement that is checked, and whether it holds."""

    def run(**options: Any) -> benchfleet.Run:
        values = {"on": board, "collect.layers": "eves" not in options, "options": {"dsp_layers": "none", **options}}
        done = client.run(config, values).runs[0]
        if done.error:
            sys.exit(f"run {done.id[:8]} failed: {done.error.message}")
        return done

    one, every = run(quant_history_1=0, quant_history_2=0, quant_margin=0), run(eves="all")
    assert one.summary and one.summary.compute_ms and every.summary and every.summary.cores
    tensors, warnings = client.tensors(one.id), {warning.code for warning in one.warnings}
    softmax = next((tensors[name] for name in tensors if name.startswith("softmax")), np.zeros(1))
    output, cores = tensors["output"][0].ravel(), len(every.summary.cores)
    speedup = (every.summary.throughput_qps or 0) / (one.summary.throughput_qps or 1)

    yield "A dump's number is its tensor's dataId", not warnings & {"dumps_unmatched", "layers_missing"}
    yield "Dumps come with a scale", "scale_unknown" not in warnings
    yield f"Real = integer x 256 / dataQ: the softmax adds up to {softmax.sum():.3f}", abs(softmax.sum() - 1) < 0.15
    yield (
        "The dumped frame has the timed frame's answer",
        softmax.size == output.size and softmax.argmax() == output.argmax(),
    )
    yield (
        "The device's time is just below the host's",
        0.8 < one.summary.compute_ms.median / one.summary.latency_ms.median <= 1,
    )
    yield f"Cores work at the same time: {cores} give {speedup:.2f} times one", 0.7 * cores < speedup < 1.1 * cores
    yield "ti-mct-heap-check tells the shared memory", "shared_memory_mib" in one.conditions
    yield "The board's temperature can be read", "temperature_c" in one.conditions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("board", help="an agent's name")
    arguments = parser.parse_args()
    try:
        with benchfleet.connect() as client:
            results = list(checks(client, arguments.config, arguments.board))
    except benchfleet.BenchfleetError as error:
        sys.exit(str(error))
    for statement, holds in results:
        print(f"{'yes' if holds else 'NO '}  {statement}")
    sys.exit(0 if all(holds for _, holds in results) else 1)


if __name__ == "__main__":
    main()

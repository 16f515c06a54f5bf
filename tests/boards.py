"""TIDL files of our own, and agents that have the stand-in for an AM57x."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path

from benchfleet.formats.tidl.network import TYPES
from helpers import QUICK, ROOT

STANDIN = ROOT / "tests/standins/am57x"

# Type, the ids that it reads, and its outputs as (id, is signed, C, H, W). Ids depart from indices, as in real files.
LAYERS = [
    ("Data", [], [(0, 0, 3, 4, 6)]),
    ("BatchNorm", [0], [(1, 1, 3, 4, 6)]),
    ("Slice", [1], [(2, 0, 1, 4, 6), (3, 0, 2, 4, 6)]),
    ("Concat", [2, 3], [(5, 0, 3, 4, 6)]),
    ("InnerProduct", [5], [(6, 1, 1, 1, 10)]),
    ("SoftMax", [6], [(7, 0, 1, 1, 10)]),
    ("Data", [7], []),
]
FRAME_BYTES, WEIGHT_BYTES = 72, 720
CONFIG = """\
netBinFile = "net.bin"
paramsBinFile = param.bin
inWidth = 6
inHeight = 4
inNumChannels = 3
inData = frames.y
"""


def network(layers=LAYERS, old=False):
    header, record = (36, 1888) if old else (32, 1892)
    data = bytearray(header + 256 * record)
    struct.pack_into("<2i", data, 0, len(layers), 1)
    for index, (kind, inputs, outputs) in enumerate(layers):
        start = header + index * record
        struct.pack_into("<3i", data, start + 200, TYPES.index(kind), len(inputs) or -1, len(outputs) or -1)
        struct.pack_into("<i", data, start + 1880, kind != "Data")
        for at, id in enumerate(inputs):
            struct.pack_into("<i", data, start + 212 + 52 * at, id)
        for at, (id, signed, *shape) in enumerate(outputs):
            struct.pack_into("<2i28x4i", data, start + 1044 + 52 * at, id, signed, 1, *shape)
    return bytes(data)


def frames():
    return [bytes(range(first, first + FRAME_BYTES)) for first in (1, 2, 3)]


def model(more="", old=False, config=CONFIG):
    Path("net.bin").write_bytes(network(old=old))
    Path("param.bin").write_bytes(bytes(WEIGHT_BYTES))
    Path("frames.y").write_bytes(b"".join(frames()))
    Path("tidl_config.txt").write_text(config + more)
    return "tidl_config.txt"


def am57x(environment="default", python=sys.executable, **variables):
    """The lines of agent.toml for a board."""
    env = {
        "PYTHONPATH": str(STANDIN),
        "PATH": f"{STANDIN}:{os.environ['PATH']}",
        "STANDIN_HEAP": str(Path("heap").absolute()),
    }
    env |= {name if name.isupper() else f"STANDIN_{name.upper()}": str(value) for name, value in variables.items()}
    head = f'[environments.{environment}]\npython = "{python}"\n' if python else ""
    return f"{head}[environments.{environment}.env]\n" + "".join(
        f"{name} = {json.dumps(text)}\n" for name, text in env.items()
    )


def layer_bytes(frame, id, size):
    """As the stand-in computes them, with history off."""
    return bytes((sum(frame) + 7 * id + index) % 256 for index in range(size))


def c7x_artifacts(*layers, allowed="3", subgraph="subgraph_0", **network):
    shutil.rmtree("artifacts", ignore_errors=True)
    Path("artifacts/tempDir").mkdir(parents=True)
    for name in "subgraph_0_tidl_io_1.bin", "onnxrtMetaData.txt":
        Path("artifacts", name).write_text(name)
    Path("artifacts/subgraph_0_tidl_net.bin").write_text(json.dumps({"layers": layers, **network}))
    Path("artifacts/allowedNode.txt").write_text(allowed)
    Path(f"artifacts/tempDir/{subgraph}_tidl_net.bin.layer_info.txt").write_text("0 0 x\n1 1 active \n2 2 product\n")
    return {**QUICK, "options.artifacts": "artifacts", "timing.iterations": 12}

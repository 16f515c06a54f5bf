"""The folder that TI's compiler writes for a C7x board."""

import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from .. import text
from ..folders import is_litter


def files(folder: Path) -> list[Path]:
    """What a board needs. The rest of tempDir is the compiler's own, and can be large."""
    if not folder.is_dir():
        raise BadInput(f"options.artifacts: {folder} is not a folder")
    found = sorted(path for path in folder.iterdir() if path.is_file() and not is_litter(path))
    for pattern in "*_tidl_net.bin", "*_tidl_io_1.bin", "allowedNode.txt", "onnxrtMetaData.txt":
        if not any(path.match(pattern) and path.stat().st_size for path in found):
            raise BadInput(f"options.artifacts: {folder} has no {pattern}; compile the model with edgeai-tidl-tools")
    return found


def tensor_names(folder: Path) -> dict[str, str]:
    """The model's own names by `SUBGRAPH/DATA_ID`. Older traces name no subgraph, which will do if there is one."""
    tables = sorted(path for path in folder.glob("tempDir/*.layer_info.txt") if not is_litter(path))
    names: dict[str, str] = {}
    for table in tables:
        subgraph = table.name.partition("_tidl_net")[0].removeprefix("subgraph_")
        for id, name in re.findall(r"^[ \t]*\d+[ \t]+(\d{1,9})[ \t]+(\S(?:.*\S)?)", text.read(table), re.MULTILINE):
            names |= {f"{each}/{int(id)}": name for each in [subgraph, *[""] * (len(tables) == 1)]}
    return names

"""The folder that TI's compiler writes for a C7x board."""

import re
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from .. import text
from ..folders import is_litter


def files(folder: Path) -> list[Path]:
    """Returns the files that a board needs. They leave out tempDir, which is the compiler's own and can be large."""
    if not folder.is_dir():
        raise BadInput(f"options.artifacts: {folder} is not a folder", "not_found")
    paths = sorted(path for path in folder.iterdir() if path.is_file() and not is_litter(path))
    for pattern in "*_tidl_net.bin", "*_tidl_io_1.bin", "allowedNode.txt", "onnxrtMetaData.txt":
        if not any(path.match(pattern) and path.stat().st_size for path in paths):
            raise BadInput(
                f"options.artifacts: {folder} has no {pattern}; compile the model with edgeai-tidl-tools", "not_found"
            )
    return paths


def tensor_names(folder: Path) -> dict[str, str]:
    """Returns the model's own tensor names by `SUBGRAPH/DATA_ID`.

    Older traces name no subgraph, so with a single subgraph the names are also under `/DATA_ID`.
    """
    tables = sorted(path for path in folder.glob("tempDir/*.layer_info.txt") if not is_litter(path))
    names: dict[str, str] = {}
    for table in tables:
        subgraph = table.name.partition("_tidl_net")[0].removeprefix("subgraph_")
        prefixes = [subgraph, ""] if len(tables) == 1 else [subgraph]
        for id, name in re.findall(r"^[ \t]*\d+[ \t]+(\d{1,9})[ \t]+(\S(?:.*\S)?)", text.read(table), re.MULTILINE):
            names |= {f"{prefix}/{int(id)}": name for prefix in prefixes}
    return names

"""The searches that this client has begun and not finished. Each is a file, named by a hash of its arguments."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import replacing


@dataclass
class Unfinished:
    """All that resuming needs besides the arguments and the stored jobs."""

    id: str
    began: str
    device: str | None = None


class UnfinishedSearches:
    def __init__(self, home: Path) -> None:
        self._folder = home / "searches"

    def read(self, key: str) -> Unfinished | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Unfinished(**json.loads((self._folder / key).read_bytes()))
        return None

    def write(self, key: str, search: Unfinished) -> None:
        with contextlib.suppress(OSError), replacing(self._folder / key) as file:  # it can run, if not resume
            file.write(json.dumps(asdict(search)).encode())

    def forget(self, key: str) -> None:
        scratch.remove(self._folder / key)

    def find(self, id: str) -> tuple[str, Unfinished] | None:
        """Returns the key and the search whose id starts with `id`, which needs eight digits."""
        searches = ((path.name, self.read(path.name)) for path in self._folder.glob("[0-9a-f]*") if len(id) >= 8)
        return next(((key, search) for key, search in searches if search and search.id.startswith(id.lower())), None)

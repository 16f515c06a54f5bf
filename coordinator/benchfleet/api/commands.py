"""What the CLI needs beyond the public API. Nothing here is public."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import default_home

from ..results import Job, Run
from ..transport.connection import Connection
from ..transport.home import Home
from . import jobs
from .client import Client
from .jobs import OnProgress

if TYPE_CHECKING:
    from ..results.comparison import Comparison
    from ..results.details import JobDetails


class CommandClient(Client):
    """A client for one command. After Ctrl-C it returns what the cancelled job has, for the command to print."""

    _keeps_partial = True

    def __init__(self, connection: Connection, arguments: list[str]) -> None:
        super().__init__(connection)
        self._arguments = arguments

    def _command_line(self, trtexec_flags: list[str]) -> str:
        return shlex.join(["benchfleet", *self._arguments])

    def job_id(self, id: str) -> str:
        """Resolves an id once, since "last" and an alias may come to mean another job while the command waits."""
        with self._using(id) as connection:
            return jobs.resolve(connection, id).job

    def unfinished_search(self, id: str) -> str | None:
        """Returns the whole id of the unfinished search that an id names, if it names one."""
        found = self._connection.home.unfinished.find(id)
        return found[1].id if found else None

    def require_fleet(self, id: str | None = None) -> None:
        """Refuses to leave a job running on this machine, where it would end with the command."""
        if self._connection_for(id).runs_locally:
            raise BadInput(
                "`detach` needs a fleet, since a job on this machine ends with its command; see `benchfleet serve`",
                "unsupported",
            )

    def show_runs(self, id: str, group_by: str | None) -> "JobDetails | Run":
        """Does what `show` does, but a search's id stands for its job."""
        from .show import show_job_or_run

        with self._using(id) as connection:
            return show_job_or_run(connection, id, group_by)

    def finish(self, id: str, on_progress: OnProgress) -> "Job | Comparison":
        """Does what `watch` does, but Ctrl-C cancels the job."""
        with self._using(id) as connection:
            return self._job_or_verdict(connection, self._waiter(connection, on_progress).wait_or_cancel(id))


@contextlib.contextmanager
def connect_command(local: bool, notify: Callable[[str], None], arguments: list[str]) -> Iterator[CommandClient]:
    """Yields a client that keeps an embedded coordinator for as long as the command lasts."""
    client = CommandClient(connection := Connection(Home(default_home()), local, notify, may_fork=True), arguments)
    with client, connection.in_use():
        yield client


def serve(listen: str, advertise: str | None) -> None:
    """Runs a fleet's coordinator until a signal stops it."""
    from ..transport import serve

    serve.serve(Home(default_home()), listen, advertise)


def spec_schema() -> dict[str, Any]:
    from ..spec.schema import generate

    return generate()

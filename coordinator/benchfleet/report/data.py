"""The data that the HTML report of a job is made from."""

from dataclasses import dataclass, field

from ..analysis.downsample import DownsampledTrace
from ..results import Job, Run
from ..results.comparison import Comparison
from ..results.diff import Diff
from ..results.graphs import Roofline


@dataclass
class ReportData:
    """A job with what was fetched for its charts. The dicts are keyed by run id."""

    job: Job
    detailed: list[Run]  # the runs that get a section of their own
    traces: dict[str, DownsampledTrace] = field(default_factory=dict)
    rooflines: dict[str, Roofline] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)  # what is wrong with a run's journal
    comparison: Comparison | None = None
    diff: Diff | None = None  # of a pair in the comparison's worst cell
    part_of: Job | None = None  # if `job` has only one of that job's runs
    chosen: str | None = None  # the run to show first
    logs: dict[str, str] = field(default_factory=dict)  # of the first failed runs, the end of each

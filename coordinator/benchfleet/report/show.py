"""Chooses what `show` prints for a job, a run or an explanation."""

from ..analysis.cells import cells
from ..results import Run
from ..results.details import JobDetails
from ..results.explanation import Explanation
from .budgets import best_view, checks_view
from .comparisons import comparison_view
from .jobs import job_view, problems_view
from .runs import conditions_view, run_view
from .text import Lines


def show_view(result: JobDetails | Run | Explanation, group_by: str | None, best: str | None, each_run: bool) -> Lines:
    if isinstance(result, Explanation):
        from .explanations import explanation_view  # imported late, since it loads numpy

        yield from explanation_view(result)
    elif isinstance(result, Run):
        yield from run_view(result)
        yield from problems_view([result])
        yield from checks_view(cells([result]))
        yield from conditions_view(result)
    else:
        yield from job_view(result, group_by, each_run, brief=bool(best))
        if best:
            yield from best_view(result.best or [], best, group_by)
        if result.comparison:
            yield ""
            yield from comparison_view(result.comparison)

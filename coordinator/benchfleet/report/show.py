"""Chooses what `show` prints for a job, a run or a search."""

from ..analysis.cells import cells
from ..results import Run
from ..results.bisection import Bisection
from ..results.details import JobDetails
from ..results.explanation import Explanation
from ..results.reduction import Reduction
from ..results.searches import SearchResult
from .budgets import best_view, checks_view
from .comparisons import comparison_view
from .jobs import job_view, problems_view
from .runs import conditions_view, run_view
from .text import Lines


def show_view(result: JobDetails | Run | SearchResult, group_by: str | None, best: str | None, each_run: bool) -> Lines:
    if isinstance(result, SearchResult):
        yield from _search_view(result)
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


def _search_view(result: SearchResult) -> Lines:
    from . import bisections, explanations, outliers, reductions  # imported late, since some load numpy

    if isinstance(result, Bisection):
        return bisections.bisection_view(result)
    if isinstance(result, Reduction):
        return reductions.reduction_view(result)
    if isinstance(result, Explanation):
        return explanations.explanation_view(result)
    return outliers.outliers_view(result)

"""Benchmark neural networks on real devices.

    with benchfleet.connect() as client:
        job = client.run("model.onnx", sweep={"dims.batch": [1, 8]})
        verdict = client.compare("model.onnx", "faster.onnx", check_outputs=True)

The names in `__all__` are the public API. Everything in the subpackages may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from benchfleet_protocol import __version__
from benchfleet_protocol.errors import BadInput, BenchfleetError, LabError, RunFailed, WaitTimeout

if TYPE_CHECKING:
    from benchfleet_protocol.messages import CreatedEnvironment

    from .api.client import Client, connect
    from .results.base import Result, ResultList
    from .results.bisection import Bisection, BisectStep
    from .results.comparison import CellComparison, Comparison, LayerChange
    from .results.conditions import Difference
    from .results.details import BestConfig, Export, GroupCell, JobDetails, Pin, RunLog
    from .results.diff import Agreement, Diff, TimeDiff, TokenAgreement, Tolerance, ValueDiff, WorstSample
    from .results.doctor import DeviceHealth, Finding, HealthReport, NeighbourCost
    from .results.engines import EngineInfo
    from .results.explanation import Explanation, LayerError, Repair
    from .results.fleet import (
        AgentChange,
        AuditEntry,
        Device,
        Environment,
        EnvironmentChange,
        Hold,
        Invitation,
        Key,
        Login,
        PowerCycle,
        Revocation,
    )
    from .results.graphs import (
        Cost,
        DevicePeaks,
        GraphEstimate,
        GraphMeasurement,
        GraphReport,
        LayerBound,
        MeasuredPeaks,
        PartTime,
        PeaksReport,
        Roofline,
        Subgraph,
        UnpricedOp,
    )
    from .results.history import History, HistoryEntry, Series, Step
    from .results.jobs import (
        Activity,
        BundleSource,
        Cell,
        ComparisonConfig,
        DryRun,
        Job,
        JobList,
        PlannedRun,
        Progress,
        Spread,
    )
    from .results.models import LayerSpec, ModelInfo, TensorSpec
    from .results.outliers import DeviceGroup, Outlier, Outliers, PeerDifference
    from .results.reduction import Reduction
    from .results.runs import (
        Attempt,
        Check,
        CoreSummary,
        Generation,
        Histogram,
        LayerTime,
        Metric,
        Run,
        RunError,
        RunWarning,
        Stats,
        Summary,
        Window,
    )
    from .results.store import CollectedJob, GarbageReport, RecoveredJob, StoreBackup, StoreCheck, StoreRebuild
    from .results.traces import Answer, Pace, Trace

__all__ = [
    "Activity",
    "AgentChange",
    "Agreement",
    "Answer",
    "Attempt",
    "AuditEntry",
    "BadInput",
    "BenchfleetError",
    "BestConfig",
    "BisectStep",
    "Bisection",
    "BundleSource",
    "Cell",
    "CellComparison",
    "Check",
    "Client",
    "CollectedJob",
    "Comparison",
    "ComparisonConfig",
    "CoreSummary",
    "Cost",
    "CreatedEnvironment",
    "Device",
    "DeviceGroup",
    "DeviceHealth",
    "DevicePeaks",
    "Diff",
    "Difference",
    "DryRun",
    "EngineInfo",
    "Environment",
    "EnvironmentChange",
    "Explanation",
    "Export",
    "Finding",
    "GarbageReport",
    "Generation",
    "GraphEstimate",
    "GraphMeasurement",
    "GraphReport",
    "GroupCell",
    "HealthReport",
    "Histogram",
    "History",
    "HistoryEntry",
    "Hold",
    "Invitation",
    "Job",
    "JobDetails",
    "JobList",
    "Key",
    "LabError",
    "LayerBound",
    "LayerChange",
    "LayerError",
    "LayerSpec",
    "LayerTime",
    "Login",
    "MeasuredPeaks",
    "Metric",
    "ModelInfo",
    "NeighbourCost",
    "Outlier",
    "Outliers",
    "Pace",
    "PartTime",
    "PeaksReport",
    "PeerDifference",
    "Pin",
    "PlannedRun",
    "PowerCycle",
    "Progress",
    "RecoveredJob",
    "Reduction",
    "Repair",
    "Result",
    "ResultList",
    "Revocation",
    "Roofline",
    "Run",
    "RunError",
    "RunFailed",
    "RunLog",
    "RunWarning",
    "Series",
    "Spread",
    "Stats",
    "Step",
    "StoreBackup",
    "StoreCheck",
    "StoreRebuild",
    "Subgraph",
    "Summary",
    "TensorSpec",
    "TimeDiff",
    "TokenAgreement",
    "Tolerance",
    "Trace",
    "UnpricedOp",
    "ValueDiff",
    "WaitTimeout",
    "Window",
    "WorstSample",
    "__version__",
    "connect",
]

# Where the names are defined.
_MODULES = [
    "results.base",
    "results.runs",
    "results.jobs",
    "results.traces",
    "results.fleet",
    "results.comparison",
    "results.conditions",
    "results.diff",
    "results.explanation",
    "results.history",
    "results.outliers",
    "results.doctor",
    "results.details",
    "results.models",
    "results.graphs",
    "results.store",
    "results.engines",
    "results.bisection",
    "results.reduction",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports a public name when it is first used, so that `--help` and the worker start quickly."""
        for module in () if name not in __all__ else ["api.client"] if name in ("Client", "connect") else _MODULES:
            if value := getattr(importlib.import_module(f".{module}", __name__), name, None):
                globals()[name] = value
                return value
        raise AttributeError(f"module 'benchfleet' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

"""Federated learning for the web, from Python."""

from . import flower
from ._admin import Admin
from ._client import Client, Result, connect
from ._errors import CoveyError, ExportError
from ._evaluation import EvaluateResult, Scored
from ._export import export
from ._native import __version__
from ._policy import Policy
from ._progress import Progress
from ._simulate import Run, simulate
from ._statistics import ReportResult
from ._tensorboard import TensorBoard
from ._training import Plan, Trained

__all__ = [
    "Admin",
    "Client",
    "CoveyError",
    "EvaluateResult",
    "ExportError",
    "Plan",
    "Policy",
    "Progress",
    "ReportResult",
    "Result",
    "Run",
    "Scored",
    "TensorBoard",
    "Trained",
    "__version__",
    "connect",
    "export",
    "flower",
    "simulate",
]

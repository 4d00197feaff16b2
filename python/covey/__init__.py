"""Federated learning for the web, from Python."""

from ._errors import CoveyError, ExportError
from ._native import __version__

__all__ = [
    "CoveyError",
    "ExportError",
    "__version__",
]

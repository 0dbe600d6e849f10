"""fuse8 in PyTorch: a compiled spec as a module, and a backend for torch.compile."""

from typing import TYPE_CHECKING

from ._accelerate import install
from .layer import Layer

if TYPE_CHECKING:
    from ._backend.report import Report

__all__ = ["Layer", "explain", "install"]


def explain() -> "Report":
    """What `torch.compile(backend="fuse8")` has made of each graph since the last `torch.compiler.reset()`."""
    from ._backend import report  # which takes a second to import

    return report.collect()

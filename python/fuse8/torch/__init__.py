"""fuse8 in PyTorch: a compiled spec as a module, and a backend for torch.compile."""

from ._compile import backend, explain, install
from .layer import Layer

__all__ = ["Layer", "backend", "explain", "install"]

"""A compiled spec as a PyTorch module."""

from .layer import Layer

__all__ = ["Layer"]

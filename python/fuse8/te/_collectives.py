"""The collectives of tensor parallelism, with their gradients.

A group is given by its name, and the ops are PyTorch's functional ones, since torch.compile can trace both.
"""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops._c10d_functional


def all_reduce(x: Tensor, group: str, reduction: str = "sum") -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), reduction, group))


def _all_gather(x: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x.contiguous(), size, group))


def _reduce_scatter(x: Tensor, group: str, size: int) -> Tensor:
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(x.contiguous(), "sum", size, group))


class ColumnInput(torch.autograd.Function):
    """Gives each rank the whole input of a column linear, and sums the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, size: int, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.size, ctx.sequence_parallel = group, size, sequence_parallel
        return _all_gather(x, group, size) if sequence_parallel else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = _reduce_scatter(dy, ctx.group, ctx.size) if ctx.sequence_parallel else all_reduce(dy, ctx.group)
        return dx, None, None, None


class RowOutput(torch.autograd.Function):
    """Sums the ranks' results of a row linear, and gives each the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, size: int, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.size, ctx.sequence_parallel = group, size, sequence_parallel
        return _reduce_scatter(x, group, size) if sequence_parallel else all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _all_gather(dy, ctx.group, ctx.size) if ctx.sequence_parallel else dy, None, None, None

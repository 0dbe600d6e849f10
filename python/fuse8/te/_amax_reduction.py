"""Gives every rank of a group the largest of their newest amaxes, once backward has recorded those."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._collectives import all_reduce
from ._histories import Histories, history_rows

# For each backward pass that is under way and each group, the newest amaxes of the modules that it has reached.
_pending: dict[int, dict[str, list[Tensor]]] = {}


def _reduce_pending(task: int) -> None:
    for group, newest in _pending.pop(task).items():
        reduced = all_reduce(torch.cat([each.flatten() for each in newest]), group, "max")
        for each, values in zip(newest, reduced.split([each.numel() for each in newest]), strict=True):
            each.data.copy_(values.view_as(each))  # unseen, since it empties no history


def _add_pending(histories: Histories, group: str, _gradient: Tensor) -> None:
    task = torch._C._current_graph_task_id()
    if task not in _pending:
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_reduce_pending, task))
    _pending.setdefault(task, {}).setdefault(group, []).append(histories.rows()[..., :1])


def after_backward(result: Tensor, histories: Histories, group: str) -> None:
    """All modules of a backward pass share one collective, at its end."""
    result.register_hook(functools.partial(_add_pending, histories, group))


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, shape: tuple[int, int, int], group: str) -> Tensor:
        ctx.values, ctx.shape, ctx.group = values, shape, group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        newest = history_rows(ctx.values, *ctx.shape)[..., :1]
        newest.copy_(all_reduce(newest, ctx.group, "max"))
        return dx, None, None, None


def in_graph(operands: Sequence[Tensor], histories: Histories, length: int, group: str) -> list[Tensor]:
    """For torch.compile, which has no end of backward: the reduction follows the gradient of one of the operands."""
    tensors, shape = list(operands), (histories.count, histories.experts, length)
    for at, tensor in enumerate(tensors):
        if tensor.requires_grad:
            tensors[at] = _Reduce.apply(tensor, histories.values, shape, group)
            break
    return tensors

"""examples/moe.f8 in PyTorch, in FP32, as a loop over the experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from .options import MoeSizes

Expert = Callable[[Tensor, Tensor, Tensor], Tensor]  # of its rows, `up` and `down`


def loads_of(chosen: Tensor, experts: int) -> Tensor:
    return torch.bincount(chosen.flatten(), minlength=experts)


def zipf_bias(sizes: MoeSizes, skew: float) -> Tensor:
    """The bias on standard normal logits that makes the load of the nth expert proportional to 1 / n^skew."""
    logits = torch.randn(16384, sizes.experts)
    shares = torch.arange(1, sizes.experts + 1) ** -float(skew)
    wanted = shares / shares.sum() * len(logits) * sizes.top_k
    bias = torch.zeros(sizes.experts)
    for _ in range(40):
        loads = loads_of((logits + bias).topk(sizes.top_k).indices, sizes.experts)
        bias += 0.3 * ((wanted + 1) / (loads + 1)).log()
    return bias - bias.mean()


class Moe:
    def __init__(self, sizes: MoeSizes, skew: float) -> None:
        self.sizes = sizes
        # Rows of length 1 turn standard normal inputs into standard normal logits.
        router = torch.nn.functional.normalize(torch.randn(sizes.experts, sizes.hidden))
        self.router, self.router_bias = torch.nn.Parameter(router), torch.nn.Parameter(zipf_bias(sizes, skew))
        # A param for each expert: the gradient of a slice would fill a whole stacked tensor with zeros.
        self.up = [torch.nn.Parameter(0.02 * torch.randn(2 * sizes.ffn, sizes.hidden)) for _ in range(sizes.experts)]
        self.down = [torch.nn.Parameter(0.02 * torch.randn(sizes.hidden, sizes.ffn)) for _ in range(sizes.experts)]
        self.params = [self.router, self.router_bias, *self.up, *self.down]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        top = torch.nn.functional.linear(x, self.router, self.router_bias).topk(self.sizes.top_k)
        return top.values.softmax(dim=-1), top.indices

    def forward(self, expert: Expert, x: Tensor) -> Tensor:
        weights, chosen = self.route(x)
        order = chosen.flatten().argsort(stable=True)
        tokens = order // self.sizes.top_k
        groups = x.index_select(0, tokens).split(loads_of(chosen, self.sizes.experts).tolist())
        results = [expert(rows, self.up[i], self.down[i]) for i, rows in enumerate(groups) if len(rows)]
        weighted = torch.cat(results) * weights.flatten()[order].unsqueeze(1)
        return torch.zeros_like(x).index_add_(0, tokens, weighted)

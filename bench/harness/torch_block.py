"""examples/block.f8 in PyTorch, with the same names for its params."""

import torch
from torch import Tensor
from torch.nn import functional

from .options import BlockSizes
from .torch_linear import Linear


def gated_mlp(linear: Linear, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gate, value = linear(x, up).chunk(2, dim=-1)
    return linear(functional.silu(gate) * value, down)


def rope_angles(seq: int, head: int, device: str = "cpu") -> Tensor:
    """[seq, head / 2]"""
    frequencies = 10000.0 ** (-torch.arange(0, head, 2, device=device) / head)
    return torch.outer(torch.arange(seq, device=device), frequencies)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)


class Block:
    def __init__(self, sizes: BlockSizes, linear: Linear, device: str, dtype: torch.dtype) -> None:
        self.linear = linear
        self.hidden = sizes.hidden
        self.head = sizes.hidden // sizes.heads
        self.kv = self.head * sizes.kv_heads
        matrices = {
            "attend.qkv": (self.hidden + 2 * self.kv, self.hidden),
            "attend.out": (self.hidden, self.hidden),
            "mlp.up": (2 * sizes.ffn, self.hidden),
            "mlp.down": (self.hidden, sizes.ffn),
        }
        values = {name: 0.02 * torch.randn(shape, device=device) for name, shape in matrices.items()}
        values |= {name: torch.ones(self.hidden, device=device) for name in ("attend_gain", "mlp_gain")}
        self.params = {name: torch.nn.Parameter(value.to(dtype)) for name, value in values.items()}

        angles = rope_angles(sizes.seq, self.head, device).unsqueeze(1)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        h = x + self._attend(self._norm(x, "attend_gain"))
        return h + gated_mlp(self.linear, self._norm(h, "mlp_gain"), self.params["mlp.up"], self.params["mlp.down"])

    def _norm(self, x: Tensor, gain: str) -> Tensor:
        return functional.rms_norm(x, (self.hidden,), self.params[gain], eps=1e-5)

    def _attend(self, x: Tensor) -> Tensor:
        parts = self.linear(x, self.params["attend.qkv"]).split([self.hidden, self.kv, self.kv], dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.head)) for part in parts)
        q, k = rotate(q, self.cos, self.sin), rotate(k, self.cos, self.sin)
        by_head = [part.transpose(1, 2) for part in (q, k, v)]
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return self.linear(attended.transpose(1, 2).flatten(2), self.params["attend.out"])

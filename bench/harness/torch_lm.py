"""examples/tiny-lm.f8 in PyTorch, trained on the batches that `fuse8 train` takes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .torch_block import gated_mlp, rope_angles, rotate

HEADS, DEPTH, BATCH, SEQ = 4, 2, 8, 128
WORD = (1 << 64) - 1


def _mix(z: int) -> int:
    """SplitMix64's finalizer."""
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & WORD
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & WORD
    return z ^ z >> 31


def window_at(index: int, count: int, seed: int) -> int:
    """As cli/batches.c shuffles them."""
    key = _mix((_mix(seed) + index // count + 1) & WORD)
    half = max(((count - 1).bit_length() + 1) // 2, 1)
    mask, place = (1 << half) - 1, index % count
    while True:
        for turn in range(4):
            scrambled = _mix((_mix((key + turn) & WORD) + (place & mask)) & WORD)
            place = (place & mask) << half | ((place >> half ^ scrambled) & mask)
        if place < count:
            return place


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, eps=1e-5)


def _rope(x: Tensor) -> Tensor:
    angles = rope_angles(SEQ, x.shape[-1])
    return rotate(x, angles.cos(), angles.sin())


def _loss(params: dict[str, Tensor], windows: Tensor) -> Tensor:
    h = params["table"][windows[:, :-1]]
    for layer in (f"layers.{i}." for i in range(DEPTH)):
        qkv = functional.linear(_norm(h, params[layer + "attention_gain"]), params[layer + "qkv"])
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
        attended = functional.scaled_dot_product_attention(_rope(q), _rope(k), v, is_causal=True)
        h = h + functional.linear(attended.transpose(1, 2).flatten(2), params[layer + "out"])
        normed = _norm(h, params[layer + "mlp_gain"])
        h = h + gated_mlp(functional.linear, normed, params[layer + "up"], params[layer + "down"])
    logits = functional.linear(_norm(h, params["gain"]), params["table"])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(first_params: dict[str, Tensor], text: bytes, rates: Sequence[float], seed: int) -> list[float]:
    """The loss of each step."""
    params = {name: value.clone().requires_grad_() for name, value in first_params.items()}
    matrices, vectors = ([p for p in params.values() if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0}])
    windows = torch.tensor(list(text)).unfold(0, SEQ + 1, SEQ)
    losses = []
    for step, rate in enumerate(rates):
        loss = _loss(params, windows[[window_at(step * BATCH + row, len(windows), seed) for row in range(BATCH)]])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params.values(), 1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    return losses

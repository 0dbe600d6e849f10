"""What the tests of fuse8.te hold its modules against."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def distance(got: Tensor, wanted: Tensor) -> float:
    assert got.shape == wanted.shape
    return float(
        (got.detach().float() - wanted.detach().float()).norm() / wanted.detach().float().norm().clamp(min=1e-3)
    )


def randomized(module: torch.nn.Module) -> torch.nn.Module:
    """So that no bias is zero and no gain is one."""
    for param in module.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return module


def assert_agree(got: Tensor, wanted: Tensor, leaves: Sequence[Tensor], tolerance: float = 1e-4) -> None:
    """In the result, and in the gradient of each leaf."""
    assert distance(got, wanted) < tolerance
    weights = torch.randn(wanted.shape)
    gradients = [torch.autograd.grad((y * weights).sum(), leaves, retain_graph=True) for y in (got, wanted)]
    largest = max(float(each.norm()) for each in gradients[1])
    for at, (mine, theirs) in enumerate(zip(*gradients, strict=True)):
        # A gradient that should be zero, as that of the keys' bias, is rounding noise beside the others.
        error = float((mine - theirs).norm()) / max(float(theirs.norm()), 1e-2 * largest)
        assert error < tolerance, f"the gradient of leaf {at} is off by {error:.1e}"


def norm(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float = 1e-5, zero_centered: bool = False) -> Tensor:
    gain = gain + 1 if zero_centered else gain
    if bias is None:
        return functional.rms_norm(x, gain.shape, gain, eps)
    return functional.layer_norm(x, gain.shape, gain, bias, eps)


def first_norm(module: torch.nn.Module, x: Tensor) -> Tensor:
    return norm(x, module.layer_norm_weight, module.layer_norm_bias, module.eps, module.zero_centered_gamma)


def gated(gate: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: gate(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def mlp(module: torch.nn.Module, x: Tensor, activation: Callable[[Tensor], Tensor] = gelu) -> Tensor:
    biases = (module.fc1_bias, module.fc2_bias) if module.use_bias else (None, None)
    hidden = functional.linear(first_norm(module, x), module.fc1_weight, biases[0])
    return functional.linear(activation(hidden), module.fc2_weight, biases[1])


def attention(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, bias: Tensor | float = 0, scale: float = 0, softcap: float = 0
) -> Tensor:
    """Of tensors as bshd. A query that sees no key gives zeros."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def band(queries: int, keys: int, left: int = 99, right: int = 0, shift: int = 0) -> Tensor:
    return torch.tensor([[i + shift - left <= j <= i + shift + right for j in range(keys)] for i in range(queries)])


def rotate(x: Tensor, angles: Tensor, interleaved: bool = False) -> Tensor:
    """As products of complex numbers. `angles` has one for each pair."""
    part, rest = x.split([2 * angles.shape[-1], x.shape[-1] - 2 * angles.shape[-1]], -1)
    real, imaginary = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    pairs = torch.stack([turned.real, turned.imag], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)

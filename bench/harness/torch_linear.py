"""A linear under fuse8's recipes `none`, `tensorwise` and `rowwise`, in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Linear = Callable[[Tensor, Tensor], Tensor]
Cast = tuple[Tensor, Tensor]  # FP8 codes, and what to multiply them by


def linear_for(recipe: str, *, emulate: bool = False) -> Linear:
    """With `emulate`, tensorwise multiplies its FP8 values in an FP32 GEMM, which on a CPU beats torch._scaled_mm."""

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        if recipe == "none":
            return torch.nn.functional.linear(x, weight)
        rows = x.flatten(0, -2)
        y = _Rowwise.apply(rows, weight) if recipe == "rowwise" else _Tensorwise.apply(rows, weight, emulate)
        return y.unflatten(0, x.shape[:-1])

    return linear


def _cast(values: Tensor, amax: Tensor, dtype: torch.dtype) -> Cast:
    largest = torch.finfo(dtype).max
    scale = largest / amax.float().clamp(min=1e-30)
    return (values.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def _cast_tensor(values: Tensor, dtype: torch.dtype) -> Cast:
    return _cast(values, values.abs().amax(), dtype)


def _cast_rows(values: Tensor) -> Cast:
    return _cast(values, values.abs().amax(dim=1).unsqueeze(1), torch.float8_e4m3fn)


def _transposed(cast: Cast) -> Cast:
    return cast[0].t(), cast[1]


def _product(a: Cast, b: Cast, dtype: torch.dtype, *, fast: bool = False, emulate: bool = False) -> Tensor:
    """a times the transpose of b."""
    (a_codes, a_scale), (b_codes, b_scale) = a, b
    if emulate:
        return (a_codes.float() @ b_codes.float().t()).mul_(a_scale * b_scale).to(dtype)
    # The FP8 GEMM takes only operands that are contiguous along the axis it sums.
    a_codes, b_codes = a_codes.contiguous(), b_codes.contiguous()
    return torch._scaled_mm(
        a_codes, b_codes.t(), scale_a=a_scale, scale_b=b_scale.t(), out_dtype=dtype, use_fast_accum=fast
    )


class _Tensorwise(torch.autograd.Function):
    """The hybrid format. Each tensor is cast once, and backward keeps only the casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, emulate: bool) -> Tensor:
        x8, weight8 = _cast_tensor(x, torch.float8_e4m3fn), _cast_tensor(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(*x8, *weight8)
        ctx.emulate = emulate
        return _product(x8, weight8, x.dtype, fast=True, emulate=emulate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x_codes, x_scale, weight_codes, weight_scale = ctx.saved_tensors
        dy8 = _cast_tensor(dy, torch.float8_e5m2)
        dx = _product(dy8, (weight_codes.t(), weight_scale), dy.dtype, emulate=ctx.emulate)
        dweight = _product(_transposed(dy8), (x_codes.t(), x_scale), dy.dtype, emulate=ctx.emulate)
        return dx, dweight, None


class _Rowwise(torch.autograd.Function):
    """E4M3 throughout. Each GEMM sums along another axis, and so casts its own operands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(_cast_rows(x), _cast_rows(weight), x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        dx = _product(_cast_rows(dy), _cast_rows(weight.t()), dy.dtype)
        dweight = _product(_cast_rows(dy.t()), _cast_rows(x.t()), dy.dtype)
        return dx, dweight

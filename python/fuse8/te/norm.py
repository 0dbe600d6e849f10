"""LayerNorm and RMSNorm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._ops import autocast_type
from ._arguments import check_others, require
from ._module import Device, TransformerEngineBaseModule, device_or_default, parameter

NORMALIZATIONS = ("LayerNorm", "RMSNorm")


def norm_defines(normalization: str, size: int, eps: float, zero_centered_gamma: bool) -> str:
    return f"normalization={normalization} inputs={size} eps={float(eps)!r} zero_centered={bool(zero_centered_gamma)}"


def reset_norm(gain: Tensor, bias: Tensor | None, zero_centered_gamma: bool, sequence_parallel: bool) -> None:
    """The mark tells a trainer to sum the gradient over the ranks, each of which has seen only its own tokens."""
    for param, value in ((gain, 0 if zero_centered_gamma else 1), (bias, 0)):
        if param is not None:
            torch.nn.init.constant_(param, value)
            param.sequence_parallel = sequence_parallel


class _Norm(TransformerEngineBaseModule):
    _normalization: str

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bias: bool | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        check_others(others)
        has_bias = self._normalization == "LayerNorm"
        require("bias", has_bias if bias is None else bias, has_bias)
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or (normalized_shape is not None and hidden_size is not None):
            raise TypeError("give either normalized_shape or hidden_size")
        if dtype and params_dtype:
            raise TypeError("give either dtype or params_dtype")
        self.normalized_shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = bool(sequence_parallel)
        self._defines = norm_defines(self._normalization, math.prod(self.normalized_shape), eps, zero_centered_gamma)
        for name in ("weight", "bias") if has_bias else ("weight",):
            param = parameter(*self.normalized_shape, dtype=dtype or params_dtype, device=device_or_default(device))
            self.register_parameter(name, param)
        self.reset_parameters()

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init:
            reset_norm(self.weight, getattr(self, "bias", None), self.zero_centered_gamma, self.sequence_parallel)

    def forward(self, inp: Tensor) -> Tensor:
        axes = len(self.normalized_shape)
        if inp.shape[-axes:] != self.normalized_shape:
            raise TensorError(f"the input is {list(inp.shape)}, and must end in {list(self.normalized_shape)}")
        params = [self.weight, self.bias] if self._normalization == "LayerNorm" else [self.weight]
        if axes > 1:
            params = [param.flatten() for param in params]
        tensors = [inp.reshape(-1, params[0].shape[0]), *params]
        return self._run_wide("norm.f8", autocast_type(inp.device) or params[0].dtype, self._defines, tensors).view(
            inp.shape
        )

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    _normalization = "LayerNorm"


class RMSNorm(_Norm):
    _normalization = "RMSNorm"

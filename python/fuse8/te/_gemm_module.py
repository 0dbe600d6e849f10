"""What the modules with weights share: their parameters, `main_grad`, and a norm and collectives around their GEMMs."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._ops import autocast_type
from ._arguments import divide, one_of
from ._collectives import ColumnInput, RowOutput
from ._histories import Histories
from ._module import (
    Device,
    Group,
    Initializer,
    Trackers,
    TransformerEngineBaseModule,
    device_or_default,
    parameter,
)
from .norm import NORMALIZATIONS, norm_defines, reset_norm

PARALLEL_MODES = (None, "column", "row")
Results: TypeAlias = Tensor | tuple[Any, ...]


class _IntoMainGrad(torch.autograd.Function):
    """The weight, in FP32 so that its gradient reaches `main_grad` unrounded."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: Tensor, overwrites: bool, signals: bool) -> Tensor:
        ctx.main_grad, ctx.overwrites, ctx.signals, ctx.dtype = main_grad, overwrites, signals, weight.dtype
        return weight.view_as(weight).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.overwrites:
            ctx.main_grad.copy_(gradient)
        else:
            ctx.main_grad.add_(gradient)
        zeros = gradient.new_zeros((), dtype=ctx.dtype).expand_as(gradient) if ctx.signals else None
        return zeros, None, None, None


def _normal(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


class _Gemm(NamedTuple):
    weight: str
    bias: str
    parallel_mode: str | None
    init_method: Initializer


class GemmModule(TransformerEngineBaseModule):
    def __init__(
        self,
        linears: int,
        *,
        experts: int = 1,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        tp_group: Group | None,
        tp_size: int,
        sequence_parallel: bool,
        get_rng_state_tracker: Trackers | None,
        rng_tracker_name: str | None,
        params_dtype: torch.dtype | None,
        device: Device,
        name: str | None,
    ) -> None:
        device = device_or_default(device)
        super().__init__(Histories(linears, experts, device), name)
        self.use_bias, self.return_bias = bool(bias), bool(return_bias)
        self.apply_bias = self.use_bias and not self.return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        self.set_tensor_parallel_group(tp_group)
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.save_original_input = False  # Megatron sets it. Backward reads the same codes either way.
        self.normalization: str | None = None
        self.return_layernorm_output = self.return_layernorm_output_gathered = False
        self._placement: dict[str, Any] = {"dtype": params_dtype, "device": device}
        self._gemms: list[_Gemm] = []

    def set_tensor_parallel_group(self, tp_group: Group | None) -> None:
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(f"tp_group has {tp_group.size()} ranks, but the module was made for {self.tp_size}")
        self.tp_group = tp_group
        self._tp_name: str | None = None if tp_group is None else tp_group.group_name

    # ---- Parameters

    def _shard(self, parallel_mode: str | None, in_features: int, out_features: int) -> tuple[int, int]:
        one_of("parallel_mode", parallel_mode, PARALLEL_MODES)
        return (
            divide("in_features", in_features, self.tp_size if parallel_mode == "row" else 1),
            divide("out_features", out_features, self.tp_size if parallel_mode == "column" else 1),
        )

    def _add_gemm(
        self, weight: str, bias: str, shape: tuple[int, int], mode: str | None, init_method: Initializer | None
    ) -> None:
        self._gemms.append(_Gemm(weight, bias, mode, init_method or _normal))
        self.register_parameter(weight, parameter(*shape, **self._placement))
        empty = torch.empty(0, **self._placement)
        setattr(self, bias, parameter(shape[0], **self._placement) if self.use_bias else empty)

    def _add_norm(
        self, normalization: str, size: int, eps: float, zero_centered_gamma: bool, returned: bool, gathered: bool
    ) -> None:
        one_of("normalization", normalization, NORMALIZATIONS)
        self.normalization, self.eps, self.zero_centered_gamma = normalization, eps, zero_centered_gamma
        self.return_layernorm_output, self.return_layernorm_output_gathered = returned, gathered
        self._norm_defines = norm_defines(normalization, size, eps, zero_centered_gamma)
        self.layer_norm_weight = parameter(size, **self._placement)
        self.layer_norm_bias = parameter(size, **self._placement) if normalization == "LayerNorm" else None

    def _weight_generator(self) -> Any:
        if not self.get_rng_state_tracker:
            return contextlib.nullcontext()
        return self.get_rng_state_tracker().fork(*([self.rng_tracker_name] if self.rng_tracker_name else []))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also marks how each parameter is sharded, in the attributes that Megatron reads."""
        if defer_init:
            return
        if self.normalization:
            reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma, self.sequence_parallel)
        for gemm in self._gemms:
            weight, bias = getattr(self, gemm.weight), getattr(self, gemm.bias)
            if not weight.is_meta:
                with torch.no_grad(), self._weight_generator():
                    gemm.init_method(weight)
            torch.nn.init.zeros_(bias)
            for param in (weight, bias) if gemm.parallel_mode == "column" else (weight,):
                param.tensor_model_parallel = gemm.parallel_mode is not None
                param.partition_dim, param.partition_stride = int(gemm.parallel_mode == "row"), 1
            if gemm.parallel_mode == "row":
                bias.sequence_parallel = self.sequence_parallel
        self.reset_fp8_meta_tensors()

    # ---- Running

    def _activation_dtype(self, inp: Tensor, weight: Tensor) -> torch.dtype:
        dtype = autocast_type(inp.device)
        if dtype is None and inp.dtype != weight.dtype:
            raise TensorError(
                f"outside torch.autocast the input must be {weight.dtype} as the weight is, not {inp.dtype}"
            )
        return dtype or inp.dtype

    def _tracked(self, weight: Tensor, is_first_microbatch: bool | None) -> Tensor:
        """The weight as a GEMM takes it."""
        if not (self.fuse_wgrad_accumulation and weight.requires_grad and torch.is_grad_enabled()):
            return weight
        if getattr(weight, "main_grad", None) is None:
            raise TensorError("with fuse_wgrad_accumulation, each weight needs the attribute main_grad before forward")
        # Megatron, which sets this attribute, starts its reduction when `.grad` arrives, so it gets zeros.
        signals = hasattr(weight, "grad_added_to_main_grad")
        overwrites = bool(is_first_microbatch) or getattr(weight, "overwrite_main_grad", False)
        return _IntoMainGrad.apply(weight, weight.main_grad, overwrites, signals)

    def _exchange(self, collective: Any, x: Tensor) -> Tensor:
        if self._tp_name is None:
            raise RuntimeError("the module is sharded, and has no tp_group: call set_tensor_parallel_group")
        return collective.apply(x, self._tp_name, self.tp_size, self.sequence_parallel)

    def _project(
        self,
        spec: str,
        defines: str,
        inp: Tensor,
        params: Sequence[Tensor],
        bias: Tensor,
        dtype: torch.dtype,
        column: bool,
        row: bool,
    ) -> Results:
        """Runs the norm, if there is one, and a spec with `params`, whose last linear has `bias`."""
        column, row = column and self.tp_size > 1, row and self.tp_size > 1
        x = normed = inp
        gains: list[Tensor] = []
        if self.normalization:
            gains = [param for param in (self.layer_norm_weight, self.layer_norm_bias) if param is not None]
            # The norm fuses with the cast, unless a collective or the caller needs its result.
            if column or self.return_layernorm_output:
                x = normed = self._run_wide("norm.f8", dtype, self._norm_defines, [_rows(x), *gains]).view(x.shape)
                gains = []
        if column:
            x = self._exchange(ColumnInput, x.to(dtype))
            if self.return_layernorm_output_gathered and self.sequence_parallel:
                normed = x
        biased = self.apply_bias and not row
        defines = f"{defines} biased={biased} {self._norm_defines if gains else 'normalization=Identity'}"
        y = self._run_by_recipe(spec, dtype, defines, [_rows(x), *gains, *params, *([bias] if biased else [])])
        if x.dim() != 2:
            y = y.view(*x.shape[:-1], y.shape[-1])
        if row:
            y = self._exchange(RowOutput, y)
            y = y + bias.to(dtype) if self.apply_bias else y
        results = (y, bias.to(dtype)) if self.return_bias else (y,)
        if self.return_layernorm_output:
            return (*results, normed)
        return results if self.return_bias else y


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])

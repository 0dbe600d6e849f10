"""Linear and LayerNormLinear."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import check_others, divide, require
from ._gemm_module import GemmModule, Results
from ._module import Device, Group, Initializer, Trackers

Split = Sequence[str] | Mapping[str, int] | None


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _OneGemm(GemmModule):
    def _add_weights(
        self, in_features: int, out_features: int, mode: str | None, split: Split, init_method: Initializer | None
    ) -> None:
        self.parallel_mode = mode
        self.in_features, self.out_features = self._shard(mode, in_features, out_features)
        self._defines = f"inputs={self.in_features} outputs={self.out_features}"
        if split is None:
            rows = {"": out_features}
        else:
            if not isinstance(split, Mapping):
                split = dict.fromkeys(split, divide("out_features", out_features, len(split)))
            rows = {f"{name.strip('_')}_": count for name, count in split.items()}
        if sum(rows.values()) != out_features:
            raise ValueError(f"parameters_split has {sum(rows.values())} rows, and out_features is {out_features}")
        if len(rows) > 1:
            require("fuse_wgrad_accumulation, beside parameters_split,", self.fuse_wgrad_accumulation, False)
        self.weight_names, self.bias_names = [f"{name}weight" for name in rows], [f"{name}bias" for name in rows]
        for weight, bias, count in zip(self.weight_names, self.bias_names, rows.values(), strict=True):
            columns, count = self._shard(mode, in_features, count)
            self._add_gemm(weight, bias, (count, columns), mode, init_method)
        self.reset_parameters()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **others: Any) -> Results:
        check_others(others)
        weight = _joined([getattr(self, name) for name in self.weight_names])
        bias = _joined([getattr(self, name) for name in self.bias_names])
        dtype, mode = self._activation_dtype(inp, weight), self.parallel_mode
        params = [self._tracked(weight, is_first_microbatch)]
        return self._project("linear.f8", self._defines, inp, params, bias, dtype, mode == "column", mode == "row")

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(_OneGemm):
    """`dtype` is another name for `params_dtype`, for callers that put this class in place of PyTorch's."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Trackers | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Split = None,
        device: Device = None,
        *,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        **others: Any,
    ) -> None:
        check_others(others)
        if dtype and params_dtype:
            raise TypeError("give either dtype or params_dtype")
        super().__init__(
            1,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            params_dtype=params_dtype or dtype,
            device=device,
            name=name,
        )
        self._add_weights(in_features, out_features, parallel_mode, parameters_split, init_method)


class LayerNormLinear(_OneGemm):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Trackers | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        *,
        name: str | None = None,
        **others: Any,
    ) -> None:
        check_others(others)
        super().__init__(
            1,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=None,
            params_dtype=params_dtype,
            device=device,
            name=name,
        )
        if self.tp_size > 1:  # a rank of a row linear has only a part of what the norm needs
            require("parallel_mode", parallel_mode, None, "column")
        returns = return_layernorm_output, return_layernorm_output_gathered
        self._add_norm(normalization, in_features, eps, zero_centered_gamma, *returns)
        self._add_weights(in_features, out_features, parallel_mode, parameters_split, init_method)

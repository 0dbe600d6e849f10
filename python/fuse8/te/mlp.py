"""LayerNormMLP."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import distributed
from ._arguments import check_others, divide, one_of
from ._gemm_module import GemmModule, Results
from ._module import Device, Group, Initializer, Trackers

# The function of specs/mlp.f8, and whether it is a gate.
ACTIVATIONS = {
    "gelu": ("gelu", False),
    "geglu": ("gelu", True),
    "qgelu": ("qgelu", False),
    "qgeglu": ("qgelu", True),
    "relu": ("relu", False),
    "reglu": ("relu", True),
    "srelu": ("srelu", False),
    "sreglu": ("srelu", True),
    "silu": ("silu", False),
    "swiglu": ("silu", True),
    "glu": ("sigmoid", True),
    "clamped_swiglu": ("clamped", True),
}


def _activation_defines(activation: str, params: Mapping[str, float]) -> str:
    known = ("alpha", "limit", "glu_linear_offset") if activation == "clamped_swiglu" else ()
    if unknown := [name for name in params if name not in known]:
        raise TypeError(f"the activation {activation} takes no '{unknown[0]}' in activation_params")
    function, gated = ACTIVATIONS[activation]
    return " ".join([f"activation={function} gated={gated}", *(f"{name}={float(params[name])!r}" for name in params)])


class LayerNormMLP(GemmModule):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Trackers | None = None,
        tp_group: Group | None = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        *,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        name: str | None = None,
        checkpoint: bool = False,
        **others: Any,
    ) -> None:
        check_others(others)
        one_of("activation", activation, ACTIVATIONS)
        super().__init__(
            2,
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
        self.activation, self.checkpoint = activation, checkpoint
        self.set_parallel_mode = bool(set_parallel_mode)
        self.size_per_partition = divide("ffn_hidden_size", ffn_hidden_size, self.tp_size if set_parallel_mode else 1)
        width = self.size_per_partition * (2 if ACTIVATIONS[activation][1] else 1)
        activation_defines = _activation_defines(activation, activation_params or {})
        self._defines = f"inputs={hidden_size} width={width} fc1_biased={self.use_bias} {activation_defines}"

        returns = return_layernorm_output, return_layernorm_output_gathered
        self._add_norm(normalization, hidden_size, eps, zero_centered_gamma, *returns)
        column, row = ("column", "row") if set_parallel_mode else (None, None)
        self._add_gemm("fc1_weight", "fc1_bias", (width, hidden_size), column, init_method)
        self._add_gemm("fc2_weight", "fc2_bias", (hidden_size, self.size_per_partition), row, output_layer_init_method)
        self.reset_parameters()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Results:
        if self.checkpoint:
            results: Results = distributed.checkpoint(self._mlp, inp, is_first_microbatch, use_reentrant=False)
            return results
        return self._mlp(inp, is_first_microbatch)

    def _mlp(self, inp: Tensor, is_first_microbatch: bool | None) -> Results:
        dtype, parallel = self._activation_dtype(inp, self.fc1_weight), self.set_parallel_mode
        fc1, fc2 = (self._tracked(weight, is_first_microbatch) for weight in (self.fc1_weight, self.fc2_weight))
        params = [fc1, self.fc1_bias, fc2] if self.use_bias else [fc1, fc2]
        return self._project("mlp.f8", self._defines, inp, params, self.fc2_bias, dtype, parallel, parallel)

    def extra_repr(self) -> str:
        return f"{self.fc1_weight.shape[1]}, {self.size_per_partition}, {self.normalization}, {self.activation}"

"""MultiheadAttention."""

from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ._arguments import check_others, divide, one_of, require
from ._gemm_module import Results
from ._masks import Mask, Window
from ._module import Device, Group, Initializer, Trackers
from .attention import DotProductAttention
from .linear import LayerNormLinear, Linear
from .norm import LayerNorm, RMSNorm
from .rope import apply_rotary_pos_emb


class _L2Normalization(torch.nn.Module):
    """An RMSNorm without a gain."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps)


def _head_norm(kind: str | None, size: int, eps: float, **placement: Any) -> torch.nn.Module | None:
    one_of("qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
    if kind is None:
        return None
    if kind == "L2Normalization":
        return _L2Normalization(eps)
    return (RMSNorm if kind == "RMSNorm" else LayerNorm)(size, eps, **placement)


class Composite(torch.nn.Module):
    """A module of other modules, to which it passes these calls."""

    def _tell_children(self, method: str, *arguments: Any) -> None:
        for child in self.children():
            if hasattr(child, method):
                getattr(child, method)(*arguments)

    def set_tensor_parallel_group(self, tp_group: Group | None) -> None:
        self._tell_children("set_tensor_parallel_group", tp_group)

    def reset_fp8_meta_tensors(self) -> None:
        self._tell_children("reset_fp8_meta_tensors")

    def set_context_parallel_group(self, cp_group: object, *_arguments: object, **_keywords: object) -> None:
        require("cp_group", cp_group, None)


class MultiheadAttention(Composite):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Group | None = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Trackers | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        check_others(others)
        self.name, self.layer_number, self.qkv_format = name, layer_number, qkv_format
        self.attention_type, self.input_layernorm, self.return_bias = attention_type, input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        size = kv_channels or divide("hidden_size", hidden_size, num_attention_heads)
        self.hidden_size_per_attention_head = size
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        shards = self.tp_size if set_parallel_mode else 1
        self._groups = divide("num_gqa_groups", self.num_gqa_groups, shards)
        self._queries_of_a_group = divide("num_attention_heads", num_attention_heads, self.num_gqa_groups)

        placement: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        self.q_norm = _head_norm(qk_norm_type, size, qk_norm_eps, **placement)
        self.k_norm = _head_norm(qk_norm_type, size, qk_norm_eps, **placement)
        common: dict[str, Any] = placement | {
            "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        column: dict[str, Any] = common | {
            "init_method": init_method,
            "parallel_mode": "column" if set_parallel_mode else None,
        }
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }

        def projection(rows: dict[str, int], normed: bool, split: bool = not fuse_qkv_params) -> torch.nn.Module:
            outputs = sum(rows.values())
            keywords: dict[str, Any] = column | {"parameters_split": rows if split else None}
            if normed:
                return LayerNormLinear(hidden_size, outputs, **keywords, **norm)
            return Linear(hidden_size, outputs, **keywords)

        query = {"query": size * num_attention_heads}
        key_value = dict.fromkeys(("key", "value"), size * self.num_gqa_groups)
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(query | key_value, input_layernorm))
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            self.add_module(self._first, projection(query, input_layernorm, input_layernorm and not fuse_qkv_params))
            self.key_value = projection(key_value, normed=False)
        self.core_attention = DotProductAttention(
            num_attention_heads,
            size,
            self.num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            softcap=softcap,
            sequence_parallel=sequence_parallel,
            tp_size=shards,
            get_rng_state_tracker=get_rng_state_tracker,
            layer_number=layer_number,
            attention_type=attention_type,
        )
        self.proj = Linear(
            query["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **common,
        )

    def _split_heads(self, x: Tensor, heads_of_a_group: list[int]) -> list[Tensor]:
        """Interleaved rows go group by group, and others part by part."""
        size = self.hidden_size_per_attention_head
        if not self.qkv_weight_interleaved:
            return list(x.unflatten(-1, (-1, size)).split([count * self._groups for count in heads_of_a_group], -2))
        parts = x.unflatten(-1, (self._groups, -1, size)).split(heads_of_a_group, -2)
        return [part.flatten(-3, -2) for part in parts]

    def _place(self, x: Tensor, norm: torch.nn.Module | None, angles: Tensor | None, offsets: Tensor | None) -> Tensor:
        if norm is not None and self.qk_norm_before_rope:
            x = norm(x)
        if angles is not None:
            x = apply_rotary_pos_emb(x, angles, self.qkv_format, None, self.rotary_pos_interleaved, cu_seqlens=offsets)
        return norm(x) if norm is not None and not self.qk_norm_before_rope else x

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        *,
        is_first_microbatch: bool | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        **attention: Any,
    ) -> Results:
        """Further keywords are those of DotProductAttention."""
        if (encoder_output is None) != (self.attention_type == "self"):
            verb = "needs" if encoder_output is None else "takes no"
            raise TensorError(f"attention_type='{self.attention_type}' {verb} encoder_output")
        first = getattr(self, self._first)(hidden_states, is_first_microbatch=is_first_microbatch)
        mixed, *normed = first if self.return_layernorm_output else (first,)
        if encoder_output is None:
            q, k, v = self._split_heads(mixed, [self._queries_of_a_group, 1, 1])
        else:
            q = mixed.unflatten(-1, (-1, self.hidden_size_per_attention_head))
            k, v = self._split_heads(self.key_value(encoder_output, is_first_microbatch=is_first_microbatch), [1, 1])

        angles_q, angles_k = rotary_pos_emb if isinstance(rotary_pos_emb, tuple) else (rotary_pos_emb,) * 2
        q = self._place(q, self.q_norm, angles_q, _starts(attention, "cu_seqlens_q"))
        k = self._place(k, self.k_norm, angles_k, _starts(attention, "cu_seqlens_kv"))
        context = self.core_attention(
            q, k, v, attention_mask, attn_mask_type=attn_mask_type, window_size=window_size, **attention
        )
        projected = self.proj(context, is_first_microbatch=is_first_microbatch)
        results: Results = projected
        return (*(projected if self.return_bias else (projected,)), *normed) if normed else results


def _starts(keywords: dict[str, Any], name: str) -> Tensor | None:
    """Where the packed sequences start."""
    padded = keywords.get(f"{name}_padded")
    return keywords.get(name) if padded is None else padded

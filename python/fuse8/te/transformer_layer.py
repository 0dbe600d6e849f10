"""TransformerLayer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._ops import autocast_type
from ._arguments import check_others, one_of
from ._masks import Mask, Window
from ._module import Device, Group, Initializer, Trackers
from .mlp import LayerNormMLP
from .multihead_attention import Composite, MultiheadAttention
from .norm import LayerNorm, RMSNorm


class TransformerLayer(Composite):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Group | None = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Trackers | None = None,
        fuse_wgrad_accumulation: bool = False,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        check_others(others)
        one_of("layer_type", layer_type, ("encoder", "decoder"))
        sequential = layer_type == "decoder" or apply_residual_connection_post_layernorm or output_layernorm
        if parallel_attention_mlp and sequential:
            raise ValueError("parallel_attention_mlp is for an encoder whose norms come first and feed no residual")
        self.name, self.layer_number, self.layer_type = name, layer_number, layer_type
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.output_layernorm, self.parallel_attention_mlp = output_layernorm, parallel_attention_mlp
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.attn_input_format = attn_input_format
        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.sequence_parallel = sequence_parallel and self.tp_size > 1

        norm: dict[str, Any] = {
            "sequence_parallel": self.sequence_parallel,
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        common: dict[str, Any] = norm | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "set_parallel_mode": set_parallel_mode,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "bias": bias,
            "normalization": normalization,
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
        }
        attention: dict[str, Any] = common | {
            "kv_channels": kv_channels,
            "num_gqa_groups": num_gqa_groups,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "softcap": softcap,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
        }
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                hidden_size,
                num_attention_heads,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **common,
        )
        if output_layernorm:
            kind = LayerNorm if normalization == "LayerNorm" else RMSNorm
            self.layernorm = kind(hidden_size, layernorm_epsilon, **norm)

    def _add_branch(self, residual: Tensor, results: tuple[Tensor, ...], drops_path: bool = True) -> Tensor:
        """`results` are a branch's output, its bias, and perhaps the norm's output, which is then the residual."""
        branch, addend, *normed = results
        branch = branch + addend if addend.numel() else branch
        branch = torch.nn.functional.dropout(branch, self.hidden_dropout, self.training)
        if drops_path and self.drop_path_rate and self.training:  # along the first axis, as Transformer Engine does
            kept = branch.new_ones(len(branch), *[1] * (branch.dim() - 1))
            branch = branch * torch.nn.functional.dropout(kept, self.drop_path_rate)
        return (normed[0] if normed else residual) + branch

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        **attention: Any,
    ) -> Tensor:
        """Further keywords are those of MultiheadAttention. The offsets of the keys are the encoder's."""
        if encoder_output is not None and self.layer_type != "decoder":
            raise TensorError("layer_type='encoder' takes no encoder_output")
        x = hidden_states.to(autocast_type(hidden_states.device) or hidden_states.dtype)
        attention["is_first_microbatch"] = is_first_microbatch
        own_keys = {f"cu_seqlens_kv{kind}": attention.get(f"cu_seqlens_q{kind}") for kind in ("", "_padded")}
        attended = self.self_attention(
            x,
            attention_mask,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            **{**attention, **own_keys},
        )
        if self.parallel_attention_mlp:
            return self._add_branch(x, (attended, self.layernorm_mlp(x, is_first_microbatch)))
        x = self._add_branch(x, attended)
        if self.layer_type == "decoder":
            attended = self.inter_attention(
                x,
                enc_dec_attn_mask,
                encoder_output,
                enc_dec_attn_mask_type,
                enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                **attention,
            )
            x = self._add_branch(x, attended, drops_path=False)
        x = self._add_branch(x, self.layernorm_mlp(x, is_first_microbatch))
        return self.layernorm(x) if self.output_layernorm else x

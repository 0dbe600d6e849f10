"""Transformer Engine's modules, each a wrapper over a spec. `install` makes them answer to its name.

Arguments. An unknown one raises TypeError, and the later ones of long signatures are taken only by keyword. These raise
UnsupportedError unless they are off: `calibrating`, `quantized_model_init` and `fp8_model_init`, `fp8_dpa`, `fp8_mha`,
`fp8_output`, `fp8_grad`, `delay_wgrad_compute`, `single_grouped_weight`, `single_grouped_bias`, `softmax_type`,
`return_max_logit`, `inference_params`, `distribute_saved_activations` and context parallelism. So do a norm without
`elementwise_affine`, a LayerNorm without a bias, `fuse_wgrad_accumulation` with split parameters, a sharded row linear
behind a norm or with experts' biases, a bias or an arbitrary mask in "thd", and recipes with other scales, blocks or
rounding than their defaults, or with `interval`, functions as algorithms, `backward_override="dequantized"` or a
history above 1024. Those that only tune speed or memory, such as `sm_margin` and `seq_length`, have no effect. Names
that callers import but may not use, such as QuantizedTensor, raise when called. The rest of Transformer Engine raises
ImportError, so that callers take their own fallbacks.

Defaults. The recipe is DelayedScaling() on every device. Under `torch.autocast` a module takes its type; otherwise a
linear's input must have its weight's. Each call casts the weights, and `is_first_microbatch` only makes backward
overwrite `main_grad`. Only the mask types with "padding" or "arbitrary" read `attention_mask`, and padded queries give
zeros. Under sequence parallelism, sum the gradients of the parameters whose attribute `sequence_parallel` is true.

Costs. A norm fuses with its GEMM, unless its result is returned or goes to a collective. Each call copies experts'
weights into one tensor, and likewise split parameters, which `fuse_qkv_params=True` saves. Attention builds a mask of
queries by keys for a lopsided window, and for a causal mask or a window if the keys have other lengths than the
queries. In "thd" that mask spans all tokens, and is built for any offsets that differ, so under `torch.compile` pass
one tensor as both.

Modules compile with `fullgraph=True`, except for attention dropout with a `get_rng_state_tracker`. In a compiled graph,
`reduce_amax` takes an all-reduce for each module in place of one for each backward, and a GPU keeps to the slower cold
schedule. `amax_histories()` shows a module's histories, which are cut or padded when `amax_history_len` changes.
"""

from . import distributed, quantization, recipe
from ._install import install
from .attention import DotProductAttention
from .distributed import checkpoint
from .grouped_linear import GroupedLinear
from .linear import LayerNormLinear, Linear
from .mlp import LayerNormMLP
from .multihead_attention import MultiheadAttention
from .norm import LayerNorm, RMSNorm
from .padding import Fp8Padding, Fp8Unpadding
from .quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
from .rope import RotaryPositionEmbedding
from .transformer_layer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "distributed",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "install",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantization",
    "quantized_model_init",
    "recipe",
]

"""Transformer Engine's modules, each a wrapper over a spec. `install` makes them answer to its name."""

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

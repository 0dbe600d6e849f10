"""examples/block.f8 as Transformer Engine's own fused layer. Its FP8 calls were renamed in 2.x; both names work."""

from collections.abc import Iterator
from typing import Any

import torch
import transformer_engine
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.attention import RotaryPositionEmbedding

from .options import BlockSizes
from .torch_step import Step, training_step

VERSION = transformer_engine.__version__
HAS_NEW_NAMES = hasattr(te, "autocast")

# For each of fuse8's recipes, the class that has the same defaults, and the function that says if the chip has it.
RECIPES = {
    "delayed": ("DelayedScaling", "check_fp8_support"),
    "tensorwise": ("Float8CurrentScaling", "check_fp8_support"),
    "blockwise": ("Float8BlockScaling", "check_fp8_block_scaling_support"),
    "mxfp8": ("MXFP8BlockScaling", "check_mxfp8_support"),
}


def why_unsupported(recipe: str) -> str | None:
    if recipe == "none":
        return None
    name, check = RECIPES[recipe]
    if not hasattr(recipes, name):
        return f"version {VERSION} has no {name}"
    supported, reason = getattr(te.quantization if HAS_NEW_NAMES else te.fp8, check)()
    return None if supported else str(reason)


def _autocast(recipe: Any) -> Any:
    if HAS_NEW_NAMES:
        return te.autocast(enabled=recipe is not None, recipe=recipe)
    return te.fp8_autocast(enabled=recipe is not None, fp8_recipe=recipe)


def _graphed(layer: Any, x: Tensor, angles: Tensor, recipe: Any) -> Any:
    prefix = "" if HAS_NEW_NAMES else "fp8_"
    fp8 = {f"{prefix}enabled": recipe is not None, f"{prefix}recipe": recipe}
    return te.make_graphed_callables(
        layer, (x,), sample_kwargs={"rotary_pos_emb": angles}, allow_unused_input=True, **fp8
    )


def _step(sizes: BlockSizes, recipe: Any, x: Tensor, *, graphed: bool) -> Step:
    layer = te.TransformerLayer(
        sizes.hidden,
        sizes.ffn,
        sizes.heads,
        num_gqa_groups=sizes.kv_heads,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        self_attn_mask_type="causal",
        attn_input_format="bshd",
        fuse_qkv_params=True,
        params_dtype=x.dtype,
    )
    angles = RotaryPositionEmbedding(sizes.hidden // sizes.heads)(max_seq_len=sizes.seq).to(x.device)
    run = _graphed(layer, x.requires_grad_(), angles, recipe) if graphed else layer

    def forward(x: Tensor) -> Tensor:
        with _autocast(recipe):  # without is_first_microbatch, the weights are cast afresh, as fuse8's are
            return run(x, rotary_pos_emb=angles)

    return training_step(forward, x, layer.parameters())


def steps(sizes: BlockSizes, recipe_name: str, device: str) -> Iterator[tuple[str, Step]]:
    for way, graphed in (("eager", False), ("CUDA graphs", True)):
        recipe = None if recipe_name == "none" else getattr(recipes, RECIPES[recipe_name][0])()
        x = torch.randn(sizes.batch, sizes.seq, sizes.hidden, device=device, dtype=torch.bfloat16)
        yield f"{VERSION}, {way}", _step(sizes, recipe, x, graphed=graphed)

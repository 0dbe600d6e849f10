"""Checks that the benchmarks' PyTorch layers give the results and gradients of `fuse8 run` on the same weights."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import fuse8, options
from .process import Failure
from .torch_block import Block, gated_mlp
from .torch_linear import linear_for
from .torch_moe import Moe

Tensors = dict[str, Tensor]
BLOCK = options.BlockSizes(hidden=128, heads=4, kv_heads=2, ffn=192, batch=2, seq=32)
MOE = options.MoeSizes(hidden=64, ffn=96, experts=4, top_k=2, tokens=48)

# All runs in FP32. Under FP8 a last bit can tip a cast, but a wrong recipe is off by several percent.
FP32_TOLERANCE, FP8_TOLERANCE = 1e-5, 5e-3


def largest_error(
    spec: Path, sizes: options.Sizes, recipe: str, weights: Tensors, inputs: Tensors, expected: Tensors
) -> float:
    """Of any tensor that `fuse8 run` writes, relative to its norm."""
    with tempfile.TemporaryDirectory() as folder:
        files = {option: Path(folder, f"{option}.safetensors") for option in ("weights", "input", "output")}
        save_file({name: tensor.detach() for name, tensor in weights.items()}, files["weights"])
        save_file({name: tensor.detach() for name, tensor in inputs.items()}, files["input"])
        command = ["run", spec, "--mode", "train", "--target", "cpu", *fuse8.recipe_options(recipe)]
        command += fuse8.defines({**asdict(sizes), "dtype": "f32"})
        fuse8.call(*command, *(word for option, path in files.items() for word in (f"--{option}", path)))
        actual = load_file(files["output"])
        return float(torch.stack([(actual[n] - expected[n]).norm() / expected[n].norm() for n in actual]).max())


def backpropagate(forward: Callable[[Tensor], Tensor], *shape: int) -> tuple[Tensors, Tensors]:
    """Takes a step on random data, and returns its inputs and its results but for the params' gradients."""
    x, dy = torch.randn(shape, requires_grad=True), torch.randn(shape)
    y = forward(x)
    y.backward(dy)
    return {"x": x, "y.grad": dy}, {"y": y.detach(), "x.grad": x.grad}


def block_error(recipe: str, emulate: bool) -> float:
    block = Block(BLOCK, linear_for(recipe, emulate=emulate), "cpu", torch.float32)
    inputs, expected = backpropagate(block.forward, BLOCK.batch, BLOCK.seq, BLOCK.hidden)
    expected |= {f"{name}.grad": param.grad for name, param in block.params.items()}
    return largest_error(fuse8.BLOCK_SPEC, BLOCK, recipe, block.params, inputs, expected)


def moe_error(recipe: str, emulate: bool) -> float:
    moe = Moe(MOE, skew=1.0)
    expert = partial(gated_mlp, linear_for(recipe, emulate=emulate))
    inputs, expected = backpropagate(partial(moe.forward, expert), MOE.tokens, MOE.hidden)
    weights = {"router": moe.router, "router_bias": moe.router_bias}
    expected |= {f"{name}.grad": param.grad for name, param in weights.items()}
    for name, params in (("up", moe.up), ("down", moe.down)):
        weights[name] = torch.stack(params)
        expected[f"{name}.grad"] = torch.stack([param.grad for param in params])
    return largest_error(fuse8.MOE_SPEC, MOE, recipe, weights, inputs, expected)


def main() -> int:
    options.new_parser("check-peers", __doc__).parse_args()
    status = 0
    for layer, error_of, recipe, emulate in (
        ("block", block_error, "none", False),
        ("block", block_error, "tensorwise", False),
        ("block", block_error, "tensorwise", True),
        ("block", block_error, "rowwise", False),
        ("experts", moe_error, "none", False),
        ("experts", moe_error, "tensorwise", True),
    ):
        torch.manual_seed(0)
        try:
            error = error_of(recipe, emulate)
            agrees = error <= (FP32_TOLERANCE if recipe == "none" else FP8_TOLERANCE)
            verdict = f"{'agrees' if agrees else 'DIFFERS'}, by {error:.1e}"
        except Failure as failure:
            agrees, verdict = False, f"failed: {failure}"
        print(f"{layer}, {recipe}{', emulated' if emulate else ''}: {verdict}")
        status |= not agrees
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Times a training step of examples/moe.f8 on the CPU with skewed routing, in turns with a dense layer of the same
FLOPs and with PyTorch's loop over the experts."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from . import fuse8, options
from .process import Failure
from .torch_block import gated_mlp
from .torch_linear import linear_for
from .torch_moe import Expert, Moe, loads_of
from .torch_step import Step, median_ms, training_step
from .turns import take_turns

Programs = dict[str, Callable[[], float]]
DENSE_SPEC = fuse8.ROOT / "bench/one-expert.f8"
DENSE, SPARSE = "fuse8 dense", "fuse8 experts"


def fuse8_programs(moe: Moe, recipe: str, steps: int, folder: Path) -> Programs:
    sizes, router = moe.sizes, folder / "router.safetensors"
    save_file({"router": moe.router.detach(), "router_bias": moe.router_bias.detach()}, router)
    sparse = [*fuse8.defines(asdict(sizes)), "--weights", router]
    dense = fuse8.defines({"hidden": sizes.hidden, "ffn": sizes.ffn, "tokens": sizes.top_k * sizes.tokens})
    return {
        DENSE: partial(fuse8.training_step_ms, DENSE_SPEC, recipe, steps, *dense),
        SPARSE: partial(fuse8.training_step_ms, fuse8.MOE_SPEC, recipe, steps, *sparse),
    }


def pytorch_ms(step: Step, steps: int) -> float:
    try:
        return median_ms(step, steps)
    except RuntimeError as error:  # as from torch.compile without a C++ compiler
        raise Failure(str(error).strip().partition("\n")[0]) from error


def pytorch_programs(moe: Moe, x: torch.Tensor, steps: int, *, compiled: bool) -> Programs:
    programs: Programs = {}
    for label, recipe in (("FP32", "none"), ("tensorwise", "tensorwise")):
        expert: Expert = partial(gated_mlp, linear_for(recipe, emulate=True))
        if compiled:
            # Only the expert is compiled, since the loop depends on the data. Its number of rows becomes dynamic.
            expert = torch.compile(expert, fullgraph=True)
        step = training_step(partial(moe.forward, expert), x, moe.params)
        programs[f"PyTorch {label}, {'compiled' if compiled else 'eager'}"] = partial(pytorch_ms, step, steps)
    return programs


def main() -> int:
    parser = options.new_parser("experts", __doc__)
    parser.add_argument("--recipe", choices=fuse8.RECIPES, default="tensorwise", help="fuse8's")
    parser.add_argument("--skew", type=float, default=1.0, help="the nth expert's load is 1 / n^SKEW of the first's")
    parser.add_argument("--no-pytorch", action="store_true", help="time only fuse8")
    options.add_turns(parser)
    options.add_sizes(parser, options.MoeSizes(hidden=1024, ffn=1024, experts=16, top_k=2, tokens=1024))
    arguments = parser.parse_args()
    sizes = options.sizes_from(arguments, options.MoeSizes)
    if sizes.top_k > sizes.experts:
        parser.error("--top-k is more than --experts")

    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # an expert with one row, for one, needs code of its own
    moe, x = Moe(sizes, arguments.skew), torch.randn(sizes.tokens, sizes.hidden)
    print(f"A training step of a mixture of experts on {fuse8.device_name('cpu')}: {options.describe(sizes)}")
    print(f"fuse8 runs {arguments.recipe}. PyTorch {torch.__version__} multiplies in FP32, also after casting to FP8.")
    print("Rows for each expert:", *loads_of(moe.route(x)[1], sizes.experts).tolist())
    print("fuse8 has the same router, but draws its own inputs, so its loads differ from these by chance.")
    with tempfile.TemporaryDirectory() as folder:
        programs = fuse8_programs(moe, arguments.recipe, arguments.steps, Path(folder))
        if not arguments.no_pytorch:
            programs |= pytorch_programs(moe, x, arguments.steps, compiled=False)
            programs |= pytorch_programs(moe, x, arguments.steps, compiled=True)
        return 0 if take_turns(programs, arguments.rounds, baselines=[DENSE, SPARSE]) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times a training step of examples/block.f8 on the CPU under each recipe, in turns. hif8 is tensorwise in HiF8."""

import sys
from dataclasses import asdict
from functools import partial

from . import fuse8, options
from .turns import take_turns


def main() -> int:
    parser = options.new_parser("recipes", __doc__)
    parser.add_argument(
        "--recipes", nargs="+", choices=fuse8.RECIPES, default=fuse8.FP8_RECIPES, help="the first is the baseline"
    )
    options.add_turns(parser)
    options.add_sizes(parser, options.BlockSizes(hidden=1024, heads=16, kv_heads=4, ffn=2816, batch=2, seq=512))
    arguments = parser.parse_args()
    sizes = options.sizes_from(arguments, options.BlockSizes)

    defines = fuse8.defines(asdict(sizes))
    programs = {
        recipe: partial(fuse8.training_step_ms, fuse8.BLOCK_SPEC, recipe, arguments.steps, *defines)
        for recipe in arguments.recipes
    }
    print(f"A training step of a block on {fuse8.device_name('cpu')}: {options.describe(sizes)}")
    return 0 if take_turns(programs, arguments.rounds, baselines=arguments.recipes[:1]) else 1


if __name__ == "__main__":
    sys.exit(main())

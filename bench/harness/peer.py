"""Times one peer under one recipe, as a process that peers.py starts.

It reports each way of running the step as soon as that is timed, so that a crash in a later way loses nothing.
"""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from .options import BlockSizes

if TYPE_CHECKING:
    from .torch_step import Step

PYTORCH, TRANSFORMER_ENGINE = "PyTorch", "Transformer Engine"
REPORT_MARK = "report: "  # libraries print too


def report(**fields: object) -> None:
    print(REPORT_MARK + json.dumps(fields), flush=True)


def skip(reason: str) -> NoReturn:
    report(skipped=reason.strip().partition("\n")[0])
    sys.exit(0)


def pytorch_steps(sizes: BlockSizes, recipe: str, device: str) -> Iterator[tuple[str, "Step"]]:
    import torch

    from .torch_block import Block
    from .torch_linear import linear_for
    from .torch_step import as_cuda_graph, training_step

    if device == "cuda" and recipe != "none" and torch.cuda.get_device_capability() < (8, 9):
        skip("the GPU has no FP8")
    block = Block(sizes, linear_for(recipe), device, torch.bfloat16)
    x = torch.randn(sizes.batch, sizes.seq, sizes.hidden, device=device, dtype=torch.bfloat16)
    step = training_step(torch.compile(block.forward, fullgraph=True, dynamic=False), x, block.params.values())
    yield f"{torch.__version__}, compiled", step
    if device == "cuda":
        yield f"{torch.__version__}, compiled, CUDA graph", as_cuda_graph(step)


def transformer_engine_steps(sizes: BlockSizes, recipe: str, device: str) -> Iterator[tuple[str, "Step"]]:
    try:
        from . import te_block
    except (ImportError, OSError, RuntimeError) as error:  # the last two for a missing native library
        skip(f"cannot be imported: {error}")
    if reason := te_block.why_unsupported(recipe):
        skip(reason)
    return te_block.steps(sizes, recipe, device)


def main(program: str, recipe: str, device: str, steps: str, *sizes: str) -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        skip(f"cannot be imported: {error}")
    from .torch_step import median_ms

    if device == "cuda" and not torch.cuda.is_available():
        skip(f"PyTorch {torch.__version__} finds no GPU")
    if device == "cpu" and program == TRANSFORMER_ENGINE:
        skip("runs only on a GPU")
    ways = pytorch_steps if program == PYTORCH else transformer_engine_steps
    for way, step in ways(BlockSizes(*map(int, sizes)), recipe, device):
        report(way=way, ms=median_ms(step, int(steps), device))


if __name__ == "__main__":
    main(*sys.argv[1:])

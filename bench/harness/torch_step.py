"""Makes and times PyTorch's training steps the way `fuse8 bench` does its own."""

import time
from collections.abc import Callable, Iterable
from statistics import median

import torch
from torch import Tensor

Step = Callable[[], None]
WARM_UP_STEPS = 2


def training_step(forward: Callable[[Tensor], Tensor], x: Tensor, params: Iterable[Tensor]) -> Step:
    """Forward and backward, to the gradients of x and of the params."""
    leaves = [x.requires_grad_(), *params]
    dy = torch.randn_like(x)

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None  # so that backward writes gradients and does not add to them
        forward(x).backward(dy)

    return step


def as_cuda_graph(step: Step) -> Step:
    # Lazy initialization cannot be captured, and PyTorch wants it done away from the default stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    replay: Step = graph.replay
    return replay


def median_ms(step: Step, steps: int, device: str = "cpu") -> float:
    """By the host's clock, waiting for each step."""
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[WARM_UP_STEPS:])

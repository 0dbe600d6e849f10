"""The targets for fuse8 inside PyTorch: a model of transformers under torch.compile, and the cost of a call."""

import os
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuse8
import fuse8.torch

from .corpus import model_folder, tom_sawyer
from .fuse8 import ROOT
from .scores import Bench, Figures, Score, require
from .turns import ratios

BATCH, LENGTH = 2, 512
CALLS = 2000


def _gradient(model: torch.nn.Module) -> Tensor:
    return torch.cat([param.grad.flatten() for param in model.parameters()])


def backend(bench: Bench) -> Iterator[Score]:
    """Forward and backward from FP32 params. fuse8 goes first, so it also pays for what Dynamo sets up once."""
    folder = model_folder(bench.model)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(tom_sawyer()[:20000]).input_ids[: BATCH * LENGTH])

    def step(forward: Callable[..., torch.nn.Module]) -> None:
        model.zero_grad()
        forward(input_ids=ids.view(BATCH, -1), labels=ids.view(BATCH, -1), use_cache=False).loss.backward()

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(bench.folder / "inductor")
    torch.compiler.reset()
    ways = {
        "fuse8": torch.compile(model, backend=fuse8.torch.backend),
        "Inductor": torch.compile(model),
        "eager": model,
    }
    first, gradients = {}, {}
    for name, forward in ways.items():
        started = time.perf_counter()
        step(forward)
        first[name], gradients[name] = time.perf_counter() - started, _gradient(model)
    cosine = float(torch.cosine_similarity(gradients["fuse8"].double(), gradients["eager"].double(), dim=0))
    require(cosine > 0.9, f"the gradient's cosine with PyTorch's is {cosine:.3f}")
    share = fuse8.torch.explain().fp8_share

    def timed(name: str) -> Figures:
        return {name: 1000 * timeit.timeit(partial(step, ways[name]), number=1)}

    for forward in ways.values():  # the second step still touches new memory
        step(forward)
    series = bench.take_turns([partial(timed, name) for name in ways])
    figures = "; ".join(f"{name} {median(series[name]):.0f} ms" for name in ways) + f"; {share:.0%} of FLOPs in FP8"
    work = f"A step under torch.compile, {BATCH} x {LENGTH} tokens"
    yield Score(work, figures, "times as fast as Inductor", ratios(series["Inductor"], series["fuse8"]), 1.3)
    figures = f"fuse8 {first['fuse8']:.1f} s; Inductor {first['Inductor']:.1f} s"
    yield Score("Its first call, with empty caches", figures, "times as soon", [first["Inductor"] / first["fuse8"]], 1)


def calls(bench: Bench) -> Iterator[Score]:
    """A layer on one token, less the same plan's kernels as a C program runs them."""
    layer = fuse8.torch.Layer(ROOT / "examples/mlp.f8", defines={"dtype": "f32", "hidden": 32, "ffn": 32, "layers": 1})
    x = torch.randn(1, 32, requires_grad=True)
    layer(x).sum().backward()
    instance = fuse8.Instance(layer.plan, dict(layer.named_parameters()))
    instance.load_fp8_state(layer.fp8_state())
    instance.bind({"x": x.detach()})
    forward = partial(fuse8._library.library().f8_forward, instance._handle._as_parameter_, None, None)

    def microseconds(name: str, call: Callable[[], object]) -> Figures:
        return {name: timeit.timeit(call, number=CALLS) / CALLS * 1e6}

    series = bench.take_turns([partial(microseconds, "layer", lambda: layer(x)), partial(microseconds, "C", forward)])
    beside = [whole - kernels for whole, kernels in zip(series["layer"], series["C"], strict=True)]
    figures = f"{median(series['layer']):.0f} us, of which {median(series['C']):.0f} in kernels"
    yield Score("A layer's call, with its graph for autograd", figures, "us beside the kernels", beside, 100, True)

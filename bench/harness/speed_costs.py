"""The targets for memory, compile time and growth."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from statistics import median

from . import fuse8
from .process import Failure
from .scores import Bench, Figures, Score
from .speed_training import BLOCK
from .turns import ratios

STACK_SPEC = fuse8.ROOT / "bench/stack.f8"
TRAINING = ["--mode", "train", "--target", "cpu"]


def _output_and_peak(command: Sequence[str]) -> tuple[str, int]:
    """With malloc's own settings, since those of the timed peers keep what is freed."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    # A process starts with the peak of the one that it was forked from, and this one holds PyTorch.
    process = subprocess.run(["time", "-f", "%M", *command], capture_output=True, text=True, env=plain)
    if process.returncode:
        raise Failure(process.stderr.strip())
    return process.stdout, 1024 * int(process.stderr.split()[-1])


def _explain(spec: Path, sizes: Mapping[str, object]) -> dict[str, int]:
    report: dict[str, int] = json.loads(fuse8.call("explain", spec, "--json", *TRAINING, *fuse8.defines(sizes)))
    return report


def memory(bench: Bench) -> Iterator[Score]:
    depth, sizes = 8, replace(BLOCK, batch=8)
    defines = {**asdict(sizes), "depth": depth}
    tape, weights = (_explain(STACK_SPEC, defines | own)["saved_bytes"] for own in ({}, {"batch": 0}))
    ours = tape - weights + 2 * sizes.batch * sizes.seq * sizes.hidden  # backward also reads the input
    _, peak = _output_and_peak(fuse8.command("bench", STACK_SPEC, *TRAINING, "--steps", 1, *fuse8.defines(defines)))
    output, their_peak = _output_and_peak(
        [sys.executable, "-m", f"{__package__}.saved_by_pytorch", *map(str, (depth, *astuple(sizes)))]
    )
    figures = (
        f"{ours / 1e6:.0f} MB, beside {weights / 1e6:.0f} MB of FP8 weights; PyTorch: {int(output) / 1e6:.0f} MB. "
        f"Peaks: {peak / 1e6:.0f} and {their_peak / 1e6:.0f} MB"
    )
    work = "Saved activations, 8 blocks, 4,096 tokens"
    yield Score(work, figures, "of eager BF16", [ours / int(output)], 0.55, at_most=True)


def compiling(bench: Bench) -> Iterator[Score]:
    spec = bench.folder / "llama.f8"
    spec.write_text('import "fuse8:llama.f8"\nimport "fuse8:training.f8"\n')

    def seconds(target: str, optimizer: str) -> float:
        os.environ["FUSE8_CACHE"] = str(bench.folder / f"kernels-{optimizer}")
        options = ["--mode", "train", "--optimizer", optimizer, "--target", target]
        start = time.perf_counter()
        fuse8.call("compile", spec, *options, "-o", bench.folder / "llama.f8plan")
        return time.perf_counter() - start

    for work, target, rounds, limit in (
        ("Compiling a 32-layer Llama for training, CPU", "cpu", bench.rounds, 0.3),
        ("The same for sm_90, cold", "sm_90", 1, 10),
        ("The same, cached", "sm_90", bench.rounds, 0.5),
    ):
        plain, with_adamw = ([seconds(target, optimizer) for _ in range(rounds)] for optimizer in ("none", "adamw"))
        yield Score(work, f"with AdamW: {median(with_adamw):.2f} s", "s", plain, limit, at_most=True)


def _growth(bench: Bench, what: str, spec: Path, fixed: Mapping[str, int], growing: Mapping[str, int]) -> Score:
    def costs(times: int) -> Figures:
        sizes = {**fixed, **{name: times * value for name, value in growing.items()}}
        report = json.loads(fuse8.call("bench", spec, "--json", *TRAINING, "--steps", 3, *fuse8.defines(sizes)))
        held = _explain(spec, sizes)
        return {
            f"step {times}": report["median_ms"],
            f"compile {times}": report["compile_ms"],
            f"memory {times}": held["saved_bytes"] + held["workspace_bytes"],
        }

    series = bench.take_turns([lambda: costs(1), lambda: costs(10)])
    step, compile_time, held = (
        ratios(series[f"{cost} 10"], series[f"{cost} 1"]) for cost in ("step", "compile", "memory")
    )
    figures = f"memory {median(held):.1f} times, compile time {median(compile_time):.1f} times"
    return Score(f"Ten times the {what}", figures, "times the step", step, 10, at_most=True)


def growth(bench: Bench) -> Iterator[Score]:
    yield _growth(bench, "layers", STACK_SPEC, {"batch": 1}, {"depth": 2})
    yield _growth(bench, "tokens", STACK_SPEC, {"depth": 1}, {"batch": 2})
    fixed, growing = {"hidden": 512, "ffn": 512}, {"experts": 8, "tokens": 256}
    yield _growth(bench, "experts, each with as many tokens", fuse8.MOE_SPEC, fixed, growing)

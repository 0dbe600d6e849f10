"""Times a training step of examples/block.f8 in fuse8, PyTorch and Transformer Engine, each recipe in a process of its
own. A peer that is not installed is skipped. Transformer Engine calls tensorwise "current scaling"."""

import json
import math
import sys
import time
from dataclasses import asdict, astuple, dataclass

from . import fuse8, options
from .peer import PYTORCH, REPORT_MARK, TRANSFORMER_ENGINE
from .process import Failure, output_of
from .table import print_table

FUSE8 = "fuse8"
FUSE8_RECIPES = ("none", "delayed", "tensorwise", "rowwise", "blockwise", "mxfp8")

# In order of interest, since time may run out.
ENTRIES = (
    *((FUSE8, recipe) for recipe in FUSE8_RECIPES),
    (TRANSFORMER_ENGINE, "delayed"),
    (PYTORCH, "tensorwise"),
    (PYTORCH, "none"),
    (TRANSFORMER_ENGINE, "tensorwise"),
    (TRANSFORMER_ENGINE, "blockwise"),
    (TRANSFORMER_ENGINE, "mxfp8"),
    (PYTORCH, "rowwise"),
    (TRANSFORMER_ENGINE, "none"),
)
# Under --seconds, the most that one process gets, so that one that hangs leaves time for the others.
MOST_SECONDS = {FUSE8: 30, TRANSFORMER_ENGINE: 60, PYTORCH: 100}
FEWEST_SECONDS = 3


@dataclass
class Result:
    ms: float | None = None
    note: str = ""
    failed: bool = False


@dataclass
class Job:
    sizes: options.BlockSizes
    device: str
    steps: int

    def time_fuse8(self, recipe: str, seconds: float | None) -> Result:
        defines = fuse8.defines(asdict(self.sizes))
        try:
            ms = fuse8.training_step_ms(
                fuse8.BLOCK_SPEC, recipe, self.steps, *defines, target=self.device, seconds=seconds
            )
        except Failure as failure:
            return Result(note=f"failed: {failure}", failed=True)
        return Result(ms)

    def time_peer(self, program: str, recipe: str, seconds: float | None) -> Result:
        arguments = (program, recipe, self.device, self.steps, *astuple(self.sizes))
        try:
            return fastest_way(output_of([sys.executable, "-m", f"{__package__}.peer", *map(str, arguments)], seconds))
        except Failure as failure:
            partial = fastest_way(failure.output)
            note = f"{partial.note}; then failed: {failure}" if partial.ms else f"failed: {failure}"
            return Result(partial.ms, note, failed=True)


def fastest_way(output: str) -> Result:
    reports = [json.loads(line.partition(REPORT_MARK)[2]) for line in output.splitlines() if REPORT_MARK in line]
    results = [Result(r["ms"], r["way"]) if "ms" in r else Result(note=f"skipped: {r['skipped']}") for r in reports]
    return min(results, key=lambda result: result.ms or math.inf, default=Result())


def run_entries(job: Job, deadline: float | None) -> dict[tuple[str, str], Result]:
    results = {}
    for program, recipe in ENTRIES:
        limit = None if deadline is None else min(MOST_SECONDS[program], deadline - time.monotonic())
        if limit is not None and limit < FEWEST_SECONDS:
            result = Result(note="skipped: out of time")
        elif program == FUSE8:
            result = job.time_fuse8(recipe, limit)
        else:
            result = job.time_peer(program, recipe, limit)
        print(f"{program}, {recipe}:", f"{result.ms:.3f} ms" if result.ms else result.note, file=sys.stderr)
        results[program, recipe] = result
    return results


def print_results(results: dict[tuple[str, str], Result]) -> None:
    def ratio(result: Result, recipe: str) -> str:
        baseline = results[FUSE8, recipe].ms
        return f"{result.ms / baseline:.3f}" if result.ms and baseline else ""

    rows = []
    for (program, recipe), result in sorted(results.items(), key=lambda item: FUSE8_RECIPES.index(item[0][1])):
        median = f"{result.ms:.3f}" if result.ms else ""
        rows.append([recipe, program, median, ratio(result, recipe), ratio(result, "none"), result.note])
    print_table(["Recipe", "Program", "Median, ms", "Ratio to fuse8", "Ratio to fuse8 BF16", "Note"], rows)
    print("`none` is BF16. fuse8 writes the weights' gradients in FP32, and its peers in BF16.")


def main() -> int:
    parser = options.new_parser("peers", __doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="give the CPU small sizes")
    parser.add_argument("--steps", type=options.positive, default=20, metavar="N", help="timed steps")
    parser.add_argument("--seconds", type=float, help="end within this time, and skip what does not fit")
    options.add_sizes(parser, options.LLAMA_3_8B)
    arguments = parser.parse_args()
    deadline = None if arguments.seconds is None else time.monotonic() + arguments.seconds
    job = Job(options.sizes_from(arguments, options.BlockSizes), arguments.device, arguments.steps)

    try:
        device = fuse8.device_name(job.device)
    except Failure as failure:
        sys.exit(f"error: {failure}")
    if device.startswith("simulated"):
        sys.exit("error: times on the simulated device mean nothing")
    results = run_entries(job, deadline)
    print(f"A training step of a block on the {'CPU' if job.device == 'cpu' else 'GPU'} ({device}):")
    print(options.describe(job.sizes))
    print_results(results)
    return int(any(result.failed for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

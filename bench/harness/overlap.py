"""Times examples/mlp.f8 on two ranks of one thread, with sequence parallelism: over shared memory, and over a TCP link
that is slowed until a step's bytes take as long as its work. The link is the loopback of a network namespace."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from . import fuse8, options
from .process import output_of
from .table import print_table
from .turns import print_turns, run_turns

INSIDE = "FUSE8_BENCH_HAS_OWN_NETWORK"
MPIRUN = "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl_tcp_if_include lo"
DEFAULT_RECIPES = {"infer": "rowwise", "train": "delayed"}
BF16_BYTES = 2
WHOLE = ("--overlap-chunks", "1")


@dataclass(frozen=True)
class Job:
    sizes: options.MlpSizes
    mode: str
    recipe: str
    steps: int

    def step_ms(self, transport: str, *more: str) -> float:
        bench = fuse8.command(
            *("bench", fuse8.MLP_SPEC, "--json", "--mode", self.mode, "--target", "cpu", "--steps", self.steps),
            *("--threads", 1, "--tp", 2, "--sequence-parallel", *fuse8.recipe_options(self.recipe)),
            *fuse8.defines(asdict(self.sizes)),
            *more,
        )
        return float(json.loads(output_of([*MPIRUN.split(), "--mca", "btl", f"{transport},self", *bench]))["median_ms"])

    def step_bytes(self) -> int:
        """As the kernel counts them, both ways. One more step tells them from those of starting up. They do not depend
        on the inner width, so that is made small."""
        sent = []
        for steps in (1, 2):
            before = loopback_bytes()
            replace(self, sizes=replace(self.sizes, ffn=256), steps=steps).step_ms("tcp")
            sent.append(loopback_bytes() - before)
        return sent[1] - sent[0]


def loopback_bytes() -> int:
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[0])


def measure_overlap(job: Job, chunks: Sequence[str], rounds: int) -> bool:
    moved, work_ms = job.step_bytes(), job.step_ms("vader", *WHOLE)
    bits_per_second = round(8 * moved / (work_ms / 1e3))
    # The bucket holds two of the loopback's packets, so an idle link saves up next to nothing.
    output_of(f"tc qdisc add dev lo root tbf rate {bits_per_second}bit burst 132kb limit 64mb".split())
    programs = {
        "shared memory, whole": partial(job.step_ms, "vader", *WHOLE),
        "shared memory, in chunks": partial(job.step_ms, "vader", *chunks),
        "slow link, whole": partial(job.step_ms, "tcp", *WHOLE),
        "slow link, in chunks": partial(job.step_ms, "tcp", *chunks),
    }
    times, failures = run_turns(programs, rounds)
    output_of(["tc", "qdisc", "del", "dev", "lo", "root"])
    print(
        f"\n{job.mode}, {job.recipe}: {moved / 1e6:.1f} MB take {work_ms:.0f} ms at {bits_per_second / 1e6:.0f} Mbit/s"
    )
    print_turns(times, failures, baselines=["shared memory, whole"])
    if failures:
        return False
    for name in ("slow link, whole", "slow link, in chunks"):
        exposed = median(a - b for a, b in zip(times[name], times["shared memory, whole"], strict=True))
        print(f"{name}: {1 - exposed / work_ms:.0%} of the communication is hidden")
    return True


def count_gathered_bytes(job: Job) -> None:
    """A forward step gathers the input of the first linear. Its other two collectives move BF16 under any recipe."""
    rows, others = [], 2 * job.sizes.layers * job.sizes.tokens * job.sizes.hidden * BF16_BYTES
    for recipe in ("none", "tensorwise", "rowwise", "mxfp8"):
        total = replace(job, mode="infer", recipe=recipe).step_bytes()
        rows.append([recipe, f"{total / 1e6:.2f}", f"{(total - others) / 1e6:.2f}"])
    print_table(["Recipe", "A forward step, MB", "Less its reduce-scatter and its result, MB"], rows)


def main() -> int:
    parser = options.new_parser("overlap", __doc__)
    parser.add_argument("--modes", nargs="+", choices=("infer", "train"), default=("infer", "train"))
    parser.add_argument("--recipe", choices=fuse8.RECIPES, help="None is each mode's own default")
    parser.add_argument("--chunks", type=options.positive, metavar="N", help="None leaves it to the compiler")
    options.add_turns(parser, rounds=3, steps=2)
    options.add_sizes(parser, options.MlpSizes(hidden=4096, ffn=14336, layers=1, tokens=1024))
    arguments = parser.parse_args()
    if INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *sys.orig_argv], {**os.environ, INSIDE: "1"})
    output_of(["ip", "link", "set", "lo", "up"])

    job = Job(options.sizes_from(arguments, options.MlpSizes), "infer", "none", arguments.steps)
    chunks = ("--overlap-chunks", str(arguments.chunks)) if arguments.chunks else ()
    print(f"Two ranks on {fuse8.device_name('cpu')}: {options.describe(job.sizes)}")
    count_gathered_bytes(job)
    jobs = [replace(job, mode=mode, recipe=arguments.recipe or DEFAULT_RECIPES[mode]) for mode in arguments.modes]
    ran = [measure_overlap(each, chunks, arguments.rounds) for each in jobs]
    return 0 if all(ran) else 1


if __name__ == "__main__":
    sys.exit(main())

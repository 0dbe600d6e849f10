"""Measures fuse8 on the CPU against its targets. Each part checks results first, and then has fuse8, its peers and the
machine's ceilings take turns on the same threads. A missed target is reported, and is no failure."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from . import fuse8, options, speed_costs, speed_pytorch, speed_serving, speed_training
from .corpus import MODEL
from .process import Failure
from .scores import Bench, Score
from .table import print_table

PARTS: dict[str, Callable[[Bench], Iterator[Score]]] = {
    "step": speed_training.step,
    "gemms": speed_training.gemms,
    "backend": speed_pytorch.backend,
    "calls": speed_pytorch.calls,
    "serving": speed_serving.serving,
    "batches": speed_serving.batches,
    "long": speed_serving.long_context,
    "large": speed_serving.large_model,
    "casts": speed_training.casts,
    "memory": speed_costs.memory,
    "compile": speed_costs.compiling,
    "growth": speed_costs.growth,
}
CEILINGS = {"fma_gflops": "GFLOP/s of FP32 FMAs", "read_gbps": "GB/s read", "copy_gbps": "GB/s moved by a copy"}


def main() -> int:
    parser = options.new_parser("run", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=options.positive, default=5, metavar="N", help="turns that each program gets")
    parser.add_argument("--model", default=MODEL, help="a Llama in one file: a folder, or a name on the hub")
    arguments = parser.parse_args()
    rows, has_failed = [], False
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.rounds, arguments.model)
        bench.read_ceilings()
        for part in arguments.parts:
            print(f"{part}:", file=sys.stderr)
            try:
                for score in PARTS[part](bench):
                    rows.append(score.cells())
            except Failure as failure:
                rows.append([part, f"failed: {failure}"])
                has_failed = True
    print(f"On {fuse8.device_name('cpu')}; medians of {arguments.rounds} rounds, with their ranges. Its ceilings:")
    for name, values in bench.ceilings.items():
        print(f"  {median(values):.1f} {CEILINGS[name]} ({min(values):.1f} to {max(values):.1f})")
    print_table(["Work", "Figures", "Result", "Target", ""], rows)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

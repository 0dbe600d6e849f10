"""Measures the peak memory of training steps of examples/mlp.f8, with FP32 master weights for its BF16 params."""

import json
import os
import struct
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from . import fuse8, options
from .process import Failure
from .table import print_table

F32_BYTES = 4


def write_master_weights(path: Path, sizes: options.MlpSizes) -> int:
    """Their values change no size, so all are alike. Returns how many there are."""
    shapes = {"up": (2 * sizes.ffn, sizes.hidden), "down": (sizes.hidden, sizes.ffn)}
    header: dict[str, object] = {}
    end = 0
    for layer in range(sizes.layers):
        for name, (rows, columns) in shapes.items():
            start, end = end, end + rows * columns * F32_BYTES
            header[f"layers.{layer}.{name}"] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    row = struct.pack("<f", 0.01) * sizes.hidden
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _ in range(end // len(row)):
            file.write(row)
    return end // F32_BYTES


def peak_bytes(*arguments: object) -> int:
    with subprocess.Popen(fuse8.command(*arguments), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Failure("fuse8 failed")
    return usage.ru_maxrss * 1024


def main() -> int:
    parser = options.new_parser("memory", __doc__)
    parser.add_argument("--recipes", nargs="+", choices=fuse8.FP8_RECIPES, default=fuse8.FP8_RECIPES)
    options.add_sizes(parser, options.MlpSizes(hidden=1024, ffn=3584, layers=16, tokens=16))
    arguments = parser.parse_args()
    sizes = options.sizes_from(arguments, options.MlpSizes)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "master.safetensors"
        weights = write_master_weights(path, sizes)
        bench = ["bench", fuse8.MLP_SPEC, "--mode", "train", "--target", "cpu", "--steps", 1]
        bench += ["--weights", path, "--init"]
        for recipe in arguments.recipes:
            command = [*bench, *fuse8.defines(asdict(sizes)), *fuse8.recipe_options(recipe)]
            usual, lean = peak_bytes(*command), peak_bytes(*command, "--zero-redundancy-weights")
            rows.append([recipe, f"{usual / 1e6:.0f}", f"{lean / 1e6:.0f}", f"{(usual - lean) / weights:.2f}"])
    print(f"Peak resident memory with {weights / 1e6:.0f} million weights: {options.describe(sizes)}")
    print_table(["Recipe", "By default, MB", "Zero redundancy, MB", "Saved for each weight, bytes"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())

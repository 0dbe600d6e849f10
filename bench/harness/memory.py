"""Measures peak memory: of training steps of examples/mlp.f8, with FP32 master weights for its BF16 params; and of
loading a dense and a mixture-of-experts checkpoint, up to the first generated token; and of each rank of `fuse8 train`
with --shard-optimizer."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from . import blank_models, fuse8, options
from .process import Failure
from .table import print_table

F32_BYTES = 4
SHARDED = blank_models.Model(hidden=1024, ffn=2048, layers=12, vocabulary=8192)
STORED = ("bf16", "rowwise", "blockwise", "mxfp8", "mxfp4", "nvfp4")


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


def peak_bytes(*arguments: object, launcher: Sequence[str] = ()) -> int:
    """Of the largest process: resident, with the pages of mapped files, and with malloc as it is by default."""
    usual = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    with subprocess.Popen([*launcher, *fuse8.command(*arguments)], stdout=subprocess.DEVNULL, env=usual) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Failure("fuse8 failed")
    return usage.ru_maxrss * 1024


def measure_training(sizes: options.MlpSizes, recipes: Sequence[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "master.safetensors"
        weights = write_master_weights(path, sizes)
        bench = ["bench", fuse8.MLP_SPEC, "--mode", "train", "--target", "cpu", "--steps", 1]
        bench += ["--weights", path, "--init"]
        for recipe in recipes:
            command = [*bench, *fuse8.defines(asdict(sizes)), *fuse8.recipe_options(recipe)]
            usual, lean = peak_bytes(*command), peak_bytes(*command, "--zero-redundancy-weights")
            rows.append([recipe, f"{usual / 1e6:.0f}", f"{lean / 1e6:.0f}", f"{(usual - lean) / weights:.2f}"])
    print(f"Peak resident memory with {weights / 1e6:.0f} million weights: {options.describe(sizes)}")
    print_table(["Recipe", "By default, MB", "Zero redundancy, MB", "Saved for each weight, bytes"], rows)


def measure_loading(forms: Sequence[str]) -> None:
    rows = []
    for name, model in (("dense", blank_models.DENSE), ("experts", blank_models.EXPERTS)):
        with tempfile.TemporaryDirectory() as scratch:
            wide = blank_models.write_folder(Path(scratch) / "bf16", model)
            for form in forms:
                folder = Path(scratch) / form
                if folder != wide:
                    fuse8.call("quantize", wide, "-o", folder, "--fp8-recipe", form)
                size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
                peak = peak_bytes("generate", folder, "--target", "cpu", "--prompt", 1, "--generate", 1)
                rows.append([name, form, f"{size / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / size:.2f}"])
                if folder != wide:
                    shutil.rmtree(folder)
    print("Peak resident memory up to the first token")
    print_table(["Model", "Stored as", "Checkpoint, MB", "Peak, MB", "Ratio"], rows)


def measure_sharding(model: Path | None, ranks: int) -> None:
    """A whole run of two steps, with its checkpoint and its final model."""
    mpirun = f"mpirun -n {ranks} --allow-run-as-root --oversubscribe --bind-to none".split()
    sharded = ["--dp", str(ranks), "--shard-optimizer"]
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = model or blank_models.write_folder(Path(scratch) / "model", SHARDED)
        data, run = Path(scratch) / "tokens", Path(scratch) / "run"
        data.write_bytes(struct.pack("<256i", *range(256)))
        for flags in ([], sharded, [*sharded, "--moment-type", "bf16"]):
            common = [model, "--target", "cpu", "-D", "batch=1", "-D", "seq=16", *flags]
            plan = json.loads(fuse8.call("explain", *common, "--mode", "train", "--optimizer", "adamw", "--json"))
            state = sum(plan["memory"][part] for part in ("params", "gradients", "optimizer_state"))
            train = ["train", *common, "--data", data, "--token-type", "i32", "--steps", 2, "--threads", 1, "-o", run]
            peak = peak_bytes(*train, launcher=mpirun if flags else ())
            figures[" ".join(flags) or "one rank"] = (state, plan["memory"]["total"], peak)
            shutil.rmtree(run)
    rows = [
        [name, *(f"{own / 1e6:.0f} ({own / one:.0%})" for own, one in zip(sizes, figures["one rank"], strict=True))]
        for name, sizes in figures.items()
    ]
    print("Memory of the largest rank in training")
    print_table(["Run", "Training state, MB", "All of the plan, MB", "Peak resident, MB"], rows)


def main() -> int:
    parser = options.new_parser("memory", __doc__)
    parser.add_argument("--only", choices=("training", "loading", "sharding"), help="one of the three")
    parser.add_argument("--model", type=Path, help="sharding: a folder, in place of a blank model")
    parser.add_argument("--ranks", type=int, default=4, help="sharding")
    parser.add_argument("--recipes", nargs="+", choices=fuse8.FP8_RECIPES, default=fuse8.FP8_RECIPES, help="training")
    parser.add_argument("--stored", nargs="+", choices=STORED, default=STORED, help="loading")
    options.add_sizes(parser, options.MlpSizes(hidden=1024, ffn=3584, layers=16, tokens=16))
    arguments = parser.parse_args()
    if arguments.only in (None, "training"):
        measure_training(options.sizes_from(arguments, options.MlpSizes), arguments.recipes)
    if arguments.only in (None, "loading"):
        measure_loading(arguments.stored)
    if arguments.only in (None, "sharding"):
        measure_sharding(arguments.model, arguments.ranks)
    return 0


if __name__ == "__main__":
    sys.exit(main())

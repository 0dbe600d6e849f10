"""Trains examples/tiny-lm.f8 on the bytes of Tom Sawyer under every recipe and from several seeds, and in FP32 beside
PyTorch. The last tenth of the text is held out."""

import csv
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from safetensors.torch import load_file

from . import fuse8, options, torch_lm
from .corpus import tom_sawyer
from .table import print_table

SPEC = fuse8.ROOT / "examples/tiny-lm.f8"
Log = list[dict[str, str]]


@dataclass
class Trainer:
    folder: Path
    steps: int

    def run(self, name: str, seed: int, *more: object) -> Log:
        print(f"{name}, seed {seed}", file=sys.stderr)
        output = self.folder / f"{name}-{seed}"
        data = ["--data", self.folder / "train", "--validation", self.folder / "held-out", "--token-type", "u8"]
        # At three times this rate with a short warm-up, BF16's own seeds end a fifth apart, which would hide a recipe.
        schedule = ["--steps", self.steps, "--lr", 1e-3, "--warmup", self.steps // 5]
        validation = ["--validate-every", 100, "--validation-batches", 64]
        fuse8.call("train", SPEC, "--init", "--seed", seed, "-o", output, *data, *schedule, *validation, *more)
        with (output / "log.csv").open() as log:
            return list(csv.DictReader(log))


def column(log: Log, name: str) -> dict[int, float]:
    return {int(row["step"]): float(row[name]) for row in log if row[name]}


def print_gaps(name: str, losses: list[float], reference: list[float]) -> None:
    gaps = [abs(a / b - 1) for a, b in zip(losses, reference, strict=True)]
    print(f"{name}, against PyTorch in FP32: last losses {losses[-1]:.4f} and {reference[-1]:.4f}.", end=" ")
    print(f"The largest gap is {max(gaps[:50]):.1e} of the loss in the first 50 steps, and {max(gaps):.1e} in all.")


def compare_with_pytorch(trainer: Trainer, text: bytes) -> tuple[list[float], list[float]]:
    exact = ["-D", "dtype=f32", "--fp8-recipe", "none"]
    trainer.run("start", 0, *exact, "--steps", 1, "--lr", 1e-30)  # too small to move a weight
    log = trainer.run("f32", 0, *exact)
    first_params = load_file(trainer.folder / "start-0/weights.safetensors")
    ours = list(column(log, "loss").values())
    rates = list(column(log, "learning_rate").values())
    theirs = torch_lm.train(first_params, text, rates, 0)
    print_gaps("fuse8", ours, theirs)
    # Training amplifies rounding, so the measure of a gap is what one last bit does to PyTorch itself.
    nudged = {name: value.nextafter(2 * value) for name, value in first_params.items()}
    print_gaps("PyTorch from a start that differs in the last bit", torch_lm.train(nudged, text, rates, 0), theirs)
    return ours, theirs


def print_recipes(logs: dict[str, list[Log]]) -> None:
    last = {recipe: [float(log[-1]["validation_loss"]) for log in own] for recipe, own in logs.items()}
    rows = [
        [
            recipe,
            f"{mean(losses):.4f}",
            f"{(max(losses) - min(losses)) / mean(losses):.2%}",
            f"{mean(losses) / mean(last['none']) - 1:+.2%}",
            ", ".join(f"{a / b - 1:+.2%}" for a, b in zip(losses, last["none"], strict=True)),
        ]
        for recipe, losses in last.items()
    ]
    print_table(["Recipe", "Validation loss", "Spread of the seeds", "Against BF16", "Seed by seed"], rows)


def plot(path: Path, logs: dict[str, list[Log]], ours: list[float], theirs: list[float]) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    left.plot(theirs, color="0.75", linewidth=3, label="PyTorch")
    left.plot(ours, color="C0", linewidth=0.8, label="fuse8")
    left.set(title="FP32, from the same start", xlabel="step", ylabel="training loss")
    curves = {recipe: [column(log, "validation_loss") for log in own] for recipe, own in logs.items()}
    means = {recipe: {step: mean(c[step] for c in own) for step in own[0]} for recipe, own in curves.items()}
    steps, bf16 = list(means["none"]), means.pop("none")
    edges = ([100 * (edge(c[step] for c in curves["none"]) / bf16[step] - 1) for step in steps] for edge in (min, max))
    right.fill_between(steps, *edges, color="0.88", label="seeds of BF16")
    for recipe, curve in means.items():
        gaps = [100 * (curve[step] / bf16[step] - 1) for step in steps]
        right.plot(steps, gaps, "--" if recipe in fuse8.FP4_RECIPES else "-", marker=".", label=recipe)
    right.set(title="Recipes against BF16, mean of the seeds", xlabel="step", ylabel="validation loss, % above BF16")
    left.legend()
    right.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = options.new_parser("convergence", __doc__)
    parser.add_argument("--steps", type=options.positive, default=500, metavar="N", help="of each run")
    parser.add_argument("--seeds", type=options.positive, default=3, metavar="N", help="runs of each recipe")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a picture to write")
    arguments = parser.parse_args()
    text = tom_sawyer().encode()
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Path(folder), arguments.steps)
        (trainer.folder / "train").write_bytes(text[:cut])
        (trainer.folder / "held-out").write_bytes(text[cut:])
        ours, theirs = compare_with_pytorch(trainer, text[:cut])
        logs = {
            recipe: [trainer.run(recipe, seed, *fuse8.recipe_options(recipe)) for seed in range(arguments.seeds)]
            for recipe in fuse8.RECIPES
        }
    print_recipes(logs)
    if arguments.plot:
        plot(arguments.plot, logs, ours, theirs)


if __name__ == "__main__":
    main()

"""Fine-tunes a language model on Tom Sawyer with LoRA on all linears, in fuse8 and in transformers with peft. Compares
their speed, their peak memory, and the validation loss of their adapters, which peft measures for both in FP32."""

import argparse
import csv
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import numpy as np

from . import corpus, fuse8, options
from .lora_peer import Settings, validation_loss
from .process import Failure, output_of
from .table import print_table

LEAST_SPEED, MOST_MEMORY, MOST_LOSS = 1.5, 0.5, 1.01  # of peft's


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # the median step's
    peak_bytes: int
    loss: float


def peak_bytes(command: Sequence[str]) -> int:
    """Resident, with the pages of mapped files, and with malloc as it is by default. A child of this process would
    count all of it as its own, so `time` starts the command."""
    with tempfile.NamedTemporaryFile("r") as report:
        usual = ["env", "-u", "MALLOC_MMAP_MAX_", "-u", "MALLOC_TRIM_THRESHOLD_"]
        output_of([*usual, "time", "-f", "%M", "-o", report.name, *command])
        return int(report.read()) * 1024


def run_fuse8(s: Settings, precision: Sequence[str], held_out: Path, run: Path) -> Result:
    """Its peak includes writing the merged model."""
    train = ["train", s.model, "--target", "cpu", "--data", s.tokens, "--steps", s.steps, "-o", run]
    train += ["--lora-rank", s.rank, "--lora-alpha", s.alpha, "--lr", s.rate]
    train += ["--lr-schedule", "constant", "--warmup", 0]
    train += ["--threads", s.threads, *fuse8.defines({"batch": s.batch, "seq": s.seq}), *precision]
    peak = peak_bytes(fuse8.command(*train))
    rates = [float(row["tokens_per_s"]) for row in csv.DictReader((run / "log.csv").read_text().splitlines())]
    return Result(median(rates), peak, validation_loss(s, run / "adapter", held_out))


def run_peft(s: Settings, held_out: Path, run: Path) -> Result:
    """It is quickest where malloc keeps what is freed, and smallest where it does not, so each has a run of its own."""

    def command(steps: int) -> list[str]:
        return [sys.executable, "-m", f"{__package__}.lora_peer", json.dumps(asdict(s) | {"steps": steps}), str(run)]

    peak = peak_bytes(command(2))
    rates = json.loads(output_of(command(s.steps)).splitlines()[-1])
    return Result(median(rates), peak, validation_loss(s, run, held_out))


def compare(arguments: argparse.Namespace, folder: Path) -> bool:
    model, windows = corpus.model_folder(arguments.model), arguments.steps * arguments.batch
    ids = corpus.token_windows(corpus.tom_sawyer(), model, windows + 1 + arguments.validation, arguments.seq).numpy()
    if len(ids) < windows + 1 + arguments.validation:
        raise Failure("the text is too short for that many steps")
    tokens, held_out = folder / "tokens.npy", folder / "held-out.npy"
    np.save(tokens, ids.reshape(-1)[: windows * arguments.seq + 1])
    np.save(held_out, ids[windows + 1 :])
    shared = {name: getattr(arguments, name) for name in ("steps", "batch", "seq", "rank", "alpha", "rate", "threads")}
    s = Settings(str(model), str(tokens), dtype=arguments.peft_dtype, **shared)

    before = validation_loss(s, None, held_out)
    precision = [*fuse8.recipe_options(arguments.recipe), *["--quantize-head"] * arguments.quantize_head]
    ours, theirs = run_fuse8(s, precision, held_out, folder / "fuse8"), run_peft(s, held_out, folder / "peft")
    print(f"{fuse8.device_name('cpu')}, {s.threads} threads. {arguments.model}, rank {s.rank}.")
    print(f"{s.steps} steps of {s.batch} x {s.seq} tokens. The validation loss starts at {before:.4f}.")
    rows = [
        [name, f"{each.tokens_per_s:.0f}", f"{each.peak_bytes / 2**20:,.0f}", f"{each.loss:.4f}"]
        for name, each in ((f"fuse8, {arguments.recipe}", ours), (f"peft, {s.dtype}", theirs))
    ]
    speed, memory = ours.tokens_per_s / theirs.tokens_per_s, ours.peak_bytes / theirs.peak_bytes
    rows.append(["Ratio", f"{speed:.2f}", f"{memory:.2f}", f"{ours.loss / theirs.loss:.4f}"])
    rows.append(["Target", f"{LEAST_SPEED} or more", f"{MOST_MEMORY} or less", f"{MOST_LOSS} or less"])
    print_table(["Program", "Tokens a second", "Peak memory, MiB", "Validation loss"], rows)
    return speed >= LEAST_SPEED and memory <= MOST_MEMORY and ours.loss <= MOST_LOSS * theirs.loss


def main() -> None:
    parser = options.new_parser("lora", __doc__)
    parser.add_argument("--model", default=corpus.MODEL, help="a folder or a hub id")
    for name, default, meaning in (
        ("steps", 16, "of training"),
        ("batch", 4, "sequences in a step"),
        ("seq", 256, "tokens in a sequence"),
        ("rank", 16, "of the adapter"),
        ("alpha", 32, "of the adapter"),
        ("validation", 12, "sequences that are held out"),
        ("threads", len(os.sched_getaffinity(0)), "of each program"),
    ):
        parser.add_argument(f"--{name}", type=options.positive, default=default, metavar="N", help=meaning)
    parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate, which is constant")
    parser.add_argument("--recipe", choices=fuse8.RECIPES, default="rowwise", help="of fuse8's frozen weights")
    parser.add_argument("--quantize-head", action="store_true", help="give fuse8's output head that recipe too")
    parser.add_argument(
        "--peft-dtype", choices=("float32", "bfloat16"), default="float32", help="BF16 is slow on a CPU that lacks it"
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            sys.exit(0 if compare(parser.parse_args(), Path(folder)) else "A target is missed.")
        except Failure as failure:
            sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()

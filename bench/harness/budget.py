"""Gives `fuse8 audit` a budget that is a share of all-tensorwise's KL divergence on one text, and then measures what it
chose through `fuse8 run` on other texts. Every divergence is from the model in FP32, and is the mean over tokens."""

import json
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from . import fuse8, options
from .corpus import MODEL, model_folder, token_windows, tom_sawyer
from .table import print_table

TENSORWISE: list[object] = ["--fp8-recipe", "tensorwise"]


def python_manual() -> str:
    return "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))


def licence() -> str:
    paragraphs = Path("/usr/share/common-licenses/GPL-3").read_text(encoding="utf-8").split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


class Batch:
    """Windows of tokens in a file, with the options that give them to the model."""

    def __init__(self, model: Path, windows: Tensor, folder: Path) -> None:
        self.logits = folder / "logits.safetensors"
        save_file({"input_ids": windows.contiguous()}, folder / "ids.safetensors")
        dims = fuse8.defines({"batch": windows.shape[0], "seq": windows.shape[1]})
        self.words = [model, "--target", "cpu", *dims, "--input", folder / "ids.safetensors"]

    def log_probabilities(self, *compile_options: object) -> Tensor:
        fuse8.call("run", *self.words, *compile_options, "--output", self.logits)
        return load_file(self.logits)["logits"].float().log_softmax(-1)

    def divergences(self, *runs: list[object]) -> list[float]:
        exact = self.log_probabilities("--fp8-recipe", "none", "-D", "dtype=f32")
        return [float((exact.exp() * (exact - self.log_probabilities(*run))).sum(-1).mean()) for run in runs]


def search(batch: Batch, share: float, chosen: Path) -> None:
    budget = share * batch.divergences(TENSORWISE)[0]
    audit = ["audit", *batch.words, *TENSORWISE, "--json", "--no-comparison", "--budget", budget, "-o", chosen]
    start = os.times()
    report = json.loads(subprocess.run(fuse8.command(*audit), stdout=subprocess.PIPE, check=True).stdout)
    end = os.times()
    busy = end.children_user + end.children_system - start.children_user - start.children_system
    print(f"A budget of {budget:.4f} took {end.elapsed - start.elapsed:.0f} s, and {busy:.0f} s of CPU time")
    print(f"It keeps {report['precision']['fp8_share']:.1%} of the blocks' linear FLOPs in FP8", flush=True)


def main() -> int:
    parser = options.new_parser("budget", __doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name to fetch")
    parser.add_argument("--share", type=float, default=0.4, help="of tensorwise's divergence that the budget is")
    parser.add_argument("--windows", type=options.positive, default=4, metavar="N", help="in a batch")
    parser.add_argument("--window", type=options.positive, default=256, metavar="N", help="tokens in each")
    parser.add_argument("--batches", type=options.positive, default=4, metavar="N", help="of each other text")
    parser.add_argument("--file", type=Path, help="keeps the precision; if it exists, the search is skipped")
    arguments = parser.parse_args()
    model = model_folder(arguments.model)

    def windows_of(text: str, batches: int) -> Tensor:
        return token_windows(text, model, batches * arguments.windows, arguments.window)

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chosen = arguments.file or folder / "chosen.precision"
        if not chosen.exists():
            search(Batch(model, windows_of(tom_sawyer(), 1), folder), arguments.share, chosen)
        for title, text in (("Python's manual", python_manual()), ("The GNU GPL", licence())):
            batches = windows_of(text, arguments.batches).split(arguments.windows)
            pairs = [Batch(model, each, folder).divergences(TENSORWISE, ["--precision", chosen]) for each in batches]
            before, after = (statistics.mean(column) for column in zip(*pairs, strict=True))
            ratios = " ".join(f"{own / whole:.2f}" for whole, own in pairs)
            rows.append([title, f"{before:.4f}", f"{after:.4f}", f"{after / before:.2f}", ratios])
    print_table(["Text", "All tensorwise", "Chosen", "Ratio", "Each batch's"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())

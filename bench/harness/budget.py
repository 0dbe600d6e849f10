"""Gives `fuse8 audit` a budget that is a share of all-tensorwise's KL divergence on one text, and then measures what it
chose through `fuse8 run` on other texts. Every divergence is from the model in FP32, and is the mean over tokens."""

import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from . import fuse8, options
from .perplexity import model_folder, token_windows, tom_sawyer
from .table import print_table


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


def main() -> int:
    parser = options.new_parser("budget", __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name to fetch")
    parser.add_argument("--share", type=float, default=0.4, help="of tensorwise's divergence that the budget is")
    parser.add_argument("--windows", type=options.positive, default=4, metavar="N", help="of each text")
    parser.add_argument("--window", type=options.positive, default=256, metavar="N", help="tokens in each")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="gets the precision file")
    arguments = parser.parse_args()
    model = model_folder(arguments.model)
    texts = {"Tom Sawyer (chosen on)": tom_sawyer(), "Python's manual": python_manual(), "The GNU GPL": licence()}
    batches = [token_windows(text, model, arguments.windows, arguments.window) for text in texts.values()]
    tensorwise: list[object] = ["--fp8-recipe", "tensorwise"]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chosen = arguments.keep or folder / "chosen.precision"
        batch = Batch(model, batches[0], folder)
        budget = arguments.share * batch.divergences(tensorwise)[0]
        search = ["audit", *batch.words, *tensorwise, "--json", "--no-comparison", "--budget", budget, "-o", chosen]
        start = os.times()
        report = json.loads(subprocess.run(fuse8.command(*search), stdout=subprocess.PIPE, check=True).stdout)
        end = os.times()
        busy = end.children_user + end.children_system - start.children_user - start.children_system
        print(f"A budget of {budget:.4f} took {end.elapsed - start.elapsed:.0f} s, and {busy:.0f} s of CPU time")
        print(f"It keeps {report['precision']['fp8_share']:.1%} of the blocks' linear FLOPs in FP8")
        sys.stdout.flush()
        rows = []
        for text, windows in zip(texts, batches, strict=True):
            before, after = Batch(model, windows, folder).divergences(tensorwise, ["--precision", chosen])
            rows.append([text, f"{before:.4f}", f"{after:.4f}", f"{after / before:.2f}"])
    print_table(["Text", "All tensorwise", "Chosen", "Ratio"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())

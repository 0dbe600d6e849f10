"""Measures a language model's perplexity through `fuse8 run` on the CPU, under each recipe. The text is the start of
Mark Twain's The Adventures of Tom Sawyer (1876), which is in the public domain, from the test data of Debian's
golang-github-klauspost-compress-dev. hif8 is tensorwise in HiF8."""

import hashlib
import math
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import fuse8, options
from .corpus import MODEL, model_folder, token_windows, tom_sawyer
from .process import Failure
from .table import print_table


def token_losses(model: Path, recipe_options: list[str], windows: Tensor) -> Tensor:
    """Of every token but each window's first. A window runs alone, since a batch would share per-tensor scales."""
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        ids, output = Path(folder, "ids.safetensors"), Path(folder, "logits.safetensors")
        for window in windows:
            save_file({"input_ids": window.unsqueeze(0)}, ids)
            dims = fuse8.defines({"batch": 1, "seq": len(window)})
            fuse8.call("run", model, "--target", "cpu", *dims, *recipe_options, "--input", ids, "--output", output)
            logits = load_file(output)["logits"][0, :-1].float()
            losses.append(torch.nn.functional.cross_entropy(logits, window[1:].long(), reduction="none"))
    return torch.cat(losses).double()


def change(losses: Tensor, baseline: Tensor | None) -> str:
    if baseline is None or losses is baseline:
        return ""
    differences = losses - baseline
    return f"{math.expm1(differences.mean()):+.2%} +- {differences.std() / math.sqrt(len(differences)):.2%}"


def main() -> int:
    parser = options.new_parser("perplexity", __doc__)
    parser.add_argument(
        "folders", nargs="*", type=Path, help="other checkpoints of the model, run on its tokens with no recipe given"
    )
    parser.add_argument("--model", default=MODEL, help="a folder, or a name to fetch")
    parser.add_argument(
        "--recipes", nargs="*", choices=fuse8.FP8_RECIPES, default=fuse8.FP8_RECIPES, help="beside none"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="another text, in UTF-8")
    parser.add_argument("--windows", type=options.positive, default=16, metavar="N", help="the most to run")
    parser.add_argument("--window", type=options.positive, default=512, metavar="N", help="tokens in each")
    arguments = parser.parse_args()
    if arguments.window < 2:
        parser.error("--window must be at least 2")
    try:
        text = arguments.text.read_text(encoding="utf-8") if arguments.text else tom_sawyer()
        model = model_folder(arguments.model)
        windows = token_windows(text, model, arguments.windows, arguments.window)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    runs = [(recipe, model, fuse8.recipe_options(recipe)) for recipe in ("none", *arguments.recipes)]
    runs += [(f"{folder}/", folder, []) for folder in arguments.folders]
    losses, failures = {}, []
    for name, folder, recipe_options in runs:
        print(f"Running {name}", file=sys.stderr)
        try:
            losses[name] = token_losses(folder, recipe_options, windows)
        except Failure as failure:
            failures.append(f"Failed: {name}: {failure}")

    digest = hashlib.sha256(str(windows.tolist()).encode()).hexdigest()[:12]
    print(f"{arguments.model} on {len(windows)} windows of {arguments.window} tokens, whose digest is {digest}")
    rows = [[name, f"{own.mean().exp():.3f}", change(own, losses.get("none"))] for name, own in losses.items()]
    print_table(["Recipe or folder", "Perplexity", "Against none, with its standard error"], rows)
    if "delayed" in losses:
        print("Without a history from training, delayed scales each tensor by its own amax, as tensorwise does.")
    for line in failures:
        print(line)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

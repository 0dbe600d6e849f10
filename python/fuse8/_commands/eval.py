"""fuse8 eval."""

import argparse
import dataclasses
import json
import math
import sys
import time
from typing import Any

from .._evaluation.rows import FOREIGN_OPTIONS
from ..evaluation import DEFAULT_RECIPES, DEFAULT_WINDOW, evaluate
from ..token_file import FORMATS
from .arguments import Once, add_compile_options, compile_options_of

QUIET_SECONDS, TERMINAL_PAUSE, LOG_PAUSE = 2, 0.1, 5

NOTES = """\
The figures, by their keys in the JSON, where each but the first has a value and a standard_error:
  weight_bytes       the size of a checkpoint: codes and scales for quantized linears, and all other params
  perplexity         e to the mean loss of the predicted tokens
  perplexity_change  against the reference. Its error comes from each token's two losses, and so is far smaller
  kl_divergence      the mean of the sum of p log(p / q) over the vocabulary, in nats, with the reference's p
  top1_agreement     the share of positions whose likeliest token is the reference's
The JSON has tokens, windows, window, compared_with, the reference and the rows, which also have name, precision and
overflow. A row that overflows has no figures, and the others go on. Standard errors take the tokens as independent,
so they say nothing of how another text would differ.

Windows do not overlap, and none spans two documents. Each starts with what the tokenizer puts before a text, and all
its other tokens are predicted. A folder takes a window in steps of 64 to 512 tokens, and a tensorwise scale spans one
step; -D tokens=N -D wanted=N sets its length. Memory does not grow with the text. Rows run side by side within 4 GiB,
and further ones take another pass.

Compile options hold for every row. The reference takes only the target, the family and -D, and no FP8 cache. It must
have the same tokenizer. A spec gives logits, and takes either input_ids alone, causally, or the inputs of a serving
step. A linear whose recipe the spec sets keeps it in the reference too.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = NOTES, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model folder or hub id, or with --weights a .f8 spec")
    add("--text", required=True, action=Once, metavar="FILE", help='UTF-8, or .jsonl with a "text" on each line')
    add("--text-format", choices=FORMATS, help="of the text; by default its ending tells")
    add(
        "--recipe",
        "--fp8-recipe",
        dest="recipes",
        action="append",
        default=[],
        metavar="RECIPE[,OPTION...]",
        help="a row, such as mxfp8 or rowwise,weights-only,quantize-head; can be repeated "
        f"(default: {' '.join(DEFAULT_RECIPES)}; for a quantized checkpoint, stored)",
    )
    add(
        "--precision",
        dest="precisions",
        action="append",
        default=[],
        metavar="FILE",
        help="a row that follows a precision file; can be repeated",
    )
    add("--reference", action=Once, metavar="MODEL", help="the unquantized folder or, for a spec, weights")
    add("--window", type=int, metavar="N", help=f"the tokens that the model sees at once (default: {DEFAULT_WINDOW})")
    add("--max-tokens", type=int, metavar="N", help="the most to predict (default: the whole text)")
    add("--json", action="store_true", help="print JSON")
    add("--weights", action="append", default=[], metavar="PATH", help="can be repeated, and the last wins")
    add("--adapter", action=Once, metavar="FOLDER", help="a LoRA adapter of peft's, which the reference gets too")
    add("--tokenizer", action=Once, metavar="FOLDER", help="default: that of the weights, or of the model")
    add("--threads", type=int, default=0, metavar="N", help="default: OMP_NUM_THREADS, or all cores")
    add_compile_options(parser, without=(*FOREIGN_OPTIONS, "recipe", "precision"))


class _Progress:
    """A terminal gets one line that changes, and a log a line now and then. A short run shows nothing."""

    def __init__(self) -> None:
        self._on_terminal, self._first_step = sys.stderr.isatty(), (math.nan, 0)
        self._next = time.monotonic() + QUIET_SECONDS

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if not self._first_step[1]:  # which also cast the weights, so it says nothing of the speed
            self._first_step = now, done
        if now < self._next or done == total:
            return
        self._next = now + (TERMINAL_PAUSE if self._on_terminal else LOG_PAUSE)
        start, before = self._first_step
        left = f", about {(now - start) * (total - done) / (done - before):,.0f} s left" if before < done else ""
        line = f"fuse8: {done:,} of {total:,} tokens{left}"
        print(f"\r{line}\033[K" if self._on_terminal else line + "\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._on_terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)


def _as_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}


def run(arguments: argparse.Namespace) -> None:
    progress = _Progress()
    try:
        evaluation = evaluate(
            arguments.model,
            arguments.text,
            recipes=arguments.recipes,
            precisions=arguments.precisions,
            reference=arguments.reference,
            weights=arguments.weights,
            adapter=arguments.adapter,
            tokenizer=arguments.tokenizer,
            text_format=arguments.text_format,
            window=arguments.window,
            max_tokens=arguments.max_tokens,
            threads=arguments.threads,
            progress=progress,
            **compile_options_of(arguments),
        )
    finally:
        progress.clear()
    print(json.dumps(dataclasses.asdict(evaluation, dict_factory=_as_json), indent=2) if arguments.json else evaluation)

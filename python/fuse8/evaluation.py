"""What quantization costs a language model, measured on a text."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ._evaluation.passes import Spool, divide_into_passes, run_pass
from ._evaluation.predictor import Predictor, check_is_language_model, longest_window, vocabulary_size
from ._evaluation.rows import FOREIGN_OPTIONS, list_rows
from ._evaluation.scores import Estimate, Score, Tally
from ._hub import locate_model
from ._library import PathLike, integer
from ._overlay import GivenWeights, Overlay
from ._windows import windows_of_documents
from .errors import DataError, OptionError, TensorError
from .instance import Instance
from .options import CompileOptions, check_compile_keywords
from .plan import Plan, compile
from .tokenizer import Tokenizer
from .weights import Weights

__all__ = ["Estimate", "Evaluation", "Score", "evaluate"]

DEFAULT_RECIPES = ("rowwise,weights-only", "tensorwise", "rowwise", "blockwise", "mxfp8")
DEFAULT_WINDOW = 512
STEP_LOGITS = 1 << 24  # about the most that a step of a folder gives


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`str` gives the table, and `dataclasses.asdict` what `fuse8 eval --json` prints."""

    tokens: int  # that were predicted
    windows: int
    window: int  # the most tokens in one
    compared_with: str  # in words
    reference: Score
    rows: tuple[Score, ...]

    def __str__(self) -> str:
        table = [["Recipe", "Weights", "Perplexity", "Its change", "KL divergence", "Top-1 agreement"]]
        table += [_cells(score) for score in (self.reference, *self.rows)]
        widths = [max(len(row[column]) for row in table if len(row) > max(column, 3)) for column in range(6)]
        widths[:2] = (max(len(row[column]) for row in table) for column in range(2))
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]
        windows = f"{self.windows:,} window{'s' * (self.windows != 1)} of up to {self.window:,}"
        heading = f"{self.tokens:,} tokens were predicted, in {windows}. Each figure has its standard error."
        return "\n".join([heading, f"The reference is {self.compared_with}.", "", *lines])


def _cells(score: Score) -> list[str]:
    def shown(estimate: Estimate | None, style: str, sign: str = "") -> str:
        return f"{estimate.value:{sign}{style}} +- {estimate.standard_error:{style}}" if estimate else ""

    size = f"{score.weight_bytes / 1e6:,.{1 if score.weight_bytes >= 1e6 else 3}f} MB"
    if score.overflow:
        return [score.name, size, f"overflow: a value was not finite in window {score.overflow}"]
    figures = (score.perplexity, ".3f"), (score.perplexity_change, ".2%", "+"), (score.kl_divergence, ".5f")
    return [score.name, size, *itertools.starmap(shown, figures), shown(score.top1_agreement, ".2%")]


class _Model(Overlay):
    def __init__(self, path: str, weights: "GivenWeights | None", adapter: PathLike | None) -> None:
        super().__init__(path, weights, needs_own=True, adapter=adapter)
        self.path, self.adapter = path, adapter
        if not self.params:
            raise TensorError(f"{path} is not a model folder, so it needs weights")

    def compile(self, options: CompileOptions, sizes: Mapping[str, int]) -> Plan:
        defines = {**sizes, **options["defines"]}
        plan = compile(self.path, mode="serve", weights=self.merged, **options | {"defines": defines})
        self.fit(plan._handle)
        return plan


def _open_reference(model: _Model, reference: PathLike | None, family: PathLike | None) -> tuple[_Model, str]:
    """And what it is, in words."""
    if reference is None and model.is_quantized:
        return model, (
            "the checkpoint's own weights, dequantized, so the rows show only what casting inputs costs; "
            "give the original model as the reference to see all"
        )
    if reference is None:
        return model, "the same model"
    path, weights = (locate_model(reference, family), None) if model.is_folder else (model.path, [reference])
    original = _Model(path, weights, model.adapter)
    return original, str(reference)


def _default_recipes(model: _Model, reference: _Model, options: CompileOptions) -> list[str]:
    if model.is_quantized:
        return ["stored"]
    has_wide_row = reference is not model and not (options.get("weights_only") or options.get("quantize_head"))
    return ["none", *DEFAULT_RECIPES] if has_wide_row else [*DEFAULT_RECIPES]


def _find_tokenizer(model: _Model) -> PathLike:
    folders = [path for path in model.settings_folders() if (path / "tokenizer.json").is_file()]
    if not folders and not model.is_folder:
        raise OptionError("a spec needs a tokenizer: name its folder, or give weights that have one in theirs")
    return folders[0] if folders else model.path


def _choose_window(model: _Model, probe: Plan, window: int | None) -> int:
    limit = probe.info.context_limit if model.is_folder else longest_window(probe)
    if window and limit and window > limit:
        raise OptionError(f"a window of {window} tokens is more than the model's limit of {limit}")
    return window or min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW)


def _serving_sizes(window: int, vocabulary: int) -> dict[str, int]:
    fitting = 1 << (max(STEP_LOGITS // vocabulary, 64).bit_length() - 1)
    step = min(fitting, 512, window)
    return {"max_length": window, "seqs": 1, "tokens": step, "wanted": step}


def _check_fits(plan: Plan, window: int, vocabulary: int) -> None:
    if vocabulary_size(plan) != vocabulary:
        raise TensorError(f"the model has {vocabulary_size(plan)} tokens, and the reference {vocabulary}")
    if longest_window(plan) < window:
        raise OptionError(f"a window of {window} tokens is more than the {longest_window(plan)} that the defines allow")


def _open_predictor(stack: contextlib.ExitStack, model: _Model, plan: Plan, **device: Any) -> Predictor:
    params = stack.enter_context(Weights(model.params))
    return Predictor(stack.enter_context(Instance(plan, params, **device)))


def _score(name: str, plan: Plan, tally: Tally) -> Score:
    return tally.fill(Score(name, plan.info.precision, plan.info.weight_bytes))


def _check_arguments(options: CompileOptions, **counts: int | None) -> None:
    check_compile_keywords(options)
    for keyword in (*FOREIGN_OPTIONS, "recipe", "precision"):
        if keyword in options:
            raise TypeError(f"'{keyword}' is not an option of evaluate")
    for name, count in counts.items():
        if count is not None and integer(name, count, bits=64) < 2:
            raise OptionError(f"{name} must be at least 2, but it is {count}")


def evaluate(
    model: PathLike,
    text: PathLike,
    *,
    recipes: Iterable[str] = (),
    precisions: Iterable[PathLike] = (),
    reference: PathLike | None = None,
    weights: "GivenWeights | None" = None,
    adapter: PathLike | None = None,
    tokenizer: PathLike | None = None,
    text_format: str | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    threads: int = 0,
    cuda_device: int = 0,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Evaluation:
    """Scores a folder, a hub id or a spec on the file `text`: unquantized, and with each recipe and precision file.

    A recipe can have options, as in "rowwise,weights-only", and "stored" runs a checkpoint as it is. The compile
    `options` hold for every row, and their target, family and defines for the reference too. That is the model itself,
    unless `reference` names another folder or, for a spec, other weights. Both get the `adapter`.
    `progress(done, total)` follows each step.
    """
    _check_arguments(options, window=window, max_tokens=max_tokens)
    options["defines"] = dict(options.get("defines") or {})
    wide_defines = {name: value for name, value in options["defines"].items() if name != "fp8_cache"}
    family = options.get("family")
    unquantized = {"recipe": "none", "target": options.get("target"), "family": family, "defines": wide_defines}
    recipes = [recipes] if isinstance(recipes, str) else recipes
    rows = list_rows(recipes, [precisions] if isinstance(precisions, str | Path) else precisions, options)

    subject = _Model(locate_model(model, family), weights, adapter)
    original, origin = _open_reference(subject, reference, family)
    rows = rows or list_rows(_default_recipes(subject, original, options), (), options)
    probe = original.compile(unquantized, {})
    check_is_language_model(probe)
    window, vocabulary = _choose_window(original, probe, window), vocabulary_size(probe)
    sizes = _serving_sizes(window, vocabulary) if subject.is_folder else {}

    encoder = Tokenizer(tokenizer or _find_tokenizer(subject))

    with tempfile.TemporaryFile() as file:
        all_windows = windows_of_documents(encoder, Path(text), text_format, window)
        windows = Spool(file, all_windows, max_tokens, vocabulary)
        if windows.tokens < 2:
            raise DataError(f"{text} has {windows.tokens} tokens to predict, and an evaluation needs at least 2")
        base = original.compile(unquantized, sizes) if sizes else probe
        plans = {name: subject.compile(own, sizes) for name, own in rows.items()}
        for plan in (base, *plans.values()):
            _check_fits(plan, window, vocabulary)

        open_row = functools.partial(_open_predictor, threads=threads, cuda_device=cuda_device)
        scores, passes = [], divide_into_passes(plans)
        for number, names in enumerate(passes):
            with contextlib.ExitStack() as stack:
                predictors = [open_row(stack, original, base), *(open_row(stack, subject, plans[n]) for n in names)]
                first, *tallies = (Tally() for _ in predictors)
                for done in run_pass(predictors, [first, *tallies], windows):
                    if progress:
                        progress(number * windows.tokens + done, len(passes) * windows.tokens)
            scores += [_score(name, plans[name], tally) for name, tally in zip(names, tallies, strict=True)]
    compared_with = origin if original is subject and subject.is_quantized else f"{origin}, in {base.info.precision}"
    return Evaluation(
        windows.tokens, windows.count, window, compared_with, _score("reference", base, first), tuple(scores)
    )

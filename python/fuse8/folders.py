"""Hugging Face model folders, and the specs that come with the package."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from . import _abi
from ._library import PathLike, call, call_for_text, encode, flag, integer, resolve
from ._overlay import Overlay
from .errors import FileError
from .plan import compile
from .tensor import TensorLike, as_tensors, named_as, named_for, training_plans, weight_set, whole_sources


def bundled_spec(name: str) -> Path:
    """The path of a spec that is installed with the package, such as "mlp.f8" or "llama.f8"."""
    specs = {path.name: path for path in Path(__file__).with_name("specs").glob("*.f8")}
    if name not in specs:
        raise FileError(f"'{name}' is not one of the bundled specs: {', '.join(sorted(specs))}")
    return specs[name]


def import_spec(folder: PathLike, *, family: PathLike | None = None) -> str:
    """The spec that a model folder is compiled from."""
    return call_for_text("f8_import_family", encode(folder), None if family is None else encode(family, "family"))


def quantize(
    folder: PathLike,
    output: PathLike,
    *,
    recipe: str | None = None,
    mx_rounding: str | None = None,
    shard_bytes: int = 0,
    weights_only: bool = False,
    quantize_head: bool = False,
    precision: PathLike | None = None,
    family: PathLike | None = None,
) -> None:
    """Writes an FP8 or FP4 checkpoint of a model folder, by default with the recipe rowwise, or for gpt-oss mxfp4.

    With a `precision` file, the linears that it does not name stay wide unless `recipe` or `weights_only` is set.
    """
    options = _abi.f8_quantize_options(
        recipe=None if recipe is None else encode(recipe, "recipe"),
        mx_rounding=encode(mx_rounding, "mx_rounding") if mx_rounding else None,
        shard_bytes=integer("shard_bytes", shard_bytes, bits=64),
        weights_only=flag("weights_only", weights_only),
        quantize_head=flag("quantize_head", quantize_head),
        precision=None if precision is None else encode(precision, "precision"),
        family=None if family is None else encode(family, "family"),
    )
    call("f8_quantize", encode(resolve(folder)), encode(output), options)


def _warn_of_other_settings(folder: Path, source: Path) -> None:
    """A LanguageModel follows those of its weights' folder, so the export would answer differently."""
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        own, theirs = (b"".join(f.read_bytes().split()) if f.is_file() else b"" for f in (folder / name, source / name))
        if theirs and theirs != own:
            message = f"the export has the settings of {folder}, not the {name} of {source}"
            warnings.warn(f"{message}; to keep that, export from its folder", stacklevel=3)


def export(
    folder: PathLike, weights: Mapping[str, TensorLike], output: PathLike, *, family: PathLike | None = None
) -> None:
    """Writes a model folder that is `folder`, with those of its weights replaced that `weights` has.

    `output` may hold an earlier export from this folder, and no other model. Only the weights of that export are ever
    changed: any other file that differs from the one to be written is an error. `family` is as for `compile`, and
    weights that were gathered from an instance know theirs.
    """
    folder, viewed = resolve(folder), as_tensors(weights)
    plans = training_plans(viewed) if family is None else [compile(folder, family=family, target="cpu")._handle]
    own = Overlay(folder, None).params if Path(folder).is_dir() else {}
    given = named_as(named_for(plans[0], own) if plans else own, viewed)
    replacements = weight_set(given)
    for plan in training_plans(replacements.borrowed):
        call("f8_plan_check_export", plan, encode(folder))
    call("f8_plan_export" if plans else "f8_export", *plans[:1], encode(folder), replacements.handle, encode(output))
    for source in whole_sources(viewed):
        _warn_of_other_settings(Path(folder), source)

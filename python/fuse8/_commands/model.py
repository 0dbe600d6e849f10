"""From the command line to a LanguageModel."""

import argparse
import io
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._hub import locate_model
from .._overlay import Overlay, byte_count
from .._sampling import GenerationConfig
from ..errors import Error, OptionError
from ..generation import LanguageModel, serving_options
from ..plan import Plan, compile, outline
from .arguments import compile_options_of, sampling_of
from .context import MOST_SHARE, Cache, Room, choose_sizes

# The settings of sampling that are worth a word, with the values at which they do nothing.
_IDLE_RULES = {
    "repetition_penalty": (0, 1),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "max_new_tokens": (0,),
}
_IDLE_DRAWS = {"temperature": (0,), "top_k": (0,), "top_p": (0, 1), "min_p": (0,)}


def say(line: str) -> None:
    print(f"fuse8: {line}", file=sys.stderr, flush=True)


def _load(arguments: argparse.Namespace) -> tuple[str, Overlay]:
    path = locate_model(arguments.model, arguments.family)
    return path, Overlay(path, arguments.weights, needs_own=True, adapter=arguments.adapter)


def _open(arguments: argparse.Namespace, plan: Plan, weights: Overlay, reuse_prefixes: bool = True) -> LanguageModel:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the locale cannot
    model = LanguageModel(
        plan,
        weights=weights,
        threads=arguments.threads,
        generation_config=arguments.generation_config,
        context_limit=arguments.context_limit,
        reuse_prefixes=reuse_prefixes,
    )
    vocabulary = model.engine.info.vocabulary
    if (last := max(arguments.end_tokens or [0])) >= vocabulary:
        raise OptionError(f"--end-token {last} is not among the model's {vocabulary} tokens")
    _warn_of_unused_options(model, arguments)
    say(f"precision: {model.instance.plan.info.precision}")
    return model


def warn_of_unused(is_unused: object, option: str, reason: str) -> None:
    if is_unused:
        warnings.warn(f"{option} has no effect, since {reason}", stacklevel=2)


def _warn_of_unused_options(model: LanguageModel, arguments: argparse.Namespace) -> None:
    info = model.instance.plan.info
    if info.unused_options:
        warnings.warn(f"the plan does the same without {info.unused_options}", stacklevel=2)
    warn_of_unused(arguments.threads and info.target != "cpu", "--threads", "the plan runs on a GPU")
    warn_of_unused(arguments.health, "--health", "only C and Python read the counters")
    if (arguments.context_limit or 0) > model.max_length:
        reason = f"--context-limit is above the {model.max_length} tokens that the cache holds"
        warnings.warn(f"{reason}; raise -D max_length", stacklevel=2)


def _sampling_in_effect(model: LanguageModel, arguments: argparse.Namespace) -> dict[str, Any]:
    defaults = model._config.sampling()
    return {name: getattr(defaults, name) for name in _IDLE_DRAWS | _IDLE_RULES} | dict(sampling_of(arguments))


def warn_of_unused_draws(model: LanguageModel, arguments: argparse.Namespace) -> None:
    """Not for a server, whose requests can bring a temperature of their own."""
    values, reason = _sampling_in_effect(model, arguments), "the likeliest token is taken"
    warn_of_unused(arguments.seed is not None and (not values["temperature"] or values["top_k"] == 1), "--seed", reason)
    warn_of_unused(arguments.temperature and values["top_k"] == 1, "--temperature", "top-k leaves one token")
    for name in ("top_k", "top_p", "min_p"):  # with no temperature at all, these are refused
        is_cut = getattr(arguments, name) not in (None, *_IDLE_DRAWS[name])
        warn_of_unused(is_cut and arguments.temperature == 0, f"--{name.replace('_', '-')}", reason)


def open_model(arguments: argparse.Namespace) -> LanguageModel:
    path, weights = _load(arguments)
    return _open(arguments, compile(path, **serving_options(weights, **compile_options_of(arguments))), weights)


def _is_plan(path: str) -> bool:
    try:
        return Path(path).is_file() and bool(Plan.load(path))
    except Error:
        return False


def _compile_to_fit(
    path: str, weights: Overlay, arguments: argparse.Namespace, sequences: int, defines: Mapping[str, object]
) -> Plan:
    options = serving_options(weights, **compile_options_of(arguments))
    declared = None if _is_plan(path) else outline(path, **options)
    cache = Cache.of_outline(declared) if declared else None
    if not declared or not cache:
        return compile(path, **options)
    consts, given = declared["consts"], dict(options["defines"])
    limit = GenerationConfig(weights.settings_folders(), "none").info.context_limit or declared["context_limit"]

    def sizes_for(room: Room) -> dict[str, object]:
        wanted = {**choose_sizes(cache, room, given, arguments.context_limit or limit, sequences), **defines}
        return {name: value for name, value in wanted.items() if name in consts} | given

    sizes = sizes_for(Room.beside(declared["target"], sum(map(byte_count, weights.params.values()))))
    plan = compile(path, **options | {"defines": sizes})
    room, made = Room.of(plan), Cache.of(plan)  # only now is it known what the steps need
    if made and made.bytes > MOST_SHARE * room.bytes and (smaller := sizes_for(room)) != sizes:
        plan = compile(path, **options | {"defines": smaller})
    return plan


def _describe_context(model: LanguageModel) -> str:
    cache, limit = Cache.of(model.instance.plan), model.context_limit
    assert cache, "the engine has accepted the plan"
    shorter = f" of the model's {limit:,}" if limit and limit > model.max_length else ""
    return (
        f"{model.max_length:,} tokens{shorter}, in a cache of {cache.tokens:,} ({cache.bytes / 2**20:,.0f} MiB); "
        "-D max_length=N and -D cache_tokens=N set them"
    )


def _describe_sampling(model: LanguageModel, arguments: argparse.Namespace) -> str:
    values = _sampling_in_effect(model, arguments)
    idle = _IDLE_DRAWS | _IDLE_RULES if values["temperature"] else _IDLE_RULES
    words = [f"{name} {values[name]:g}" for name in idle if values[name] not in idle[name]]
    return ", ".join(words if values["temperature"] else ["the likeliest token", *words])


def open_model_to_fit(
    arguments: argparse.Namespace,
    *,
    sequences: int = 1,
    defines: Mapping[str, object] | None = None,
    reuse_prefixes: bool = True,
) -> LanguageModel:
    """With the model's whole context, and a cache for that many full sequences, as far as the memory allows.

    `defines` are the command's own, over which -D wins.
    """
    path, weights = _load(arguments)
    plan = _compile_to_fit(path, weights, arguments, sequences, defines or {})
    model = _open(arguments, plan, weights, reuse_prefixes)
    say(f"context: {_describe_context(model)}")
    say(f"sampling: {_describe_sampling(model, arguments)}")
    return model

"""The compile options, which the library lists, as keywords."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from . import _abi
from ._abi import OptionType
from ._library import call, decode, encode, flag, integer, items
from .errors import ArgumentError

# Keywords that are kept in a dict. The library's table says which there are, and checks their values.
CompileOptions = dict[str, Any]
LayerOptions = dict[str, Any]

# These pass objects, and not settings that a plan could store.
_OTHER_KEYWORDS = ("weights", "dump_after", "dump", "emit")

# A Layer decides for itself how its plans are run.
_RUN_KEYWORDS = {
    "mode",
    "target",
    "tp",
    "dp",
    "ep",
    "sequence_parallel",
    "overlap_chunks",
    "optimizer",
    "packed",
    "freeze",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "functional",
}
_INFERENCE_KEYWORDS = {"weights_only"}  # and its plans are for training


@dataclasses.dataclass(frozen=True)
class OptionInfo:
    name: str  # as C's settings and a plan have it
    type: OptionType
    help: str
    default: str  # empty if there is none, or if it depends on more
    words: tuple[str, ...]  # those that a word can be
    least: int  # of an integer
    most: int
    flag: str  # of the command, such as "--fp8-recipe"
    operand: str | None  # as its help shows it; None for a flag


def _describe_all() -> Iterator[OptionInfo]:
    for index in itertools.count():
        info = _abi.f8_option_info()
        try:
            call("f8_option_describe", index, info)
        except ArgumentError:
            return
        words = tuple(map(decode, itertools.takewhile(bool, info.words))) if info.words else ()
        texts = decode(info.help), decode(info.default_value)
        usage = decode(info.flag), decode(info.operand) if info.operand else None
        yield OptionInfo(decode(info.name), OptionType(info.type), *texts, words, info.least, info.most, *usage)


@functools.cache
def compile_options() -> Mapping[str, OptionInfo]:
    """The options of `compile`, by keyword."""
    return MappingProxyType({"defines" if each.name == "define" else each.name: each for each in _describe_all()})


def check_compile_keywords(options: CompileOptions) -> None:
    known = [*compile_options(), *_OTHER_KEYWORDS]
    if unknown := [keyword for keyword in options if keyword not in known]:
        raise TypeError(f"'{unknown[0]}' is not a compile option; they are {', '.join(known)}")


def check_layer_keywords(options: LayerOptions, without: Collection[str] = ()) -> None:
    known = [
        keyword for keyword in compile_options() if keyword not in _RUN_KEYWORDS | _INFERENCE_KEYWORDS | {*without}
    ]
    if unknown := [keyword for keyword in options if keyword not in known]:
        raise TypeError(f"'{unknown[0]}' is not an option of a layer: {', '.join(known)}")


def _spell_define(name: str, value: object) -> str:
    return f"{name}={str(value).lower() if isinstance(value, bool | np.bool_) else value}"


def _spell(keyword: str, option: OptionInfo, value: Any) -> list[bytes]:
    if keyword == "defines":
        value = [_spell_define(*define) for define in items(keyword, value)]
    match option.type:
        case OptionType.FLAG:
            return [b"1"] if flag(keyword, value) else []
        case OptionType.INTEGER:
            number = integer(keyword, value)
            means_default = number == 0 and (option.least > 0 or option.default == "0")  # as in C's fields
            return [] if means_default else [b"%d" % number]
        case OptionType.LIST:
            return [encode(word, f"each of {keyword}") for word in ([value] if isinstance(value, str) else value)]
        case OptionType.WORD | OptionType.PATH:
            return [encode(value, keyword)]


def settings_of(options: CompileOptions) -> list[_abi.f8_setting]:
    return [
        _abi.f8_setting(encode(option.name), text)
        for keyword, option in compile_options().items()
        if options.get(keyword) is not None
        for text in _spell(keyword, option, options[keyword])
    ]

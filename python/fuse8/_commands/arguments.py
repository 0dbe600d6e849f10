"""The arguments that several commands take, spelled as the C commands spell them."""

import argparse
import re
from typing import Any, cast

from .._abi import OptionType
from .._sampling import Sampling
from ..options import CompileOptions, compile_options


class Once(argparse.Action):
    """For an input. A second one is refused, since the first would be dropped."""

    def __call__(self, parser: object, namespace: object, values: object, option_string: object = None) -> None:
        if (earlier := getattr(namespace, self.dest)) not in (None, values):
            raise argparse.ArgumentError(self, f"can be given only once, but it has {earlier!r} and {values!r}")
        setattr(namespace, self.dest, values)


class _EndTokens(argparse.Action):
    """Gathers the ids of every use. `none` gives an empty list."""

    def __call__(self, parser: object, namespace: object, values: object, option_string: object = None) -> None:
        text, earlier = str(values), getattr(namespace, self.dest)
        ids = [int(each) for each in re.findall("[0-9]+", text)]
        if text != "none" and not (ids and re.fullmatch(r"[0-9,\[\]\s]+", text)):
            raise argparse.ArgumentError(self, f"takes token ids or none, but this is {text!r}")
        if earlier is not None and bool(earlier) != bool(ids):
            raise argparse.ArgumentError(self, f"is both none and {(earlier or ids)[0]}")
        setattr(namespace, self.dest, [*(earlier or ()), *ids])


def _define(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"a define has the form NAME=VALUE, but this is '{text}'")
    return name, value


def add_compile_options(parser: argparse.ArgumentParser, without: tuple[str, ...] = ()) -> None:
    """Each has the flag of `fuse8`, and its keyword as another: --fp8-recipe is also --recipe."""
    group = parser.add_argument_group("to compile a spec or a folder")
    for keyword, option in compile_options().items():
        if keyword in ("mode", *without):  # these commands serve
            continue
        how: dict[OptionType, dict[str, Any]] = {
            OptionType.FLAG: {"action": "store_true"},
            OptionType.INTEGER: {"type": int},
            OptionType.WORD: {"choices": option.words},
            OptionType.LIST: {"action": "append", "type": _define if keyword == "defines" else str},
            OptionType.PATH: {"action": Once},
        }
        shown: dict[str, Any] = {"metavar": option.operand} if option.operand and not option.words else {}
        flags = dict.fromkeys([option.flag, "--" + option.name.replace("_", "-")])
        group.add_argument(*flags, dest=keyword, help=option.help.replace("%", "%%"), **how[option.type] | shown)


def compile_options_of(arguments: argparse.Namespace) -> CompileOptions:
    options = {keyword: value for keyword, value in vars(arguments).items() if keyword in compile_options()}
    return options | {"defines": dict(arguments.defines or ())}


def add_model_arguments(
    parser: argparse.ArgumentParser, *, generation_config: str = "all", without: tuple[str, ...] = ()
) -> None:
    """What `open_model` reads. `without` has the keywords of compile options that the command sets itself."""
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face model folder or hub id, or with --weights a .f8 spec or a plan"
    )
    parser.add_argument(
        "--weights",
        action="append",
        default=[],
        metavar="PATH",
        help="a file, an index, a folder or a hub id; can be repeated, and the last wins",
    )
    parser.add_argument("--adapter", action=Once, metavar="FOLDER", help="a LoRA adapter of peft's, or its hub id")
    parser.add_argument(
        "--generation-config",
        choices=("default", "all", "none"),
        default=generation_config,
        help="how much of the folder's settings to follow; 'default' leaves out its temperature, top-p and length "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--context-limit", type=int, metavar="N", help="the most tokens that the model may see (default: the folder's)"
    )
    parser.add_argument("--threads", type=int, default=0, metavar="N", help="default: OMP_NUM_THREADS, or all cores")
    add_compile_options(parser, without)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("to sample, in place of the folder's settings")
    group.add_argument("--generate", dest="max_new_tokens", type=int, metavar="M", help="the most new tokens")
    group.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    group.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 is all")
    for flag, operand, meaning in (
        ("--top-p", "P", "draw from the likeliest tokens that hold this share"),
        ("--min-p", "P", "draw from those at least P times as likely as the best"),
        ("--repetition-penalty", "R", "divides the logits of the tokens so far; 1 is none"),
        ("--presence-penalty", "A", "is subtracted from the logits of generated tokens"),
        ("--frequency-penalty", "A", "the same, for each time that they came"),
    ):
        group.add_argument(flag, type=float, metavar=operand, help=meaning)
    group.add_argument("--seed", type=int, metavar="N", help="fixes the draws")
    meaning = "stop after one of these, or none; can be repeated"
    group.add_argument("--end-token", dest="end_tokens", action=_EndTokens, metavar="IDS", help=meaning)


def sampling_of(arguments: argparse.Namespace) -> Sampling:
    """Only those that were given."""
    given = {name: value for name in Sampling.__annotations__ if (value := vars(arguments).get(name)) is not None}
    return cast(Sampling, given)

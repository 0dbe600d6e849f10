"""Command-line options that the benchmarks share."""

import argparse
from dataclasses import asdict, dataclass, fields
from typing import TypeVar


@dataclass(frozen=True)
class BlockSizes:
    """The consts and dims of examples/block.f8."""

    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    batch: int
    seq: int


@dataclass(frozen=True)
class MoeSizes:
    """The consts and dims of examples/moe.f8."""

    hidden: int
    ffn: int
    experts: int
    top_k: int
    tokens: int


@dataclass(frozen=True)
class MlpSizes:
    """The consts and dims of examples/mlp.f8."""

    hidden: int
    ffn: int
    layers: int
    tokens: int


LLAMA_3_8B = BlockSizes(hidden=4096, heads=32, kv_heads=8, ffn=14336, batch=4, seq=2048)

Sizes = TypeVar("Sizes", BlockSizes, MoeSizes, MlpSizes)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def new_parser(script: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"bench/{script}", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )


def add_sizes(parser: argparse.ArgumentParser, defaults: Sizes) -> None:
    for name, value in asdict(defaults).items():
        parser.add_argument("--" + name.replace("_", "-"), type=positive, default=value, metavar="N", help="a size")


def sizes_from(arguments: argparse.Namespace, kind: type[Sizes]) -> Sizes:
    return kind(*(getattr(arguments, field.name) for field in fields(kind)))


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name} {value}" for name, value in asdict(sizes).items())


def add_turns(parser: argparse.ArgumentParser, rounds: int = 7, steps: int = 3) -> None:
    parser.add_argument("--rounds", type=positive, default=rounds, metavar="N", help="turns that each program gets")
    parser.add_argument("--steps", type=positive, default=steps, metavar="N", help="timed steps in a turn")

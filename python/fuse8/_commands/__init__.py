"""The commands that are written in Python. Each is the module of its name, with `add_arguments` and `run`.

A module is imported only when its command is chosen, so it can import optional packages at its top.
"""

import argparse
import contextlib
import dataclasses
import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .._text import missing_package
from ..errors import Error, OptionError


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str  # empty for one that only the C command calls
    extra: str  # of pyproject.toml, which has its packages


COMMANDS = {
    "chat": Command("Talk with a model in the terminal", "serve"),
    "serve": Command("Serve a model over HTTP, with OpenAI's API", "serve"),
    "generate": Command("Continue a text, or answer it", "text"),
    "eval": Command("Measure on a text what quantization costs a model", "text"),
    "tokenize": Command("Write a token file for fuse8 train", "text"),
    "fetch": Command("Download a model from the Hugging Face Hub, and print its folder", "text"),
    "prepare": Command("", "text"),
    "windows": Command("", "text"),
}


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="fuse8", description="These need Python. 'fuse8 --help' lists all commands.")
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        listed: dict[str, Any] = {"help": command.summary, "description": f"{command.summary}."}
        chosen = parsers.add_parser(name, **listed if command.summary else {})
        if name in words[:1]:
            try:
                module = importlib.import_module(f".{name}", __name__)
            except ModuleNotFoundError as problem:
                raise missing_package(f"fuse8 {name}", problem, command.extra) from problem
            module.add_arguments(chosen)
            chosen.set_defaults(run=module.run)
    return parser.parse_args(words)


def _fail(problem: Exception) -> NoReturn:
    try:
        print(end="", flush=True)
    except OSError:
        with contextlib.suppress(OSError):  # or Python would try again at its exit, and report that too
            sys.stdout.close()
    with contextlib.suppress(OSError):
        print(f"fuse8: error: {problem}", file=sys.stderr)
    sys.exit(2 if isinstance(problem, OptionError) else 1)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"fuse8: warning: {message}", file=sys.stderr)
    try:
        arguments = _parse(sys.argv[1:])
        arguments.run(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader has all that it wants, so end as a C program does
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (Error, ImportError, OSError) as problem:
        _fail(problem)

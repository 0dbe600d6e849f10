"""fuse8 generate, for a prompt that is text."""

import argparse

from .._text import open_text
from .arguments import Once, add_model_arguments, add_sampling_arguments, sampling_of
from .model import open_model, warn_of_unused_draws


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", action=Once, metavar="TEXT", help="default: standard input")
    parser.add_argument("--chat", action="store_true", help="send it as a user's message, through the chat template")
    parser.add_argument("--text", action="store_true", help="the prompt is text, as it always is here")
    add_sampling_arguments(parser)
    add_model_arguments(parser, generation_config="default")


def _read_prompt() -> str:
    with open_text(None) as lines:
        return "".join(lines)


def run(arguments: argparse.Namespace) -> None:
    model = open_model(arguments)
    warn_of_unused_draws(model, arguments)
    sampling = sampling_of(arguments)
    sampling.setdefault("seed", 0)
    text = _read_prompt() if arguments.prompt is None else arguments.prompt
    prompt = [{"role": "user", "content": text}] if arguments.chat else text
    for piece in model.stream(prompt, **sampling):
        print(piece, end="", flush=True)
    print()

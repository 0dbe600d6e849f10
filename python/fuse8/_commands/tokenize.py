"""fuse8 tokenize."""

import argparse

from ..errors import OptionError
from ..example_file import ENDING, write_example_file
from ..token_file import FORMATS, write_token_file
from ..tokenizer import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a Hugging Face model folder or hub id, with a tokenizer.json")
    parser.add_argument(
        "texts",
        nargs="+",
        metavar="TEXT",
        help='UTF-8 text, or .jsonl whose lines have "text", "messages", or "prompt" and "completion"',
    )
    parser.add_argument("--format", choices=FORMATS, help="of all the texts; by default each one's ending tells")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help=f"FILE{ENDING} keeps the lines of .jsonl as examples, with their answers marked; "
        "FILE.npy joins texts into one stream",
    )


def run(arguments: argparse.Namespace) -> None:
    tokenizer, output = Tokenizer(arguments.folder), arguments.output
    if not output.lower().endswith(ENDING):
        count = write_token_file(tokenizer, arguments.texts, output, format=arguments.format)
        print(f"Wrote {count:,} tokens to {output}")
    elif arguments.format == "text":
        raise OptionError(f"{output} is for the examples of JSON Lines; a plain text goes into a .npy")
    else:
        print(f"Wrote {write_example_file(tokenizer, arguments.texts, output):,} examples to {output}")

"""The commands that need a tokenizer. The rest are those of `fuse8`."""

import argparse
import sys

from . import Error, LanguageModel, Tokenizer, write_token_file


def _tokenize(arguments: argparse.Namespace) -> None:
    count = write_token_file(Tokenizer(arguments.folder), arguments.texts, arguments.output)
    print(f"Wrote {count:,} tokens to {arguments.output}")


def _define(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"a define has the form NAME=VALUE, but this is '{text}'")
    return name, value


def _generate(arguments: argparse.Namespace) -> None:
    model = LanguageModel(
        arguments.folder,
        target=arguments.target,
        threads=arguments.threads,
        recipe=arguments.recipe,
        defines=dict(arguments.defines),
    )
    text = sys.stdin.read() if arguments.prompt is None else arguments.prompt
    for piece in model.stream(
        [{"role": "user", "content": text}] if arguments.chat else text,
        max_new_tokens=arguments.generate,
        temperature=arguments.temperature,
        top_p=arguments.top_p,
        seed=arguments.seed,
    ):
        print(piece, end="", flush=True)
    print()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fuse8", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    tokenize = commands.add_parser("tokenize", help="write a token file for fuse8 train")
    tokenize.set_defaults(run=_tokenize)
    tokenize.add_argument("folder", help="a Hugging Face model folder, with its tokenizer.json")
    tokenize.add_argument("texts", nargs="+", metavar="text", help='UTF-8 text, or .jsonl with a "text" on each line')
    tokenize.add_argument("-o", "--output", required=True, metavar="FILE.npy")

    generate = commands.add_parser("generate", help="continue a text, or answer it")
    generate.set_defaults(run=_generate)
    generate.add_argument("folder", help="a Hugging Face model folder")
    generate.add_argument("--prompt", metavar="TEXT", help="by default, standard input")
    generate.add_argument("--chat", action="store_true", help="send it as a user's message, through the chat template")
    generate.add_argument("--generate", type=int, default=128, metavar="M", help="the most new tokens (128)")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest token")
    generate.add_argument("--top-p", type=float, default=1.0, metavar="P")
    generate.add_argument("--seed", type=int, default=0, metavar="N")
    generate.add_argument("--recipe")
    generate.add_argument("--target")
    generate.add_argument("--threads", type=int, default=0, metavar="N")
    generate.add_argument("-D", dest="defines", type=_define, action="append", default=[], metavar="NAME=VALUE")
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        arguments.run(arguments)
    except (Error, ImportError) as problem:
        sys.exit(f"fuse8: error: {problem}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

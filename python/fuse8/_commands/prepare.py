"""For `fuse8 train`, which is C: makes a token file of a text in a folder, and prints its path.

Its name is a hash of all that it is made from, so a run that resumes finds it again. Every rank calls this, and the
first to lock the folder does the work.
"""

import argparse
import contextlib
import fcntl
import hashlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import example_file, version
from .._examples import ExampleEncoder
from ..errors import FileError
from ..token_file import _failing_to_write, _is_jsonl, _replacing, _write_tokens
from ..tokenizer import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("format", nargs="?")


def _hash(text: Path, *settings: object) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    try:
        with text.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as problem:
        raise FileError(f"cannot read {text}: {problem.strerror}") from None
    return digest.hexdigest()[:32]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """On NFS it holds only among the processes of one machine. Each machine then writes the same bytes."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def run(arguments: argparse.Namespace) -> None:
    text, folder, format = arguments.text, arguments.folder, arguments.format
    tokenizer, has_examples = Tokenizer(arguments.tokenizer), _is_jsonl(text, format)
    encoder = ExampleEncoder(tokenizer)
    # The text's name is among them, since errors cite it.
    settings = (version(), example_file.FORMAT, tokenizer.fingerprint(), sorted(encoder.stops), str(text), format)
    name = _hash(text, *settings)
    output = folder / (name + (example_file.ENDING if has_examples else ".npy"))
    with _failing_to_write(output):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if not output.exists():
                print(f"Tokenizing {text}", file=sys.stderr)
                with _replacing(output, mark=socket.gethostname()) as file:
                    if has_examples:
                        example_file._write_examples(tokenizer, [text], file)
                    else:
                        _write_tokens(tokenizer, [text], format, file)
                    if _hash(text, *settings) != name:
                        raise FileError(f"{text} was changed while it was being read")
    sys.stdout.buffer.write(os.fsencode(output) + b"\n")

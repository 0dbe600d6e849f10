"""Example files for `fuse8 train`, from JSON Lines of any size. docs/formats.md has their layout."""

import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ._examples import Example, ExampleEncoder
from ._library import PathLike
from .errors import ArgumentError, DataError, Error, FormatError
from .token_file import _failing_to_write, _paths, _record_lines, _replacing
from .tokenizer import Tokenizer

ENDING = ".f8data"
FORMAT = 1
_MAGIC = b"\x89F8D\r\n\x1a\n"
_HEADER = struct.Struct("<8sIIQQ")  # the magic, the format, the bytes of the names, the examples and the tokens
_ENTRY = struct.Struct("<QII")  # where an example's tokens end, its line, and where its file's name starts
_LEARNED = 1 << 31


def _record(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as problem:
        reason = f"{problem.msg.removesuffix(' at')} at column {problem.colno}"
        raise FormatError(f"it is not JSON ({reason}); JSON Lines have one whole object on each line") from None
    except (ValueError, RecursionError):
        raise FormatError("its JSON is nested too deeply, or has too long a number") from None


def _examples(encoder: ExampleEncoder, path: Path) -> Iterator[tuple[int, Example]]:
    for number, line in _record_lines(path):
        try:
            examples = encoder.encode(_record(line))
        except Error as problem:
            raise type(problem)(f"{path}:{number}: {problem}") from None
        yield from ((number, each) for each in examples)


def _write_examples(encoder: ExampleEncoder, paths: list[Path], file: BinaryIO) -> int:
    examples, tokens, names = 0, 0, b""
    file.seek(_HEADER.size)
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as index:
        for path in paths:
            for number, example in _examples(encoder, path):
                ids = np.array(example.ids, "<u4")
                for answer in example.answers:
                    ids[answer] |= _LEARNED
                file.write(ids.tobytes())
                examples, tokens = examples + 1, tokens + len(ids)
                index.write(_ENTRY.pack(tokens, number, len(names)))
            names += os.fsencode(path) + b"\0"
        if not examples:
            raise DataError(f"there are no examples in {' or '.join(map(str, paths))}")
        index.seek(0)
        shutil.copyfileobj(index, file)
    file.write(names)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, FORMAT, len(names), examples, tokens))
    return examples


def _check_replaceable(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if file.read(len(_MAGIC)) not in (b"", _MAGIC):
                raise ArgumentError(
                    f"writing {output} would destroy a file that holds no examples; choose another name"
                )


def write_example_file(tokenizer: Tokenizer, records: Iterable[PathLike] | PathLike, output: PathLike) -> int:
    """Writes the examples of JSON Lines atomically, and returns their number. It replaces only an example file.

    Each line has "messages", or "prompt" and "completion", or "text". The file keeps which tokens are answers, and
    suits any length of sequence.
    """
    with _failing_to_write(output):
        _check_replaceable(Path(output))
        with _replacing(Path(output)) as file:
            return _write_examples(ExampleEncoder(tokenizer), _paths(records), file)

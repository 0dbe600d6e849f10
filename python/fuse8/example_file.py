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
from ._text import open_text
from .errors import ArgumentError, DataError, Error, FormatError
from .token_file import _failing_to_write, _paths, _record_lines, _replacing
from .tokenizer import Tokenizer

ENDING = ".f8data"
FORMAT = 1
_MAGIC = b"\x89F8D\r\n\x1a\n"
# The magic, the format, the bytes of the names, the examples, the tokens, and the hash of the vocabulary.
_HEADER = struct.Struct("<8sIIQQQ")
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


def _hash_of_token(text: str, token: int) -> int:
    value = 0xCBF29CE484222325 + token
    for byte in text.encode().partition(b"\0")[0]:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def _hash_of_vocabulary(folder: Path) -> int:
    """Of tokenizer.json as it is stored, since the C command checks it without the settings beside that."""
    with open_text(folder / "tokenizer.json") as lines:
        definition = json.loads("".join(lines))
    vocabulary = definition["model"]["vocab"]
    is_unigram = isinstance(vocabulary, list)
    tokens = [(text, at) for at, (text, _) in enumerate(vocabulary)] if is_unigram else list(vocabulary.items())
    tokens += [(each["content"], each["id"]) for each in definition.get("added_tokens") or ()]
    return sum(_hash_of_token(*each) for each in tokens) % 2**64


def _write_examples(tokenizer: Tokenizer, paths: list[Path], file: BinaryIO) -> int:
    encoder = ExampleEncoder(tokenizer)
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
    file.write(_HEADER.pack(_MAGIC, FORMAT, len(names), examples, tokens, _hash_of_vocabulary(tokenizer.folder)))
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
            return _write_examples(tokenizer, _paths(records), file)

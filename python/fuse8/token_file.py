"""Token files for `fuse8 train`, from text of any size."""

import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from ._library import PathLike
from ._text import open_text
from .errors import ArgumentError, DataError, FileError, FormatError, OptionError
from .tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 20
FORMATS = ("text", "jsonl")
_JSON_ENDINGS = (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl", ".json")
_STRING = r'"(\\.|[^"\\\n])*"'
_JSON_START = re.compile(rf"[\s\x1e]*(\[[\s\[]*)?\{{\s*{_STRING}\s*:|\s*\[[\s\[]*({_STRING}|-?\d+)\s*(,|\]\s*$)")


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    """A tokenizer needs a hundred times the text's memory. The cuts are where no run of white space is divided."""
    held: list[str] = []
    size = 0
    for line in lines:
        if size >= PIECE_CHARACTERS and not line[0].isspace() and held[-1][-2:-1].strip():
            yield "".join(held)
            held, size = [], 0
        held.append(line)
        size += len(line)
    if held:
        yield "".join(held)


def _text_of_record(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    text = record.get("text") if isinstance(record, dict) else None
    if text is None and isinstance(record, dict) and ("messages" in record or "completion" in record):
        raise FormatError(f'{place} has answers and no "text"; only a file that ends in .f8data can mark those')
    if not isinstance(text, str):
        raise FormatError(f'{place} is not a JSON object with a string "text"; JSON Lines have one on each line')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FormatError(f"{place} holds half of a surrogate pair, which is not text") from None
    return text


def _is_jsonl(path: Path, format: str | None) -> bool:
    if format is not None and format not in FORMATS:
        raise OptionError(f"the format must be {' or '.join(FORMATS)}, but it is {format!r}")
    return format == "jsonl" or (format is None and path.suffix.lower() in _JSON_ENDINGS)


def _record_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. Files that were joined keep their byte-order marks."""
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            if record := line.removeprefix("\ufeff").strip():
                yield number, record


def _documents(path: Path, format: str | None) -> Iterator[Iterable[str]]:
    if _is_jsonl(path, format):
        for number, line in _record_lines(path):
            yield _text_of_record(line, f"{path}:{number}").splitlines(keepends=True)
        return
    with open_text(path) as lines:
        first = list(itertools.islice(lines, 64))
        if format is None and _JSON_START.match("".join(first)):
            raise FormatError(f"{path} looks like JSON, which its name does not say; give its format, jsonl or text")
        yield itertools.chain(first, lines)


def _encode(tokenizer: Tokenizer, path: Path, format: str | None) -> Iterator[list[int]]:
    end = tokenizer.end_token
    for document in _documents(path, format):
        ids = None
        for piece in _pieces(document):
            ids = tokenizer.encode(piece, add_special_tokens=ids is None)
            yield ids
        if ids and end is not None and ids[-1] != end:
            yield [end]


def _write_header(file: BinaryIO, dtype: DTypeLike, count: int) -> None:
    """It is padded to 128 bytes for any count, so the true one can replace it."""
    file.seek(0)
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)


@contextlib.contextmanager
def _replacing(output: Path, mark: str | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `output`, or of what that links to, once it is complete.

    Until then its name has the `mark`, which no other writer may be using.
    """
    if output.exists() and not output.is_file():
        raise FileError(f"cannot write {output}: it is not a regular file")
    final = Path(os.path.realpath(output))
    temporary = final.with_name(f"{final.name}.{mark or uuid.uuid4().hex}.tmp")
    temporary.unlink(missing_ok=True)  # from a writer that was killed
    file = temporary.open("xb")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _failing_to_write(output: PathLike) -> Iterator[None]:
    try:
        yield
    except FileError:  # which is an OSError too
        raise
    except OSError as problem:
        raise FileError(f"cannot write {output}: {problem.strerror}") from None


def _paths(texts: Iterable[PathLike] | PathLike) -> list[Path]:
    return [Path(texts)] if isinstance(texts, str | os.PathLike) else [Path(text) for text in texts]


def _is_token_file(path: Path) -> bool:
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except ValueError:
        return False
    return array.dtype.kind in "iu"


def _check_replaceable(output: Path) -> None:
    if output.is_file() and output.stat().st_size and not _is_token_file(output):
        raise ArgumentError(
            f"writing {output} would destroy a file that is not a .npy of integers; choose another name"
        )


def _write_tokens(tokenizer: Tokenizer, paths: Iterable[Path], format: str | None, file: BinaryIO) -> int:
    dtype, count = np.uint16 if tokenizer.vocabulary_size <= 2**16 else np.int32, 0
    _write_header(file, dtype, 0)
    for path in paths:
        for ids in _encode(tokenizer, path, format):
            file.write(np.array(ids, dtype).tobytes())
            count += len(ids)
    if not count:
        raise DataError("there is no text to make tokens of")
    _write_header(file, dtype, count)
    return count


def write_token_file(
    tokenizer: Tokenizer, texts: Iterable[PathLike] | PathLike, output: PathLike, *, format: str | None = None
) -> int:
    """Writes one .npy vector, atomically, and returns its length. It replaces only a token file or an empty one.

    A text file is one document, and so is the "text" of each line of JSON Lines. The end token follows each
    that has tokens and does not already end in it. `format` is "text" or "jsonl"; by default each file's ending tells.

    Texts are UTF-8. A text file's CRLF and CR are read as LF, so use JSON Lines to train on carriage returns. A
    document of over a million characters is cut between lines, and a token or two at a cut can differ.
    """
    with _failing_to_write(output):
        _check_replaceable(Path(output))
        with _replacing(Path(output)) as file:
            return _write_tokens(tokenizer, _paths(texts), format, file)

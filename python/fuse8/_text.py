"""Reads text as people save it, and the optional packages that work on it."""

import contextlib
import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .errors import FileError, FormatError

_UNDECODED = re.compile("[\udc80-\udcff]")  # as surrogateescape has such bytes


def missing_package(user: str, problem: ImportError, extra: str) -> ImportError:
    package = (problem.name or str(problem)).partition(".")[0]
    return ImportError(
        f"{user} needs the package {package}: install fuse8 with [{extra}], as in pip install '.[{extra}]'"
    )


def require(module: str, user: str = "text", extra: str = "text") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise missing_package(user, problem, extra) from problem


def _checked(lines: Iterable[str], name: object) -> Iterator[str]:
    try:
        for number, line in enumerate(lines, 1):
            if number == 1 and line.startswith("version https://git-lfs"):
                raise FormatError(f"{name} is a Git LFS pointer, not the data; fetch it with 'git lfs pull'")
            if "\0" in line:
                raise FormatError(f"{name} is not UTF-8 text: line {number} has a NUL, as UTF-16 and binary files do")
            if not line.isascii() and _UNDECODED.search(line):
                raise FormatError(
                    f"{name} is not UTF-8 text at line {number}; it may be compressed, or saved in another encoding"
                )
            yield line
    except OSError as problem:
        raise FileError(f"cannot read {name}: {problem.strerror}") from None


@contextlib.contextmanager
def open_text(path: Path | None) -> Iterator[Iterator[str]]:
    """The lines of a UTF-8 file, or with None of standard input, without a byte-order mark or carriage returns."""
    name = path or "standard input"
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(
                open(path or 0, encoding="utf-8-sig", errors="surrogateescape", closefd=bool(path))
            )
        except OSError as problem:
            raise FileError(f"cannot read {name}: {problem.strerror}") from None
        yield _checked(file, name)

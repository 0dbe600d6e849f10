"""Loads libfuse8, calls it, and destroys its handles in order."""

import contextlib
import ctypes
import functools
import operator
import os
import weakref
from collections.abc import Callable, ItemsView, Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np

from . import _abi
from .errors import BY_STATUS, ArgumentError, Error, FileError, OptionError

PathLike: TypeAlias = str | os.PathLike[str]
_Self = TypeVar("_Self", bound="Resource")
_Value = TypeVar("_Value")


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded at first use and not at import, so that it binds to PyTorch's OpenMP runtime in either order of imports.

    ctypes resolves every symbol at once, so the library never mixes that runtime's calls with another's.
    """
    with contextlib.suppress(OSError):  # one that is loaded already then comes before the wheel's own copy
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    path = os.environ.get("FUSE8_LIBRARY") or str(Path(__file__).with_name("libfuse8.so"))
    try:
        loaded = ctypes.CDLL(path)
        for name, (result, *arguments) in _abi.PROTOTYPES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as problem:
        raise FileError(f"cannot load the fuse8 library: {problem}") from None
    return loaded


def error_of(status: int, error: _abi.f8_error) -> Error:
    return BY_STATUS.get(status, Error)(error.message.decode(errors="replace"))


def call(name: str, *arguments: object) -> None:
    """Calls a function that returns a status, without the GIL."""
    error = _abi.f8_error()
    try:
        status = getattr(library(), name)(*arguments, error)
    except ctypes.ArgumentError as problem:
        raise TypeError(f"{name}: {problem}") from None
    if status:
        raise error_of(status, error)


def _call_for_bytes(name: str, *arguments: object) -> bytes:
    text = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(text))
    try:
        return ctypes.string_at(text)
    finally:
        library().f8_text_destroy(text)


def call_for_text(name: str, *arguments: object) -> str:
    return _call_for_bytes(name, *arguments).decode(errors="replace")


def call_for_path(name: str, *arguments: object) -> str:
    return os.fsdecode(_call_for_bytes(name, *arguments))


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def encode(text: PathLike, name: str = "a name or a path") -> bytes:
    if not isinstance(text, str | os.PathLike):
        raise wrong_type(name, "a string", text)
    encoded = os.fsencode(text) if isinstance(text, os.PathLike) else text.encode(errors="surrogateescape")
    if b"\0" in encoded:
        raise ArgumentError(f"{os.fspath(text)[:80]!r} holds a NUL character")
    return encoded


def decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def resolve(path: PathLike) -> str:
    """For a path that is opened again, after the working directory or a link may have changed.

    A file keeps its name and its neighbours, since in Hugging Face's cache each is a link to a blob.
    """
    given = os.fsdecode(encode(path))
    if not os.path.exists(given):  # noqa: PTH110, since Path("") exists
        return given
    found = Path(given)
    return str(found.resolve() if found.is_dir() else found.parent.resolve() / found.name)


def integer(name: str, value: int, bits: int = 32) -> int:
    """ctypes would wrap a larger one around."""
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
        raise OptionError(f"{name} is out of range: {number}")
    return number


def flag(name: str, value: object) -> bool:
    """Any object has a truth value, even the text "false", so only Python's and NumPy's bools and integers count."""
    if not isinstance(value, int | np.bool_ | np.integer):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def unsigned(name: str, value: int) -> int:
    """Of 64 bits, as a seed is."""
    if not 0 <= (number := integer(name, value, bits=128)) < 2**64:
        raise OptionError(f"{name} is out of range: {number}")
    return number


def items(name: str, mapping: Mapping[str, _Value]) -> ItemsView[str, _Value]:
    """PyTorch's ParameterDict is no Mapping, so this asks only for the method."""
    if not hasattr(mapping, "items"):
        raise wrong_type(name, "a dict", mapping)
    return mapping.items()


def _destroy(destroy: Callable[[int], None], pointer: int, _parents: tuple["Handle", ...]) -> None:
    destroy(pointer)


class Handle:
    """Owns a C handle, which is destroyed before its parents.

    The finalizer holds the parents, so the collector sees them as reachable even when all are in one dead cycle.
    """

    def __init__(
        self, kind: str, create: str, *arguments: object, parents: tuple["Handle", ...] = (), at_exit: bool = False
    ) -> None:
        created = ctypes.c_void_p()
        call(create, *arguments, ctypes.byref(created))
        # What ctypes passes. A call's own reference keeps the handle alive until it returns. It is no property, since
        # Python code can be interrupted, and ctypes would turn that KeyboardInterrupt into an error of the argument.
        self._as_parameter_ = created.value or 0
        self._finalizer = weakref.finalize(
            self, _destroy, getattr(library(), f"f8_{kind}_destroy"), self._as_parameter_, parents
        )
        # Most are left to the end of the process, since other exit handlers and daemon threads may still use them.
        self._finalizer.atexit = at_exit or any(parent._finalizer.atexit for parent in parents)

    @property
    def alive(self) -> bool:
        return self._finalizer.alive


class Resource:
    """An object with memory in the library, which is freed when nothing refers to it or depends on it."""

    _owned: Handle | None = None

    @property
    def _handle(self) -> Handle:
        handle = self._owned
        if handle is None or not handle.alive:
            raise ArgumentError(f"this {type(self).__name__} is closed")
        return handle

    def close(self) -> None:
        """Gives up this object's use of the memory. Whatever was made from it stays valid."""
        self._owned = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(f"a fuse8.{type(self).__name__} cannot be copied or pickled")


def handle_of(name: str, resource: Resource, kind: type[Resource]) -> Handle:
    """To ctypes all handles are alike, and C would read one of another kind as it is."""
    if not isinstance(resource, kind):
        raise wrong_type(name, f"a fuse8.{kind.__name__}", resource)
    return resource._handle

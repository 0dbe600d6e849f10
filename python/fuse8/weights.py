"""Tensors in use as params."""

import contextlib
import ctypes
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from ._library import Handle, Resource, call, encode, flag, library
from .errors import TensorError
from .tensor import (
    HEAD,
    Tensor,
    TensorLike,
    TensorSet,
    as_tensor,
    check_overlay,
    check_sources,
    check_unmoved,
    is_torch,
    weight_set,
    with_scales,
)

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _snapshot(source: Tensor) -> Tensor:
    """A mapped file may be larger than the memory, and only PyTorch can be asked for a copy on a GPU."""
    if source.gpu is None:
        return source._share() or source.copy()
    if not is_torch(source):
        return source
    copy = as_tensor(source.torch().clone())
    sys.modules["torch"].cuda.synchronize(copy.gpu)  # an instance may run on another stream
    return copy


def _differs(copy: Tensor, source: Tensor) -> bool:
    """By bits, so that a NaN equals itself."""
    if source.gpu is None:
        return bool(_memcmp(copy.address, source.address, copy._bits().nbytes))
    pytorch = sys.modules["torch"]
    return not pytorch.equal(*(each.torch().reshape(-1).view(pytorch.uint8) for each in (copy, source)))


class Weights(Resource):
    """The params of any number of instances, which share the casts and the packing made from them.

    Instances read a copy of the tensors, so that a write to those cannot mix old values with new ones. A tensor from
    `load_tensors` is copied only once it has a view. With `borrow`, they read the tensors themselves: write to those
    only between steps, and call `changed` before the next. `changed` and `update` wait for the steps of other threads.

    GPU buffers that are not PyTorch's are always borrowed. A training plan without an optimizer notices writes by
    itself, by comparing each tensor with its copy at every forward.
    """

    def __init__(self, tensors: Mapping[str, TensorLike], *, borrow: bool = False) -> None:
        self._borrows = flag("borrow", borrow)
        self._sources: dict[str, Tensor] = {}
        self._set = TensorSet()
        self._put(with_scales(tensors))
        self._owned = Handle("weights", "f8_weights_create", self._set.handle, parents=(self._set.handle,))
        self._has_trained = False  # an instance's optimizer has, since they last started from these
        self._lock = threading.RLock()
        # For each instance, its lock and the params that its optimizer trains.
        self._users: weakref.WeakKeyDictionary[threading.RLock, set[str]] = weakref.WeakKeyDictionary()
        self._plans: weakref.WeakKeyDictionary[threading.RLock, Handle] = weakref.WeakKeyDictionary()  # of open ones

    def _put(self, sources: Mapping[str, Tensor]) -> None:
        check_unmoved(sources)
        copies: dict[tuple[object, ...], Tensor] = {}  # a tied head stays the table
        for name, source in sources.items():
            key = (source.address, source.dtype, source.shape)
            if key not in copies:
                copies[key] = source._expose() if self._borrows else _snapshot(source)
            self._set.put(name, copies[key])
            self._sources[name] = source
        self._set.copy_quantization(sources)

    def _copied(self) -> dict[str, Tensor]:
        """The sources that instances do not read."""
        return {name: each for name, each in self._sources.items() if each.address != self._set.borrowed[name].address}

    def _follow(self) -> None:
        """Notices writes, unless that would make an instance with an optimizer start again."""
        if self._borrows:
            return
        with self._lock, contextlib.suppress(TensorError):  # the step itself reports a tensor that has moved
            sources = {} if any(self._users.values()) else self._copied()
            check_unmoved(sources)
            if any(_differs(self._set.borrowed[name], source) for name, source in sources.items()):
                self.changed()

    def _renew(self, sources: Mapping[str, Tensor]) -> None:
        library().f8_weights_changed(self._handle)  # first, so that no replaced address is kept if a tensor is refused
        self._has_trained = False
        self._put(sources)

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._lock, contextlib.ExitStack() as held:
            for lock in list(self._users):
                held.enter_context(lock)
            yield

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return MappingProxyType(self._sources)

    def changed(self) -> None:
        """Call this after writing to a tensor. An instance with an optimizer starts from the weights again."""
        with self._between_steps():
            self._renew(self._copied())

    def update(self, tensors: Mapping[str, TensorLike]) -> None:
        """Adds or replaces tensors. After training, they must be frozen ones alone, or all the trained ones.

        It changes nothing if an open instance could not use them: for their shapes or types, as another model's, or as
        most of a model without its head. To keep the head on purpose, give `{**weights.tensors, **new}`. The names must
        be those that the plans were compiled for.
        """
        viewed = with_scales(tensors)
        with self._between_steps():
            self._check_update(viewed)
            trained, old = set[str]().union(*self._users.values()), self._sources
            are_replacements = all(name in old and old[name].address != new.address for name, new in viewed.items())
            if trained and trained.isdisjoint(viewed) and are_replacements:  # which the library notices by itself
                self._put(viewed)
            elif self._has_trained and (lost := sorted(trained - viewed.keys())):
                raise TensorError(
                    f"this update would take '{lost[0]}' back to its first values, and lose its training; give every "
                    "trained param, as from `gather`, or call `changed` first to start again"
                )
            else:
                self._renew({**self._copied(), **viewed})

    def _check_update(self, viewed: Mapping[str, Tensor]) -> None:
        # A tied model's weights leave the head. So do frozen ones, rightly, beside an optimizer that trains it.
        head = next((name for name in self._sources if name.endswith(HEAD)), None)  # Gemma 3's has a prefix
        is_kept = any(head in trained and trained.isdisjoint(viewed) for trained in self._users.values())
        leaves_head = head is not None and head not in viewed and not is_kept
        plans, replacements = set(self._plans.values()), weight_set(viewed)
        for plan in plans:
            check_sources(plan, viewed)
            if leaves_head:
                check_overlay(plan, self._sources, viewed)
            call("f8_plan_check_weights", plan, self._set.handle, replacements.handle)
        if plans and (new := [name for name in viewed if name not in self._sources]):
            merged = TensorSet({**self._sources, **viewed})
            for name in new:
                if not any(library().f8_plan_accounts_for(plan, merged.handle, encode(name)) for plan in plans):
                    warnings.warn(f"no open instance of these weights has a param '{name}'", stacklevel=3)
                    break

"""What a module remembers on the host between its calls. Ops take only tensors, so they find it by a token."""

import itertools
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._abi import Events

if TYPE_CHECKING:
    from ._changes import HistoryProbe
    from ._executable import Executable

_callers: "weakref.WeakValueDictionary[int, Caller]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Use(NamedTuple):
    wanted: Hashable
    executable: "Executable"


class Caller:
    """It keeps alive the executables that it has used. A copy starts afresh."""

    def __init__(self) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            self.token = torch.tensor(number, device="cpu")
        self.executables: dict[Hashable, Executable] = {}
        self.last: Use | None = None
        self.events = 0
        self.probe: HistoryProbe | None = None
        _callers[number] = self

    def __reduce__(self) -> tuple[object, ...]:
        return Caller, ()

    def wait(self) -> Events:
        for executable in list(self.executables.values()):
            executable.wait()
        events, self.events = self.events, 0
        return Events(events)

    def leave(self, device: torch.device | None) -> None:
        """Lets go of what it holds on any other device."""
        self.executables = {key: each for key, each in self.executables.items() if each.device == device}
        self.last = self.last if self.last and self.last.executable.device == device else None


def find_caller(token: torch.Tensor) -> Caller:
    """A compiled graph can outlive its module."""
    return _callers.get(int(token.item())) or Caller()

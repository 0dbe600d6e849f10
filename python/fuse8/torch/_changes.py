"""What the host can learn of changes to params and to FP8 state, without reading them or waiting for a GPU."""

import functools
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook


class _OptimizerSteps:
    """Counts the steps of all optimizers, since the fused ones do not raise the versions of their params."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_arguments: object) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


def version_of(tensor: Tensor) -> Hashable:
    """A tensor that was made in inference mode counts no writes, so it never passes for unchanged."""
    return tensor.data_ptr(), tensor.stride(), object() if tensor.is_inference() else tensor._version


class Snapshot:
    """Equals another of the same tensors, if nothing has written to them in between but through `.data`."""

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._held = [each.detach() for each in tensors if each is not None]  # so that no other gets their addresses
        self._versions = _optimizer_steps().count, *map(version_of, self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._versions == other._versions


class HistoryProbe:
    """Learns whether every history of an FP8 state on a GPU has an entry. Until the answer has come, it says no."""

    def __init__(self, subject: Hashable) -> None:
        self.subject = subject
        self._is_filled = False
        self._answer: tuple[Tensor, torch.cuda.Event] | None = None

    def is_filled(self, state: Tensor, newest_entries: Tensor) -> bool:
        if self._is_filled or torch.cuda.is_current_stream_capturing():
            return self._is_filled
        if self._answer and self._answer[1].query():
            self._is_filled, self._answer = bool(self._answer[0]), None
        if not self._is_filled and not self._answer:
            answer = state[newest_entries].all().to("cpu", non_blocking=True)
            self._answer = answer, torch.cuda.current_stream(state.device).record_event()
        return self._is_filled

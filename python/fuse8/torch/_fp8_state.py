"""A layer's amax histories."""

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import TensorError
from ._program import Program


class Fp8State:
    """All histories in one tensor, which is no buffer: `.to(dtype)` must not narrow it, nor DDP overwrite it.

    Calling it gives a copy of each history, on the CPU. Only the delayed recipe has any.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self._places = program.histories
        with torch.inference_mode(False):
            self.values = torch.zeros(program.state_size, dtype=torch.float32, device=_real(device))

    def views(self, values: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        flat = self.values if values is None else values
        return {
            name: flat[at : at + torch.Size(shape).numel()].view(shape) for name, (at, shape) in self._places.items()
        }

    def __call__(self) -> dict[str, torch.Tensor]:
        return {name: history.clone() for name, history in self.views(self.values.cpu()).items()}

    def move(self, device: torch.device) -> None:
        self.values = self.values.to(_real(device))

    def load(self, given: Mapping[str, torch.Tensor]) -> None:
        """Those that are not given become empty."""
        values = torch.zeros_like(self.values)
        views = self.views(values)
        for name, history in given.items():
            if history.dim() != views[name].dim() or history.shape[:-1] != views[name].shape[:-1]:
                raise TensorError(f"the history '{name}' is {list(history.shape)}, not {list(views[name].shape)}")
            if not history.is_meta and not bool((history.isfinite() & (history >= 0)).all()):
                raise TensorError(f"the history '{name}' holds an amax that is negative or not finite")
            length = 0 if history.is_meta else min(history.shape[-1], views[name].shape[-1])  # the newest come first
            if length:
                views[name][..., :length].copy_(history.detach()[..., :length])
        self.values.copy_(values)

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint follows each key of a state dict as a path of attributes."""
        return getattr(_Path(self, ""), name)


class _Path:
    def __init__(self, state: Fp8State, prefix: str) -> None:
        self.__state, self.__prefix = state, prefix

    def __getattr__(self, name: str) -> Any:
        path, places = self.__prefix + name, vars(self.__state).get("_places", ())
        if path in places:
            return self.__state.views()[path]
        if not any(each.startswith(f"{path}.") for each in places):
            raise AttributeError(f"the FP8 state has no '{path}'")
        return _Path(self.__state, f"{path}.")


def _real(device: torch.device) -> torch.device:
    """A layer on the meta device keeps its state on the CPU, so that it is never left undefined."""
    return torch.device("cpu") if device.type == "meta" else device

"""What all modules share: running a spec, and `_extra_state`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..torch._caller import Caller
from ..torch._ops import run
from . import _amax_reduction
from ._histories import Histories
from ._specs import program_of
from .quantization import WIDE, state

Device: TypeAlias = torch.device | str | int | None
Initializer = Callable[[Tensor], object]
Trackers = Callable[[], Any]  # gives a tracker of random generators
Group: TypeAlias = torch.distributed.ProcessGroup


def device_or_default(device: Device) -> torch.device:
    """Under `with torch.device(...)` that one, else a GPU if there is one."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return torch.device("cuda") if default.type == "cpu" and torch.cuda.is_available() else default


def parameter(*shape: int, dtype: torch.dtype | None, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device))


class TransformerEngineBaseModule(torch.nn.Module):
    def __init__(self, histories: Histories | None = None, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._caller = Caller()
        self._histories = histories or Histories(0, 1, torch.device("cpu"))

    def _run_wide(self, spec: str, dtype: torch.dtype, defines: str, tensors: Sequence[Tensor]) -> Tensor:
        return run(program_of(spec, dtype, defines, WIDE), self._caller, list(tensors), None, self.training)[0]

    def _run_by_recipe(self, spec: str, dtype: torch.dtype, defines: str, tensors: Sequence[Tensor]) -> Tensor:
        region, histories = state.region, self._histories
        length, group = region.history_length, region.amax_group
        key = program_of(spec, dtype, defines, region.options)
        if not length:
            return run(key, self._caller, list(tensors), None, self.training)[0]
        caller = histories.prepare(self._caller, length, tensors[0].device)
        if group and torch.compiler.is_compiling():
            tensors = _amax_reduction.in_graph(tensors, histories, length, group)
        result = run(key, caller, list(tensors), histories.values, self.training)[0]
        if group and result.requires_grad and not torch.compiler.is_compiling():
            _amax_reduction.after_backward(result, histories, group)
        return result

    def amax_histories(self) -> Tensor:
        """A copy with a row for each tensor that is cast under delayed scaling, whose newest amax comes first."""
        return self._histories.rows().flatten(0, 1).clone()

    def reset_fp8_meta_tensors(self) -> None:
        self._histories.clear()

    def get_extra_state(self) -> Tensor:
        return self._histories.encode()

    def set_extra_state(self, state: object) -> None:
        self._histories.decode(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        """Weights that come without a state, as a PyTorch module's do, start with empty histories."""
        if not self._histories.count or any(prefix + name in state_dict for name in self._parameters):
            state_dict.setdefault(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TransformerEngineBaseModule":
        """Behind .to() and its kin. The histories follow the parameters to a device, and stay FP32."""
        super()._apply(fn, recurse)
        if (first := next(self.parameters(recurse=False), None)) is not None:
            self._histories.move(first.device)
        return self

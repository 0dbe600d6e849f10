"""A module's amax histories, and their form as `_extra_state`.

That state is never empty and never changes its size, as Accelerate and torch.distributed.checkpoint need. It has the 12
bytes of _HEADER, the length of a history as a little-endian 32-bit integer, and 12,288 bytes of little-endian float32
for each weight. Those hold, for each linear, the histories of its input, its weight and its result's gradient, expert
by expert and newest first. Each of the three starts at a multiple of 16 bytes, and zeros fill the rest.
"""

import warnings
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._caller import Caller
from .recipe import LONGEST_HISTORY

# It starts with a whole pickle of None, so a reader that unpickles the state, as Megatron does, sees no state.
_HEADER = b"\x80\x02N.fuse8.1\x00"
_LENGTH_BYTES = 4
_START = len(_HEADER) + _LENGTH_BYTES


def history_rows(values: Tensor, count: int, experts: int, length: int) -> Tensor:
    """A program starts each tensor's histories at a multiple of four floats."""
    stride = -(-experts * length // 4) * 4
    return values[: count * stride].view(count, stride)[:, : experts * length].view(count, experts, length)


def _lay_out(values: Tensor, stored: Tensor, count: int, experts: int, length: int) -> None:
    """Cuts or pads the histories, whose present length `stored` holds."""
    if (old := int(stored)) != length:
        kept = history_rows(values, count, experts, old)[..., :length].clone()
        values.zero_()
        history_rows(values, count, experts, length)[..., :old] = kept
        stored.fill_(length)


def _lay_out_before(token: Tensor, *arguments: Any) -> Tensor:
    _lay_out(*arguments)
    return token.clone()


# A compiled graph does that when it runs, so that one graph serves a module whatever it has stored. The op changes only
# the layout, so it declares no write, and what reads the state waits for the token that it returns.
_library = torch.library.Library("fuse8_te", "DEF")
_library.define("lay_out(Tensor token, Tensor values, Tensor stored, int count, int experts, int length) -> Tensor")
_library.impl("lay_out", _lay_out_before, "CompositeExplicitAutograd")
torch.library.register_fake("fuse8_te::lay_out", lambda token, *_: torch.empty_like(token), lib=_library)


class _Token(NamedTuple):
    """All that a run needs of a caller."""

    token: Tensor


class Histories:
    """It is no buffer, which `.to(dtype)` would round and DistributedDataParallel would overwrite."""

    def __init__(self, linears: int, experts: int, device: torch.device) -> None:
        self.count, self.experts = 3 * linears, experts  # an input, a weight and a result's gradient
        with torch.inference_mode(False):
            self.length = torch.tensor(0, device="cpu")  # of each history; 0 before the first call
            self.values = torch.zeros(self.count * experts * LONGEST_HISTORY, dtype=torch.float32, device="cpu")
        self.move(device)

    def move(self, device: torch.device) -> None:
        if device.type != "meta":
            self.values = self.values.to(device)

    def rows(self) -> Tensor:
        """A view as `[tensors, experts, length]`, with the newest amax first."""
        return history_rows(self.values, self.count, self.experts, int(self.length))

    def prepare(self, caller: Caller, length: int, device: torch.device) -> Caller:
        """Makes `values` the state of a program whose histories have that length. Run it with the caller returned."""
        if self.values.device != device:  # as FSDP moves parameters without a call of the module
            self.move(device)
        arguments = self.values, self.length, self.count, self.experts, length
        if torch.compiler.is_compiling():
            return cast(Caller, _Token(torch.ops.fuse8_te.lay_out(caller.token, *arguments)))
        _lay_out(*arguments)
        return caller

    def clear(self) -> None:
        self.values.zero_()
        self.length.zero_()

    def encode(self) -> Tensor:
        values = self.values.cpu().numpy().astype("<f4").tobytes()
        stored = _HEADER + int(self.length).to_bytes(_LENGTH_BYTES, "little") + values
        return torch.from_numpy(np.frombuffer(stored, np.uint8).copy())

    def decode(self, state: object) -> None:
        if state is None or (isinstance(state, Tensor) and (state.is_meta or not state.numel())):
            self.clear()
            return
        stored = state.cpu().numpy().tobytes() if isinstance(state, Tensor) and state.dtype == torch.uint8 else b""
        if not stored.startswith(_HEADER):
            warnings.warn(
                "An _extra_state was not written by fuse8.te, which never unpickles Transformer Engine's. "
                "The weights are loaded, and the amax histories start empty.",
                stacklevel=2,
            )
            self.clear()
            return
        length = int.from_bytes(stored[len(_HEADER) : _START], "little")
        if len(stored) != _START + 4 * len(self.values) or length > LONGEST_HISTORY:
            raise TensorError(f"an _extra_state of {len(stored)} bytes is damaged, or of another kind of module")
        values = np.frombuffer(stored[_START:], "<f4").astype(np.float32)
        if not np.all(np.isfinite(values) & (values >= 0)):
            raise TensorError("an _extra_state holds an amax that is negative or not finite")
        self.values.copy_(torch.from_numpy(values))
        self.length.fill_(length)

"""Rotary position embeddings, by a table of angles."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..errors import TensorError
from ..torch._caller import Caller
from ..torch._ops import run
from ._arguments import check_others, one_of
from ._masks import FORMATS, packed_tokens
from ._module import device_or_default
from ._specs import program_of
from .quantization import WIDE

_CALLER = Caller()


class RotaryPositionEmbedding(torch.nn.Module):
    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if (seq_len_interpolation_factor is None) != (pretrained_max_position_embeddings is None):
            raise TypeError("seq_len_interpolation_factor and pretrained_max_position_embeddings need each other")
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.interleaved = interleaved
        rotated = int(dim * min(rotary_percent, 1))
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device=device_or_default(None)) / rotated
        self.register_buffer("inv_freq", 1 / rotary_base**exponents)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles, as `[max_seq_len, 1, 1, rotated]`."""
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=self.inv_freq.device)
        if self.seq_len_interpolation_factor and self.pretrained_max_position_embeddings:
            positions /= max(self.seq_len_interpolation_factor, max_seq_len / self.pretrained_max_position_embeddings)
        angles = positions[:, None] * self.inv_freq.float()
        return (angles.repeat_interleave(2, -1) if self.interleaved else angles.repeat(1, 2))[:, None, None]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Rotates each head of `t` by the row of `freqs` for its position. It is one kernel, whatever `fused` says."""
    check_others(others)
    one_of("tensor_format", tensor_format, FORMATS)
    if t.dim() != len(tensor_format) or freqs.dim() != 4 or freqs.shape[1:3] != (1, 1):
        raise TensorError(
            f"rope needs a tensor as {tensor_format} and freqs as [s, 1, 1, d], not {t.shape}, {freqs.shape}"
        )
    heads, size, rotated = (operator.index(each) for each in (t.shape[-2], t.shape[-1], freqs.shape[-1]))
    if rotated % 2 or rotated > size:
        raise TensorError(f"freqs has {rotated} angles, which must be an even number and at most {size}")
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise TensorError("the format thd needs cu_seqlens")
        sequence, positions = packed_tokens(cu_seqlens, t.shape[0])
        positions = positions.where(sequence < len(cu_seqlens) - 1, 0)  # past the last sequence is padding
        if start_positions is not None:
            positions = positions + start_positions[sequence.clamp(max=len(start_positions) - 1)]
    else:
        length, batch = t.shape[tensor_format.index("s")], t.shape[tensor_format.index("b")]
        if length > len(freqs):
            raise TensorError(f"freqs has {len(freqs)} positions, and the sequence {length}")
        positions = torch.arange(length, device=t.device).expand(batch, -1)
        positions = positions if start_positions is None else positions + start_positions[:, None]
        positions = (positions.t() if tensor_format == "sbhd" else positions).flatten()
    defines = f"heads={heads} size={size} rotated={rotated} interleaved={bool(interleaved)}"
    tensors = [t.reshape(-1, heads, size), freqs[positions, 0]]
    return run(program_of("rope.f8", t.dtype, defines, WIDE), _CALLER, tensors, None, False)[0].view(t.shape)

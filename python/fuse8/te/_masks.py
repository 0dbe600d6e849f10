"""Which keys a query sees, from Transformer Engine's mask types, windows and lengths."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..errors import TensorError
from ._arguments import one_of

FORMATS = ("sbhd", "bshd", "thd")
MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)

Mask: TypeAlias = Tensor | Sequence[Tensor] | None
Window = Sequence[int] | None


def mask_type_of(spelling: str) -> str:
    mask_type = spelling.replace(",", "_").replace("causal_padding", "padding_causal")
    one_of("attn_mask_type", mask_type, MASK_TYPES)
    return mask_type


class Band(NamedTuple):
    """A query sees `left` keys before its diagonal and `right` after it; -1 is all."""

    left: int
    right: int
    bottom_right: bool  # whether the diagonal joins the last query to the last key, and not the first to the first

    def fits_the_kernel(self) -> bool:
        return self.right in (0, self.left)

    def defines(self) -> str:
        return f"causal={self.right == 0}" + (f" window={self.left + 1}" if self.left >= 0 else "")


EVERYTHING = Band(-1, -1, False)


def band_of(mask_type: str, window: Window, bottom_right: bool | None) -> Band:
    left, right = (-1, -1) if window is None else (operator.index(side) for side in window)
    if left < -1 or right < -1:
        raise ValueError(f"each side of window_size must be -1 or more, not ({left}, {right})")
    if "causal" in mask_type:
        return Band(left, 0, "bottom_right" in mask_type)
    # Transformer Engine takes (-1, 0) for the default of a causal module, which another mask type replaces.
    return Band(left, -1 if (left, right) == (-1, 0) else right, bottom_right is not False)


def packed_tokens(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The sequence of each token, and its position there. Those past the last offset are one more sequence."""
    index = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:].long(), index, right=True)
    return sequence, index - offsets[sequence]


class Tokens(NamedTuple):
    """The queries or the keys of a call. Each tensor is `[batch or 1, tokens or 1]`."""

    position: Tensor
    length: Tensor | int  # of the token's sequence
    real: Tensor | None = None  # false for padding
    sequence: Tensor | None = None  # of packed tokens


def batched(count: int, device: torch.device, padding: Tensor | None, cu_seqlens: Tensor | None) -> Tokens:
    position = torch.arange(count, device=device)[None]
    if cu_seqlens is not None:
        length = cu_seqlens.diff()[:, None]
        return Tokens(position, length, position < length)
    if padding is None:
        return Tokens(position, count)
    if padding.dtype != torch.bool or padding.shape[1:] != (1, 1, count):
        raise TensorError(
            f"a padding mask must be bool [batch, 1, 1, {count}], not {padding.dtype} {list(padding.shape)}"
        )
    real = ~padding[:, 0, 0]
    return Tokens(real.cumsum(-1) - 1, real.sum(-1, keepdim=True), real)


def packed(count: int, cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None) -> Tokens:
    sequence, position = packed_tokens(cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded, count)
    length = lengths_of(cu_seqlens)[sequence]
    return Tokens(position[None], length[None], (position < length)[None], sequence[None])


def lengths_of(cu_seqlens: Tensor) -> Tensor:
    """With a 0 for the tokens past the last offset."""
    return torch.nn.functional.pad(cu_seqlens.diff(), (0, 1))


def distances(queries: Tokens, keys: Tokens, bottom_right: bool) -> Tensor:
    """How far each key lies before each query's diagonal, as `[batch or 1, 1, queries, keys]`."""
    query, key = queries.position, keys.position
    if bottom_right:
        query, key = query - queries.length, key - keys.length
    return query[:, None, :, None] - key[:, None, None, :]


def seen(queries: Tokens, keys: Tokens, band: Band, hidden: Tensor | None) -> Tensor | None:
    """True where a query sees a key, or None if each sees all. `hidden` is an arbitrary mask."""
    conditions = [] if hidden is None else [~hidden]
    if keys.real is not None:
        conditions.append(keys.real[:, None, None, :])
    if queries.sequence is not None and keys.sequence is not None:
        conditions.append(queries.sequence[:, None, :, None] == keys.sequence[:, None, None, :])
    if band.left >= 0 or band.right >= 0:
        distance = distances(queries, keys, band.bottom_right)
        conditions += [distance <= band.left] if band.left >= 0 else []
        conditions += [distance >= -band.right] if band.right >= 0 else []
    return functools.reduce(operator.and_, conditions) if conditions else None


def alibi(queries: Tokens, keys: Tokens, bottom_right: bool, slopes: Tensor | None, heads: int) -> Tensor:
    if slopes is None:  # a geometric series, filled up from the one for twice the heads
        whole = 1 << (heads.bit_length() - 1)
        steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
        slopes = torch.tensor([2 ** (-4 * step / whole) for step in steps], device=queries.position.device)
    return -slopes.float().reshape(-1, heads, 1, 1) * distances(queries, keys, bottom_right).abs()

"""Fp8Padding and Fp8Unpadding. GroupedLinear takes any counts, so they only keep their callers' shapes right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import TensorError
from .quantization import state


class _Aligned(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms, self.align_size = num_gemms, align_size

    def _padded(self, m_splits: Sequence[int]) -> list[int]:
        if len(m_splits) != self.num_gemms:
            raise TensorError(f"m_splits has {len(m_splits)} counts, and num_gemms is {self.num_gemms}")
        step = self.align_size or (32 if "mxfp8" in state.region.options else 16)
        return [-(-count // step) * step for count in m_splits]


class Fp8Padding(_Aligned):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        padded = self._padded(m_splits)
        if padded == list(m_splits):
            return inp, padded
        zeros = inp.new_zeros(1, inp.shape[-1])
        pieces = []
        for rows, count in zip(inp.reshape(-1, inp.shape[-1]).split(list(m_splits)), padded, strict=True):
            pieces += [rows, zeros.expand(count - len(rows), -1)]
        return torch.cat(pieces), padded


class Fp8Unpadding(_Aligned):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        padded = self._padded(m_splits)
        if padded == list(m_splits):
            return inp
        groups = inp.reshape(-1, inp.shape[-1]).split(padded)
        return torch.cat([rows[:count] for rows, count in zip(groups, m_splits, strict=True)])

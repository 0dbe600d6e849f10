"""All that follows from the shapes and types of a call's operands, worked out once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _abi
from ..errors import TensorError
from ._program import Form, find_program, torch_dtype


class Traits(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    kind: type


class Signature:
    def __init__(self, key: str, traits: Sequence[tuple[Any, ...]]) -> None:
        self.program = program = find_program(key)
        operands = dict(zip(program.operands, map(Traits._make, traits), strict=True))
        self.device = traits[-1][2] if traits else torch.device("cpu")
        for info, each in operands.items():
            if each.device != self.device:
                raise TensorError(f"'{info.name}' is on {each.device}, and the layer on {self.device}")
            if each.dtype.is_floating_point == (info.dtype == "i32") or each.dtype.is_complex:
                raise TensorError(f"'{info.name}' is {each.dtype}, but the model needs {info.dtype}")
        self.shapes = [each.shape for each in operands.values()]
        self.dims = program.solve(self.shapes)
        self.frozen = tuple(at for at, info in enumerate(program.params) if not operands[info].requires_grad)
        self.is_plain = all(each.kind in (torch.Tensor, torch.nn.Parameter) for each in operands.values())
        self.needs_gradients = any(each.requires_grad for each in operands.values())

        tensors = program.plan_for(self.device, self.dims, self.frozen).tensors
        self.is_saved = [  # weights that are cast once may have to be cast again, if other calls come between
            tensors[info.name].last_read == _abi.READ_IN_BACKWARD
            or (program.casts_once and info.role == _abi.Role.PARAM)
            for info in operands
        ]
        self.gradients = [
            Form(each.shape, torch_dtype(found.dtype)) if (found := tensors.get(f"{info.name}.grad")) else None
            for info, each in operands.items()
        ]


_known_signature = functools.lru_cache(1024)(Signature)


def signature_of(key: str, operands: Sequence[torch.Tensor], is_traced: bool) -> Signature:
    """A traced size may be symbolic, and has no hash then."""
    traits: tuple[Any, ...] = tuple(
        [(each.shape, each.dtype, each.device, each.requires_grad, type(each)) for each in operands]
    )
    return Signature(key, traits) if is_traced else _known_signature(key, traits)

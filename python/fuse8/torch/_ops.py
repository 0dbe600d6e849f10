"""A program as PyTorch's custom ops.

`fuse8::forward` changes nothing, and returns its tape as a tensor. `fuse8::backward` takes that, and is the only writer
of the FP8 state. Neither keeps an address. `fuse8::call` joins them for autograd, and is what Dynamo sees.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..errors import TensorError, UnsupportedError
from ._caller import Caller, find_caller
from ._executable import RECEIPT, executable_for
from ._host_memory import CPU
from ._program import Form, find_program
from ._signature import Signature, signature_of

_library = torch.library.Library("fuse8", "DEF")
_library.define("call(str key, Tensor caller, Tensor[] operands, Tensor? state, bool training) -> Tensor[]")
_library.define(
    "forward(str key, Tensor caller, SymInt[] dims, int[] frozen, Tensor[] operands, Tensor? state, Tensor? seed)"
    " -> Tensor[]"
)
# The receipt notes that a backward has run. No op reads that but this one, so the write is not declared.
_library.define(
    "backward(str key, Tensor caller, SymInt[] dims, int[] frozen, Tensor?[] operands, Tensor(a!)? state, Tensor tape,"
    " Tensor receipt, Tensor?[] result_grads, Tensor(b!)[] grads) -> ()"
)


def _forward(
    key: str,
    token: Tensor,
    dims: Sequence[int],
    frozen: Sequence[int],
    operands: Sequence[Tensor],
    state: Tensor | None,
    seed: Tensor | None,
) -> list[Tensor]:
    caller, sizes = find_caller(token), tuple(dims)
    executable = executable_for(caller, key, (operands or [token])[0].device, sizes, tuple(frozen))
    return executable.forward(caller, sizes, operands, state, None if seed is None else int(seed))


def _fake_forward(
    key: str, token: Tensor, dims: list[int], frozen: list[int], operands: list[Tensor], *_rest: Tensor | None
) -> list[Tensor]:
    program, device = find_program(key), (operands or [token])[0].device
    tape = Form((program.plan_for(device, dims, frozen).info.saved_bytes,), torch.uint8)
    return [*(each.empty(device) for each in (*program.result_forms(dims), tape)), RECEIPT.empty(CPU)]


def _backward(
    key: str,
    token: Tensor,
    dims: list[int],
    frozen: list[int],
    operands: list[Tensor | None],
    state: Tensor | None,
    tape: Tensor,
    receipt: Tensor,
    result_grads: list[Tensor | None],
    grads: list[Tensor],
) -> None:
    caller, sizes = find_caller(token), tuple(dims)
    executable = executable_for(caller, key, tape.device, sizes, tuple(frozen))
    executable.backward(caller, sizes, operands, state, tape, receipt, result_grads, grads)


def _zeros_for(signature: Signature, result: int) -> Tensor | None:
    """For a result that has no gradient. On the CPU, an instance keeps zeros for all but the first."""
    if result and signature.device.type == "cpu":
        return None
    return signature.program.result_forms(signature.dims)[result].empty(signature.device).zero_()


def _run_forward(
    signature: Signature, token: Tensor, operands: Sequence[Tensor], state: Tensor | None, seed: Tensor | None
) -> list[Tensor]:
    """The dispatcher would be a fifth of a small call, so it is passed by when nothing could be listening there."""
    is_heard = not signature.is_plain or is_in_torch_dispatch_mode() or torch._C._is_tracing()
    forward = _FORWARD if is_heard else _forward
    return forward(signature.program.key, token, signature.dims, signature.frozen, operands, state, seed)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Signature, Tensor, Tensor | None, Tensor | None], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        signature, token, state, seed = ctx.call = call
        *results, tape, receipt = _run_forward(signature, token, operands, state, seed)
        ctx.save_for_backward(tape, receipt, *itertools.compress(operands, signature.is_saved))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("a fuse8 layer has no second derivative, so its backward cannot create a graph")
        signature, token, state, _ = ctx.call
        program, saved = signature.program, iter(ctx.saved_tensors)
        tape, receipt = next(saved), next(saved)
        operands = [next(saved) if is_saved else None for is_saved in signature.is_saved]
        for info, shape, each in zip(program.operands, signature.shapes, operands, strict=True):
            if each is not None and (each.shape != shape or each.device != signature.device):
                raise TensorError(f"'{info.name}' has changed its shape or its device since the forward")
        read = [
            _zeros_for(signature, at) if each is None else each
            for at, each in enumerate(result_grads)
            if program.results[at].dtype != "i32"
        ]
        grads = [form and form.empty(signature.device) for form in signature.gradients]
        written = [each for each in grads if each is not None]
        _BACKWARD(program.key, token, signature.dims, signature.frozen, operands, state, tape, receipt, read, written)
        return None, *grads


_apply_plainly = super(torch.autograd.Function, _Step).apply  # all else that `apply` does is for torch.func


def _call(
    key: str, token: Tensor, operands: Sequence[Tensor], state: Tensor | None, training: bool, is_traced: bool = True
) -> list[Tensor]:
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in operands):
        raise UnsupportedError("a fuse8 layer has no forward-mode derivative")
    signature = signature_of(key, operands, is_traced)
    # From PyTorch's generator, so that torch.manual_seed and activation checkpointing govern it.
    seed = torch.randint(2**62, (), device="cpu") if training and signature.program.has_dropout else None
    if signature.needs_gradients and torch.is_grad_enabled():
        apply = _Step.apply if torch._C._are_functorch_transforms_active() else _apply_plainly
        return list(apply((signature, token, state, seed), *operands))
    return _run_forward(signature, token, operands, state, seed)[:-2]


_library.impl("call", _call, "CompositeImplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
for _name in ("forward", "backward"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fuse8::forward", _fake_forward, lib=_library)
torch.library.register_fake("fuse8::backward", lambda *_: None, lib=_library)
_FORWARD, _BACKWARD = torch.ops.fuse8.forward.default, torch.ops.fuse8.backward.default


def autocast_type(device: torch.device) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def run(key: str, caller: Caller, operands: list[Tensor], state: Tensor | None, training: bool) -> list[Tensor]:
    """The results of a program on its inputs and params, which are converted as needed. `training` is for dropout."""
    if not torch.compiler.is_compiling():
        return _call(key, caller.token, operands, state, training, is_traced=False)
    return list(torch.ops.fuse8.call(key, caller.token, operands, state, training))

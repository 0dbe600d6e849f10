"""A program as PyTorch's custom ops.

`fuse8::forward` changes nothing, and returns its tape as a tensor. `fuse8::backward` takes that, and is the only writer
of the FP8 state. Neither keeps an address. `fuse8::call` joins them for autograd, and is what Dynamo sees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _abi
from ..errors import TensorError, UnsupportedError
from ._caller import Caller, find_caller
from ._executable import allocate_outputs, executable_for, result_shapes
from ._program import Program, find_program, torch_dtype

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
    dims: list[int],
    frozen: list[int],
    operands: list[Tensor],
    state: Tensor | None,
    seed: Tensor | None,
) -> list[Tensor]:
    program, caller, device = find_program(key), find_caller(token), (operands or [token])[0].device
    executable = executable_for(caller, program, program.plan_for(device, dims, frozen), device)
    return executable.forward(caller, tuple(dims), operands, state, None if seed is None else int(seed))


def _fake_forward(
    key: str, token: Tensor, dims: list[int], frozen: list[int], operands: list[Tensor], *_rest: Tensor | None
) -> list[Tensor]:
    program, device = find_program(key), (operands or [token])[0].device
    return allocate_outputs(program.plan_for(device, dims, frozen), result_shapes(program, dims), device)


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
    program, caller, device = find_program(key), find_caller(token), tape.device
    executable = executable_for(caller, program, program.plan_for(device, dims, frozen), device)
    executable.backward(caller, tuple(dims), operands, state, tape, receipt, result_grads, grads)


def _zeros_for(program: Program, result: int, dims: Sequence[int], device: torch.device) -> Tensor | None:
    """For a result that has no gradient. On the CPU, an instance keeps zeros for all but the first."""
    shape, dtype = result_shapes(program, dims)[result]
    return None if result and device.type == "cpu" else torch.zeros(shape, dtype=dtype, device=device)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        key, _, dims, frozen, state, seed = arguments
        *results, tape, receipt = _FORWARD(*arguments[:4], operands, state, seed)
        program = find_program(key)
        tensors = program.plan_for(tape.device, dims, frozen).tensors
        unread = {_abi.READ_IN_FORWARD} | (
            set() if program.options.get("zero_redundancy_weights") else {_abi.READ_AHEAD}
        )
        ctx.arguments, ctx.tensors, ctx.shapes = arguments, tensors, [each.shape for each in operands]
        ctx.save_for_backward(
            tape,
            receipt,
            *[
                None if tensors[info.name].last_read in unread else each
                for info, each in zip(program.operands, operands, strict=True)
            ],
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[each for each in results if not each.is_floating_point()])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("a fuse8 layer has no second derivative, so its backward cannot create a graph")
        key, token, dims, frozen, state, _ = ctx.arguments
        program, (tape, receipt, *operands) = find_program(key), ctx.saved_tensors
        grads: list[Tensor | None] = []
        for info, shape, operand in zip(program.operands, ctx.shapes, operands, strict=True):
            if operand is not None and (operand.shape != shape or operand.device != tape.device):
                raise TensorError(f"'{info.name}' has changed its shape or its device since the forward")
            grad = ctx.tensors.get(f"{info.name}.grad")
            grads.append(grad and torch.empty(shape, dtype=torch_dtype(grad.dtype), device=tape.device))
        read = [
            _zeros_for(program, at, dims, tape.device) if each is None else each
            for at, each in enumerate(result_grads)
            if program.results[at].dtype != "i32"
        ]
        _BACKWARD(key, token, dims, frozen, operands, state, tape, receipt, read, [g for g in grads if g is not None])
        return None, *grads


def _check_operands(program: Program, operands: Sequence[Tensor]) -> None:
    for info, tensor in zip(program.operands, operands, strict=True):
        if tensor.device != (device := operands[-1].device):
            raise TensorError(f"'{info.name}' is on {tensor.device}, and the layer on {device}")
        if tensor.is_floating_point() == (info.dtype == "i32") or tensor.is_complex():
            raise TensorError(f"'{info.name}' is {tensor.dtype}, but the model needs {info.dtype}")


def _call(key: str, token: Tensor, operands: Sequence[Tensor], state: Tensor | None, training: bool) -> list[Tensor]:
    program = find_program(key)
    _check_operands(program, operands)
    shapes = tuple([each.shape for each in operands])
    try:
        dims = program.solve_known(shapes)
    except TypeError:  # a symbolic size has no hash
        dims = program.solve(shapes)
    frozen = [at for at, param in enumerate(operands[len(program.inputs) :]) if not param.requires_grad]
    # From PyTorch's generator, so that torch.manual_seed and activation checkpointing govern it.
    seed = torch.randint(2**62, (), device="cpu") if training and program.has_dropout else None
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return list(_Step.apply((key, token, dims, frozen, state, seed), *operands))
    results: list[Tensor] = _FORWARD(key, token, dims, frozen, operands, state, seed)[:-2]
    return results


_library.impl("call", _call, "CompositeImplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
for _name in ("forward", "backward"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fuse8::forward", _fake_forward, lib=_library)
torch.library.register_fake("fuse8::backward", lambda *_: None, lib=_library)
_FORWARD, _BACKWARD = torch.ops.fuse8.forward.default, torch.ops.fuse8.backward.default


def autocast_type(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def run(key: str, caller: Caller, operands: list[Tensor], state: Tensor | None, training: bool) -> list[Tensor]:
    """The results of a program on its inputs and params, which are converted as needed. `training` is for dropout."""
    call = torch.ops.fuse8.call if torch.compiler.is_compiling() else _call
    results: list[Tensor] = call(key, caller.token, operands, state, training)
    return results

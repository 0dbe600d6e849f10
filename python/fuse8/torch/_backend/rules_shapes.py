"""The rules of ops that rearrange, select or reduce. Most take their sizes from the result."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .sizes import Size, product, quotient, shape_of, simplify
from .spec import require
from .table import Call, rule, spellings
from .value import Value


@rule(*spellings("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"))
def _reshape(call: Call, input: Value, *arguments: Any, **keywords: Any) -> Value:
    reinterprets = any(isinstance(each, torch.dtype) for each in (*arguments, *keywords.values()))
    require(not reinterprets, "it reads the bits as another type")
    return call.spec.reshape(input, call.shape)


@rule(*spellings("expand", "expand_as", "broadcast_to"))
def _expand(call: Call, input: Value, *_sizes: Any, **_keywords: Any) -> Value:
    return input.expand(call.shape)


@rule(*spellings("repeat_interleave"))
def _repeat_interleave(call: Call, input: Value, repeats: int, dim: int) -> Value:
    require(isinstance(repeats, int), "its repeats are no constant")
    after = dim % input.rank + 1
    shape = [*input.shape[:after], repeats, *input.shape[after:]]
    return call.spec.reshape(input.with_axes([*input.axes[:after], (), *input.axes[after:]]).expand(shape), call.shape)


@rule(*spellings("permute"))
def _permute(call: Call, input: Value, *order: Any, dims: Sequence[int] = ()) -> Value:
    return input.permute(dims or (order[0] if len(order) == 1 and not isinstance(order[0], int) else order))


@rule(*spellings("transpose", "swapaxes"))
def transpose(call: Call, input: Value, dim0: int, dim1: int) -> Value:
    order = list(range(input.rank))
    require(order, "its operand has no axes")
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return input.permute(order)


@rule(*spellings("t"))
def _reverse(call: Call, input: Value) -> Value:
    return input.with_axes(input.axes[::-1])


@rule(getattr)
def _attribute(call: Call, input: Value, name: str) -> Value:
    require(isinstance(input, Value) and name in ("T", "mT"), f"it reads the attribute '{name}'")
    return _reverse(call, input) if name == "T" else transpose(call, input, -2, -1)


def narrow(call: Call, input: Value, axis: int, start: Size, size: Size) -> Value:
    if size == input.shape[axis]:
        return input
    require(size != 0, "its result is empty")
    order, spec = input.order(), call.spec
    whole, along = input.permute(order), order.index(axis % input.rank)
    bounds = f"{spec.size(start)}, {spec.size(simplify(start + size))}"
    shape = [size if at == along else each for at, each in enumerate(whole.shape)]
    return spec.let(f"slice({spec.text(whole)}, {bounds}, axis = {along})", shape, input.dtype).unpermute(order)


def _position(call: Call, index: Size, length: Size) -> Size:
    """Dynamo has guarded the sign of an index, and on which side of the ends it lies."""
    index = simplify(index + length) if call.hint(index) < 0 else index
    return 0 if call.hint(index) < 0 else index


def _select(call: Call, input: Value, dim: int, index: Size) -> Value:
    one = narrow(call, input, dim, _position(call, index, input.shape[dim]), 1)
    return one.with_axes([axis for at, axis in enumerate(one.axes) if at != dim % input.rank])


rule(*spellings("select"))(_select)


def _slice(call: Call, input: Value, axis: int, taken: slice, size: Size) -> Value:
    step, length = taken.step or 1, input.shape[axis]
    start = _position(call, taken.start or 0, length)
    if step == 1:
        return narrow(call, input, axis, start, size)
    require(isinstance(start, int) and isinstance(step, int) and start < step, "it slices in steps from a later start")
    require(quotient(length, step) == size, "it slices in steps that do not divide the axis")
    shape = [*input.shape[:axis], size, step, *input.shape[axis + 1 :]]
    return _select(call, call.spec.reshape(input, shape), axis + 1, start)


@rule(operator.getitem)
def _index(call: Call, input: Value | list[Value], index: Any) -> Value | list[Value]:
    if not isinstance(input, Value):
        return input[int(index)]
    items = list(index) if isinstance(index, tuple) else [index]
    require(
        not any(isinstance(each, Value | list | tuple | bool) for each in items), "it indexes by a tensor or a list"
    )
    axis, skipped = 0, input.rank - sum(each is not None and each is not ... for each in items)
    for item in items:
        if item is None:
            input = input.with_axes([*input.axes[:axis], (), *input.axes[axis:]])
        elif isinstance(item, slice):
            require(not any(isinstance(each, Value) for each in (item.start, item.stop)), "it slices by a tensor")
            input = _slice(call, input, axis, item, call.shape[axis])
        elif item is not ...:
            input = _select(call, input, axis, item)
        axis += skipped if item is ... else item is None or isinstance(item, slice)
    return input


@rule(*spellings("narrow"))
def _narrow(call: Call, input: Value, dim: int, start: Size, length: Size) -> Value:
    require(not isinstance(start, Value), "it slices by a tensor")
    return narrow(call, input, dim, _position(call, start, input.shape[dim]), length)


@rule(*spellings("split", "chunk", "split_with_sizes"))
def _split(call: Call, input: Value, _sizes: Any = None, dim: int = 0, **_keywords: Any) -> list[Value]:
    sizes = [shape_of(each)[dim] for each in call.example]
    return [narrow(call, input, dim, simplify(sum(sizes[:at])), size) for at, size in enumerate(sizes)]


@rule(*spellings("unbind"))
def _unbind(call: Call, input: Value, dim: int = 0) -> list[Value]:
    return [_select(call, input, dim, at) for at in range(len(call.example))]


@rule(torch.cat, torch.concat, torch.concatenate)
def _concat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    require(all(each.dtype != "i32" for each in tensors), "it converts integers")
    order, spec = max(tensors, key=lambda each: len(each.unexpanded().factors)).order(), call.spec
    parts = ", ".join(spec.text(spec.cast(each, call.dtype).permute(order)) for each in tensors)
    expression = f"concat({parts}, axis = {order.index(dim % len(order))})"
    return spec.let(expression, [call.shape[axis] for axis in order], call.dtype).unpermute(order)


@rule(torch.stack)
def _stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    at = dim % len(call.shape)
    return _concat(call, [each.with_axes([*each.axes[:at], (), *each.axes[at:]]) for each in tensors], at)


def along_rows(call: Call, input: Value, axes: Sequence[int], form: str, reduces: bool = False) -> Value:
    """An op of the last axis, on those axes as one. It computes in the result's type."""
    require(input.dtype != "i32" and input.rank, "it works on integers, or on a tensor with no axes")
    order, count = input.order_ending_in([axis % input.rank for axis in axes]), len(axes)
    rows = call.spec.cast(input, call.dtype).permute(order)
    leading, last = rows.shape[:-count], rows.shape[-count:]
    expression = form.format(call.spec.text(rows, [*leading, product(last)]))
    result = call.spec.let(expression, [*leading, 1 if reduces else product(last)], call.dtype)
    return call.spec.reshape(result, [*leading, *([1] * count if reduces else last)]).unpermute(order)


def _reduce(op: str, call: Call, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    axes = [dim] if isinstance(dim, int) else dim or input.order()
    return call.spec.reshape(along_rows(call, input, axes, f"{op}({{}})", reduces=True), call.shape)


for _name, _op in (("sum", "sum"), ("mean", "mean"), ("amax", "max")):
    rule(*spellings(_name))(functools.partial(_reduce, _op))

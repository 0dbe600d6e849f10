"""The rules of products. One by a weight is a linear, or by a stack of weights a grouped one, and can be in FP8."""

from typing import Any

import torch
from torch.nn import functional

from .rules_pointwise import pointwise
from .rules_shapes import transpose
from .sizes import product
from .spec import require
from .table import Call, rule, spellings
from .value import Value


def _write_linear(call: Call, op: str, rows: str, weight: Value, *others: str) -> str:
    """An FP8 linear casts its weight straight from the type in which it is kept."""
    require(all(isinstance(size, int) for size in weight.shape), "its weight has no fixed size")
    call.spec.fp8_linears += call.in_fp8
    if call.in_fp8:
        return f"{op}({', '.join([rows, call.spec.text(weight), *others])})"
    return f"{op}({', '.join([rows, call.spec.text(call.spec.cast(weight, call.dtype)), *others])}, recipe = none)"


@rule(functional.linear, is_product=True, is_worth_a_part=True)
def linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Value:
    require(weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]), "it has no matrix and vector")
    spec, order = call.spec, input.order_ending_in([input.rank - 1])
    rows = spec.cast(input, call.dtype).permute(order)
    expression = _write_linear(call, "linear", spec.text(rows), weight, *([spec.text(bias)] if bias else []))
    return spec.let(expression, [*rows.shape[:-1], weight.shape[0]], call.dtype).unpermute(order)


def _multiply(call: Call, a: Value, b: Value) -> Value:
    spec, rank = call.spec, max(a.rank, b.rank)
    if b.is_weight and b.rank == 2:
        return linear(call, a, transpose(call, b, 0, 1))
    require(min(a.rank, b.rank) >= 2, "it multiplies a vector")
    pairs = zip(a.with_rank(rank).shape[:-2], b.with_rank(rank).shape[:-2], strict=True)
    shape = [*(y if x == 1 else x for x, y in pairs), a.shape[-2], b.shape[-1]]
    rows = spec.text(spec.cast(a, call.dtype))
    if b.is_weight and call.in_fp8 and a.rank == b.rank == 3 and a.shape[0] == b.shape[0]:
        counts = f"cast(broadcast({spec.number(a.shape[1])}, {spec.sizes(a.shape[:1])}), i32)"
        return spec.let(
            _write_linear(call, "grouped_linear", rows, transpose(call, b, 1, 2), counts), shape, call.dtype
        )
    return spec.let(f"matmul({rows}, {spec.text(spec.cast(b, call.dtype))})", shape, call.dtype)


rule(*spellings("matmul"), is_product=True)(lambda call, input, other: _multiply(call, input, other))
rule(*spellings("mm", "bmm"), is_product=True)(lambda call, input, mat2: _multiply(call, input, mat2))


@rule(*spellings("addmm"), is_product=True)
def _addmm(call: Call, input: Value, mat1: Value, mat2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if mat2.is_weight and mat2.rank == 2 and input.shape == mat2.shape[1:] and beta == alpha == 1:
        return linear(call, mat1, transpose(call, mat2, 0, 1), input)
    result = _multiply(call, mat1, mat2)
    if beta == 0:  # which drops a NaN too
        return pointwise(call, "{} * {}", result, alpha)
    return pointwise(call, "{} * {} + {} * {}", result, alpha, input, beta)


@rule(*spellings("baddbmm"), is_product=True)
def _baddbmm(call: Call, input: Value, batch1: Value, batch2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    return _addmm(call, input, batch1, batch2, beta=beta, alpha=alpha)


@rule(torch.einsum, is_product=True)
def _einsum(call: Call, equation: str, *given: Any) -> Value:
    operands = list(given[0] if len(given) == 1 and not isinstance(given[0], Value) else given)
    require(isinstance(equation, str) and "->" in equation and "." not in equation, "it does not name every axis")
    *names, result = equation.replace(" ", "").replace("->", ",").split(",")
    require(len(operands) == 2, "it has more or fewer operands than two")
    (left, a), (right, b) = sorted(zip(names, operands, strict=True), key=lambda each: each[1].is_weight)
    sizes = dict(zip(left, a.shape, strict=True))
    is_product = all(len(set(each)) == len(each) for each in names) and set(left) ^ set(right) <= set(result)
    agrees = all(sizes.setdefault(name, size) == size for name, size in zip(right, b.shape, strict=True))
    require(is_product and agrees, "it takes a diagonal, broadcasts, or sums within one operand")
    batch, summed = ([each for each in left if each in right and (each in result) == kept] for kept in (True, False))
    rows, columns = [each for each in left if each not in right], [each for each in right if each not in left]

    def matrices(value: Value, axes: str, *groups: list[str]) -> Value:
        groups = (batch, *groups) if batch else groups
        ordered = value.permute([axes.index(name) for group in groups for name in group])
        return call.spec.reshape(ordered, [product(sizes[name] for name in group) for group in groups])

    made, order = (
        _multiply(call, matrices(a, left, rows, summed), matrices(b, right, summed, columns)),
        batch + rows + columns,
    )
    return call.spec.reshape(made, [sizes[name] for name in order]).permute([order.index(name) for name in result])

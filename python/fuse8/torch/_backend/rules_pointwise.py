"""The rules of ops that work element by element."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .sizes import Size
from .spec import require
from .table import Call, rule, spellings
from .value import Value

# By PyTorch's name, which is that of a method and of a function in torch or in torch.nn.functional.
UNARY = {
    **{name: f"{name}({{0}})" for name in ("abs", "cos", "erf", "exp", "log", "relu", "rsqrt", "sigmoid", "silu")},
    **{name: f"{name}({{0}})" for name in ("sin", "sqrt", "tanh")},
    "neg": "-{0}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "mish": "{0} * tanh(softplus({0}))",
}
BINARY = {
    "mul": "{} * {}",
    "truediv": "{} / {}",
    "true_divide": "{} / {}",
    "div": "{} / {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def pointwise(call: Call, form: str, *operands: Any, kept: int = 0) -> Value:
    """In the order in which the fullest operand lies. All but the first `kept` are widened to the result's type."""
    spec, rank = call.spec, len(call.shape)
    is_truth = call.dtype == "i32"
    values = {at: each.with_rank(rank).unexpanded() for at, each in enumerate(operands) if isinstance(each, Value)}
    require(values, "it has no tensor to work on")
    require(not is_truth or all(each.dtype != "i32" for each in values.values()), "it works on integers")
    for at, each in values.items():
        values[at] = each if is_truth or at < kept or each.dtype == "f32" else spec.cast(each, call.dtype)
    order = max(values.values(), key=lambda each: sum(map(bool, each.axes))).order()
    values = {at: each.permute(order) for at, each in values.items()}
    shape = [
        next((size for size in sizes if size != 1), 1)
        for sizes in zip(*(v.shape for v in values.values()), strict=True)
    ]
    texts = [
        _operand_text(call, values[at], shape) if at in values else spec.number(each)
        for at, each in enumerate(operands)
    ]
    expression = form.format(*texts)
    if not is_truth and {each.dtype for at, each in values.items() if at >= kept} != {call.dtype}:
        expression = f"cast({expression}, {call.dtype})"
    return spec.let(expression, shape, call.dtype).unpermute(order).expand(call.shape)


def _operand_text(call: Call, value: Value, result: list[Size]) -> str:
    """A gain or a bias broadcasts as it is, without a reshape."""
    is_row = len(value.stored) == 1 and value.shape == [1] * (value.rank - 1) + [*value.stored]
    return call.spec.text(value, value.stored if is_row and result[:-1] != [1] * (value.rank - 1) else None)


def _unary(form: str, call: Call, input: Value, inplace: bool = False) -> Value:
    require(not inplace, "it writes to its operand")
    return pointwise(call, form, input)


def _binary(form: str, call: Call, input: Any, other: Any, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None, "it rounds its quotient")
    return pointwise(call, form, input, other)


def _sum(sign: str, call: Call, input: Any, other: Any, *, alpha: float = 1) -> Value:
    return pointwise(call, f"{{}} {sign} {{}}" + (f" * {call.spec.number(alpha)}" if alpha != 1 else ""), input, other)


def _add_rules(write: Callable[..., Value], forms: dict[str, str], gives_truth: bool = False) -> None:
    for name, form in forms.items():
        targets = (*spellings(name), getattr(functional, name, name))
        rule(*targets, gives_truth=gives_truth)(functools.partial(write, form))


_add_rules(_unary, UNARY)
_add_rules(_binary, BINARY)
_add_rules(_sum, {"add": "+", "sub": "-"})
_add_rules(_binary, {name: f"{{}} {sign} {{}}" for name, sign in COMPARISONS.items()}, gives_truth=True)


@rule(functional.gelu)
def _gelu(call: Call, input: Value, approximate: str = "none") -> Value:
    return pointwise(call, "gelu_tanh({})" if approximate == "tanh" else "gelu({})", input)


@rule(functional.leaky_relu)
def _leaky_relu(call: Call, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return _unary(f"where({{0}} > 0, {{0}}, {{0}} * {call.spec.number(negative_slope)})", call, input, inplace)


@rule(functional.softplus)
def _softplus(call: Call, input: Value, beta: float = 1, threshold: float = 20) -> Value:
    require(beta == 1 and threshold >= 20, "it has a beta or a threshold of its own")
    return pointwise(call, "softplus({})", input)


@rule(*spellings("pow"))
def _pow(call: Call, input: Value, exponent: float) -> Value:
    require(isinstance(exponent, int | float), "its exponent is no constant")
    return pointwise(call, f"pow({{}}, {call.spec.number(exponent)})", input)


@rule(*spellings("clamp", "clip"))
def _clamp(call: Call, input: Value, min: Any = None, max: Any = None) -> Value:
    bounds = {name: each for name, each in (("min", min), ("max", max)) if each is not None}
    return pointwise(call, f"clamp({{}}, {', '.join(f'{name} = {{}}' for name in bounds)})", input, *bounds.values())


rule(*spellings("clamp_min"))(lambda call, input, min: _clamp(call, input, min=min))
rule(*spellings("clamp_max"))(lambda call, input, max: _clamp(call, input, max=max))


@rule(torch.where)
def _where(call: Call, condition: Value, input: Any, other: Any) -> Value:
    return pointwise(call, "where({}, {}, {})", condition, input, other, kept=1)


rule("where")(lambda call, input, condition, other: _where(call, condition, input, other))
rule(*spellings("masked_fill"))(lambda call, input, mask, value: _where(call, mask, value, input))


@rule(*spellings("to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"))
def _convert(call: Call, input: Value, *_arguments: Any, **_keywords: Any) -> Value:
    """The result shows all that these do to a value. A change of device never comes here."""
    require(input.dtype != "i32", "it converts integers")
    return call.spec.cast(input, call.dtype)


@rule(*spellings("detach"), operator.pos)
def _identity(call: Call, input: Value) -> Value:
    """A result that needs no gradient passes none on, whatever its rule."""
    return input


def dropout(call: Call, input: Value, p: float) -> Value:
    if not p:
        return input
    require(p < 1, "it drops everything")
    call.spec.has_dropout = True
    order = input.order()
    rows = input.permute(order)
    return call.spec.let(f"dropout({call.spec.text(rows)}, {p!r})", rows.shape, input.dtype).unpermute(order)


@rule(functional.dropout)
def _dropout(call: Call, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(not inplace, "it writes to its operand")
    return dropout(call, input, p if training else 0)

"""Sizes, which are integers or polynomials in Dynamo's symbols. Nothing here leaves a guard."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy
import torch

Size: TypeAlias = Any  # an int, or an expanded sympy.Expr


def simplify(size: Size) -> Size:
    if isinstance(size, int):
        return size
    return int(size) if (size := sympy.expand(size)).is_Integer else size


def size_of(value: "int | torch.SymInt") -> Size:
    return simplify(value.node.expr) if isinstance(value, torch.SymInt) else value


def shape_of(tensor: torch.Tensor) -> list[Size]:
    return [size_of(each) for each in tensor.shape]


def product(sizes: Iterable[Size]) -> Size:
    return simplify(math.prod(sizes))


def quotient(a: Size, b: Size) -> Size | None:
    """None unless it is exact for all values of the symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    numerator, denominator = sympy.fraction(sympy.cancel(a / b))
    return (
        simplify(numerator)
        if denominator == 1
        and all(each.as_coeff_Mul()[0].is_Integer for each in sympy.Add.make_args(sympy.expand(numerator)))
        else None
    )

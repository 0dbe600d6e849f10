"""The table of ops: for each of PyTorch's functions and methods, the rule that writes it into a spec.

A rule takes a `Call` and then PyTorch's own arguments, with a `Value` for each tensor. It raises `Unsupported` for a
case that it cannot follow, and so does an argument that it lacks.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .sizes import Size, shape_of
from .spec import Spec, type_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Call:
    spec: Spec
    example: Any  # the result, as Dynamo has it
    hint: Callable[[Size], int]  # what a size was in the call that was traced
    in_fp8: bool = False  # for a linear
    used_items: Sequence[Any] = ()  # of several results

    @property
    def shape(self) -> list[Size]:
        return shape_of(self.example)

    @property
    def dtype(self) -> str:
        return type_of(self.example.dtype)

    def for_item(self, at: int) -> "Call":
        return dataclasses.replace(self, example=self.example[at])


@dataclasses.dataclass(frozen=True)
class Rule:
    write: Callable[..., Any]
    is_product: bool  # and so a linear, if one of its operands is a weight
    is_worth_a_part: bool
    gives_truth: bool  # every other op on integers or truth values stays in PyTorch
    checks_indices: bool


RULES: dict[object, Rule] = {}


def spellings(*names: str) -> list[object]:
    """Each as a method, and as a function of torch and of operator."""
    return [
        each for name in names for each in (name, getattr(torch, name, None), getattr(operator, name, None)) if each
    ]


def rule(
    *targets: object,
    is_product: bool = False,
    is_worth_a_part: bool = False,
    gives_truth: bool = False,
    checks_indices: bool = False,
) -> Callable[[_Function], _Function]:
    def add(write: _Function) -> _Function:
        RULES.update(dict.fromkeys(targets, Rule(write, is_product, is_worth_a_part, gives_truth, checks_indices)))
        return write

    return add

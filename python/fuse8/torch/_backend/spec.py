"""Writes the text of a spec."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence

import sympy
import torch

from .sizes import Size, shape_of
from .value import Value

TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
INDEX_TYPES = (torch.bool, torch.int32, torch.int64)
LONGEST_NAME = 150


class Unsupported(Exception):
    """The reason why an op stays in PyTorch."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def type_of(dtype: torch.dtype) -> str:
    require(dtype in TYPES or dtype in INDEX_TYPES, f"it computes in {dtype}")
    return TYPES.get(dtype, "i32")


def _readable(name: str) -> str:
    """Dynamo spells the path of a param as `l_self_modules_up_parameters_weight_`."""
    path = re.split(r"_(?:modules|parameters|buffers)_", re.sub(r"^l_(?:self(?=_modules|_parameters))?", "", name))
    return ".".join(filter(None, (re.sub(r"\W", "_", part, flags=re.ASCII).strip("_") for part in path)))


class Spec:
    """One layer, to which ops are added in order."""

    def __init__(self) -> None:
        self.dims: dict[sympy.Expr, str] = {}
        self.inputs: dict[str, str] = {}  # these two have the declarations, by name
        self.params: dict[str, str] = {}
        self.input_sizes: set[Size] = set()
        self.results: list[str] = []
        self.lines: list[str] = []
        self.has_dropout, self.fp8_linears = False, 0
        self._count = 0
        self._names: set[str] = set()

    def _name(self, stem: str, numbered: bool = True) -> str:
        """A dot or a number keeps it apart from the language's own words."""
        stem = re.sub(r"^(?![A-Za-z])", "v", stem[-LONGEST_NAME:])
        if numbered or "." not in stem or stem in self._names:
            self._count += 1
            stem = f"{re.sub(r'_[0-9]+$', '', stem)}_{self._count}"
        self._names.add(stem)
        return stem

    def size(self, size: Size) -> str:
        """Whatever is no polynomial, such as a rounded quotient, is a dim of its own."""
        if isinstance(size, int | sympy.Integer):
            return str(size)
        if size.is_Add:
            return f"({' + '.join(map(self.size, size.as_ordered_terms()))})"
        if size.is_Mul or (size.is_Pow and size.exp.is_Integer and size.exp > 0):
            return " * ".join(map(self.size, size.args if size.is_Mul else [size.base] * int(size.exp)))
        return self.dims.setdefault(size, f"n{len(self.dims)}")

    def sizes(self, sizes: Sequence[Size]) -> str:
        return f"[{', '.join(map(self.size, sizes))}]"

    def number(self, number: "float | Size") -> str:
        if isinstance(number, sympy.Expr):
            return f"({self.size(number)})"
        require(isinstance(number, int | float) and not math.isnan(number), f"it takes {number!r} for a number")
        return repr(float(number)) if number >= 0 else f"({float(number)!r})"

    def declare(self, name: str, shape: Sequence[Size], dtype: str, is_param: bool = False) -> Value:
        name = self._name(_readable(name), numbered=False)
        (self.params if is_param else self.inputs)[name] = f"{name}: {dtype}{self.sizes(shape)}"
        self.input_sizes.update(() if is_param else shape)
        return Value.dense(name, shape, dtype, is_param)

    def declare_tensor(self, name: str, tensor: torch.Tensor, is_param: bool) -> Value:
        shape = shape_of(tensor)
        is_param = is_param and tensor.is_floating_point() and all(isinstance(size, int) for size in shape)
        return self.declare(name, shape, type_of(tensor.dtype), is_param)

    def let(self, expression: str, shape: Sequence[Size], dtype: str) -> Value:
        """The variable is named after the op."""
        call = re.match(r"(\w+)\(", expression)
        self.lines.append(f"{(name := self._name(call[1] if call else 'v'))} = {expression}")
        return Value.dense(name, shape, dtype)

    def map(self, value: Value, call: Callable[[str], str], dtype: str | None = None) -> Value:
        """A function of each element needs no order."""
        made = self.let(call(value.variable), value.stored, dtype or value.dtype)
        return Value(made.variable, value.stored, made.dtype, value.axes)

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        made = self.map(value, lambda x: f"cast({x}, {dtype})", dtype)
        return Value(made.variable, made.stored, dtype, made.axes, value.is_weight)

    def text(self, value: Value, shape: Sequence[Size] | None = None) -> str:
        """An expression for the value's elements in row-major order, with its own shape or another."""
        expression, present = value.variable, list(value.stored)

        def reshape(wanted: Sequence[Size]) -> str:
            return expression if list(wanted) == present else f"reshape({expression}, {self.sizes(wanted)})"

        placed = [factor for factor in value.factors if factor.place]
        stored = sorted(placed, key=lambda factor: factor.place or ())
        if stored != placed:
            source, order = reshape([each.size for each in stored]), [stored.index(each) for each in placed]
            expression = f"transpose({source})" if order == [1, 0] else f"permute({source}, {order})"
            present = [each.size for each in placed]
        if placed != value.factors:
            source = reshape([each.size if each.place else 1 for each in value.factors])
            present = [each.size for each in value.factors]
            expression = f"broadcast({source}, {self.sizes(present)})"
        return reshape(value.shape if shape is None else shape)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        if view := value.reshape(shape):
            return view
        return dataclasses.replace(self.let(self.text(value, shape), shape, value.dtype), is_weight=value.is_weight)

    def add_result(self, value: Value) -> None:
        self.results.append(name := self._name("y"))
        self.lines.append(f"{name} = {self.text(value)}")

    def unseen_dims(self) -> list[sympy.Expr]:
        """Those that are no axis of any input, from which a call could take them."""
        return [dim for dim in self.dims if dim not in self.input_sizes]

    def finish(self, bound: Callable[[sympy.Expr], int]) -> str:
        inputs = ",\n    ".join(self.inputs.values())
        body = [*(f"param {each}" for each in self.params.values()), *self.lines]
        return "".join(
            [
                *(f"dim {name} <= {bound(dim)}\n" for dim, name in self.dims.items()),
                f"layer part(\n    {inputs}) -> ({', '.join(self.results)}) {{\n",
                *(f"  {line}\n" for line in body),
                "}\n",
            ]
        )

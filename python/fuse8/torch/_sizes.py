"""The sizes of a plan's tensors, as polynomials in its dims. They take PyTorch's symbolic integers too."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._library import call
from ..errors import TensorError
from ..plan import Plan


class Term(NamedTuple):
    coefficient: int
    dims: tuple[int, ...]  # by index, each as often as it is a factor


Size = tuple[Term, ...]
Shape = tuple[Size, ...]


def _read_terms(plan: Plan, tensor: int, axis: int) -> Iterator[Term]:
    coefficient, powers = ctypes.c_int64(), (ctypes.c_int32 * (len(plan.dims) or 1))()
    for term in itertools.count():
        call("f8_plan_size_term", plan._handle, tensor, axis, term, coefficient, powers)
        if not coefficient.value:
            return
        yield Term(coefficient.value, tuple(dim for dim, power in enumerate(powers) for _ in range(power)))


def read_shapes(plan: Plan) -> dict[str, Shape]:
    return {
        info.name: tuple(
            tuple(_read_terms(plan, index, axis)) if varies else (Term(size, ()),)
            for axis, (size, varies) in enumerate(zip(info.shape, info.varies, strict=True))
        )
        for index, info in enumerate(plan.tensors.values())
    }


def _evaluate(size: Size, dims: Sequence[int]) -> int:
    return sum(math.prod((dims[dim] for dim in term.dims), start=term.coefficient) for term in size)


def evaluate(shape: Shape, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(_evaluate(size, dims) for size in shape)


def _spell(size: Size, dims: Sequence[str]) -> str:
    factors = ([str(term.coefficient)] * (term.coefficient != 1) + [dims[dim] for dim in term.dims] for term in size)
    return " + ".join("*".join(each) or "1" for each in factors) or "0"


def solve(wanted: dict[str, Shape], given: Sequence[Sequence[int]], dim_names: Sequence[str]) -> tuple[int, ...]:
    """The dims at which the tensors have the given shapes. An axis gives a dim when that is its only unknown."""
    dims, unknown = [0] * len(dim_names), set(range(len(dim_names)))
    axes = [axis for pair in zip(wanted.values(), given, strict=True) for axis in zip(*pair, strict=False)]
    for _ in dim_names:
        for size, found in axes if unknown else ():
            open_terms = [[dim for dim in term.dims if dim in unknown] for term in size]
            open_dims = set(itertools.chain(*open_terms))
            if len(open_dims) == 1 and max(map(len, open_terms)) == 1:
                dim, base = open_dims.pop(), _evaluate(size, dims)
                if slope := _evaluate(size, [*dims[:dim], 1, *dims[dim + 1 :]]) - base:
                    dims[dim] = (found - base) // slope if (found - base) * slope >= 0 else 0
                    unknown.remove(dim)
    for (name, shape), found_shape in zip(wanted.items(), given, strict=True):
        if tuple(found_shape) != evaluate(shape, dims):
            used = sorted({dim for size in shape for term in size for dim in term.dims})
            where = "".join(f", {'where ' * (at == 0)}{dim_names[dim]} = {dims[dim]}" for at, dim in enumerate(used))
            needed = ", ".join(_spell(size, dim_names) for size in shape)
            raise TensorError(f"'{name}' is {list(found_shape)}, but the model needs [{needed}]{where}")
    return tuple(dims)


def grow(bound: int, size: int) -> int:
    """The bound, or the first power of two above it that holds the size. On a symbolic size this leaves a guard."""
    while size > bound:
        bound = 1 << bound.bit_length()
    return bound

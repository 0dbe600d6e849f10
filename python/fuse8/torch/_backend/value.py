"""PyTorch's views of a spec's dense tensors.

A view costs nothing until an op needs the elements in some order. So the transposes around attention cancel, and
repeated keys are never written out.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .sizes import Size, product, quotient


class Factor(NamedTuple):
    """A part of an axis. The tensor's elements lie in the order of the places; one without a place repeats them."""

    size: Size
    place: tuple[int, ...] | None


Axis = tuple[Factor, ...]  # the slowest first; an axis of size 1 has none


@dataclasses.dataclass(frozen=True)
class Value:
    variable: str
    stored: tuple[Size, ...]  # the variable's shape
    dtype: str
    axes: tuple[Axis, ...]
    is_weight: bool = False  # a param, or a view or a cast of one

    @staticmethod
    def dense(variable: str, shape: Sequence[Size], dtype: str, is_weight: bool = False) -> "Value":
        axes = tuple(() if size == 1 else (Factor(size, (at,)),) for at, size in enumerate(shape))
        return Value(variable, tuple(shape), dtype, axes, is_weight)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> list[Size]:
        return [product(factor.size for factor in axis) for axis in self.axes]

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    def with_axes(self, axes: Sequence[Axis]) -> "Value":
        return dataclasses.replace(self, axes=tuple(axes))

    def permute(self, order: Sequence[int]) -> "Value":
        return self.with_axes([self.axes[axis] for axis in order])

    def unpermute(self, order: Sequence[int]) -> "Value":
        return self.permute(sorted(range(self.rank), key=order.__getitem__))

    def with_rank(self, rank: int) -> "Value":
        return self.with_axes(((),) * (rank - self.rank) + self.axes)

    def expand(self, shape: Sequence[Size]) -> "Value":
        pairs = zip(self.with_rank(len(shape)).axes, shape, strict=True)
        return self.with_axes([axis if axis or size == 1 else (Factor(size, None),) for axis, size in pairs])

    def unexpanded(self) -> "Value":
        """With size 1 for each axis that only repeats."""
        return self.with_axes([axis if any(factor.place for factor in axis) else () for axis in self.axes])

    def reshape(self, shape: Sequence[Size]) -> "Value | None":
        """None if a factor would have to be cut where it cannot be."""
        rest, axes = self.factors, []
        for wanted in shape:
            axis = []
            while wanted != 1:
                size, place = rest.pop(0) if rest else Factor(0, None)
                if (remaining := quotient(wanted, size)) is None:
                    if not (inner := quotient(size, wanted)):
                        return None
                    rest.insert(0, Factor(inner, place and (*place, 1)))
                    size, place, remaining = wanted, place and (*place, 0), 1
                axis.append(Factor(size, place))
                wanted = remaining
            axes.append(tuple(axis))
        return None if rest else self.with_axes(axes)

    def order(self) -> list[int]:
        """Its axes as they lie in memory. Those without a place of their own stay where they are."""
        starts = {
            at: min(places) for at, axis in enumerate(self.axes) if (places := [f.place for f in axis if f.place])
        }
        ranked = iter(sorted(starts, key=starts.__getitem__))
        return [next(ranked) if at in starts else at for at in range(self.rank)]

    def order_ending_in(self, last: Sequence[int]) -> list[int]:
        return [*(axis for axis in self.order() if axis not in last), *last]

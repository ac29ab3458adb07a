"""The `axis` option. Kernels see the class axis, or several joined into one, as the last."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

from crossent.arguments.argument import Argument
from crossent.formulas.operands import Array

Axis: TypeAlias = int | tuple[int, ...] | None


class Axes(NamedTuple):
    """Which axes of an array hold its classes, and which its rows."""

    source: Argument
    """The array whose axes they are, as it was given."""
    name: str
    classes: tuple[int, ...]
    rows: tuple[int, ...]

    @classmethod
    def of(cls, source: Argument, name: str, axis: Axis, *, may_be_empty: bool = False) -> Self:
        """Check the `axis` option against the argument `source`, which is called `name`."""
        rank = len(source.shape)
        shape = source.shape
        try:
            listed = axis if isinstance(axis, tuple | list) else (axis,)
            chosen = range(rank) if axis is None else [operator.index(one) for one in listed]  # type: ignore[arg-type]
        except TypeError:
            raise ValueError(f"axis must be an integer, a tuple or None; got {axis!r}") from None
        for one in chosen:
            if not -rank <= one < rank:
                raise ValueError(f"{name} of shape {shape} has no class axis {one}")
            if not may_be_empty and shape[one] == 0:
                raise ValueError(f"{name} of shape {shape} has no classes on axis {one}")
        classes = tuple(sorted({one % rank for one in chosen}))
        if len(classes) < len(chosen):
            raise ValueError(f"axis={axis} names an axis twice")
        return cls(source, name, classes, tuple(k for k in range(rank) if k not in classes))

    @property
    def class_count(self) -> int | None:
        """The number of classes, if it is known."""
        sizes = [self.source.shape[axis] for axis in self.classes]
        return None if any(size is None for size in sizes) else math.prod(sizes)

    @property
    def row_shape(self) -> tuple[int | None, ...]:
        return tuple(self.source.shape[axis] for axis in self.rows)

    @property
    def is_last(self) -> bool:
        """Whether the classes are already one axis, the last."""
        return self.classes == (len(self.rows),)

    def per_row(self, name: str, argument: Argument) -> Argument:
        """Check that an argument has one value for each row."""
        return argument.with_sizes_of(name, self.source, self.name, self.rows)

    def classes_last(self, argument: Argument) -> Argument:
        """Move the classes of an array that has the source's shape to one last axis."""
        if self.is_last:
            return argument
        arrays = argument.arrays
        order = (*self.rows, *self.classes)
        rows = len(self.rows)

        def move(array: Array) -> Array:
            moved = arrays.xp.permute_dims(array, order)
            if len(self.classes) == 1:
                return moved
            sizes = arrays.shape(moved)
            return arrays.xp.reshape(moved, (*sizes[:rows], math.prod(sizes[rows:])))

        return argument.map(move, shape=(*self.row_shape, self.class_count))

    def restore(self, values: Sequence[Array], full: Array) -> Array:
        """Undo `classes_last` for a result."""
        if self.is_last:
            return full
        arrays = self.source.arrays
        order = (*self.rows, *self.classes)
        if len(self.classes) != 1:
            sizes = arrays.shape(self.source.get(values))
            full = arrays.xp.reshape(full, tuple(sizes[axis] for axis in order))
        return arrays.xp.permute_dims(full, tuple(map(order.index, range(len(order)))))

    def keep_dims(self, values: Sequence[Array], per_row: Array) -> Array:
        """Give a per-row result its class axes back, with size 1, as `keepdims` asks."""
        for axis in self.classes:
            per_row = self.source.arrays.xp.expand_dims(per_row, axis=axis)
        return per_row

"""Cuts an array of any shape into rows for an element-wise loss, as kernels work on rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from crossent.arguments.argument import Argument, Shape
from crossent.formulas.operands import Array, Kind

_LONG_ROW = 512
"""From this length on, a kernel's cost for each row is small beside that of the row's elements."""
_FEW_ROWS = 256
"""Up to this many rows cost a kernel less time than a reshape and its autograd node would."""


class ElementRows(NamedTuple):
    """The axes of `source` from `split` on are joined into one, the kernels' class axis."""

    source: Argument
    split: int

    @classmethod
    def of(cls, source: Argument, factors: dict[str, Argument]) -> Self:
        """Choose where to split, for some weights, `factors`, that broadcast to the source.

        It joins axes until rows are long, or until a factor would have to be expanded.
        """
        shape = source.shape
        rank = len(source.shape)
        patterns = [_broadcast_axes(name, factor.shape, shape) for name, factor in factors.items()]
        split = max(rank - 1, 0)
        is_small = all(type(size) is int for size in shape) and math.prod(shape[:-1]) <= _FEW_ROWS
        while split and not is_small and all(type(size) is int for size in shape[split:]):
            # A factor must be broadcast along all the joined axes, or along none of them.
            joined = [pattern[split - 1 :] for pattern in patterns]
            broadcast_alike = not any(True in axes and False in axes for axes in joined)
            if math.prod(shape[split:]) >= _LONG_ROW or not broadcast_alike:
                break
            split -= 1
        # Kernels need a class, so an empty array gets no rows of one.
        return cls(source, rank if 0 in shape[split:] else split)

    @property
    def has_short_rows(self) -> bool:
        """Whether the rows are so short that more axes would be joined in a larger array."""
        sizes = self.source.shape[self.split :]
        return all(type(size) is int for size in sizes) and math.prod(sizes) < _LONG_ROW

    def rows(self, argument: Argument) -> Argument:
        """An array of the source's shape, as rows. It is a view unless its strides forbid that."""
        shape, split, arrays = self.source.shape, self.split, argument.arrays
        if split == len(shape) - 1:
            return argument

        def join(array: Array) -> Array:
            sizes = arrays.shape(array)
            return arrays.xp.reshape(array, (*sizes[:split], math.prod(sizes[split:])))

        classes = None if any(size is None for size in shape[split:]) else math.prod(shape[split:])
        return argument.map(join, shape=(*shape[:split], classes))

    def restore(self, values: Sequence[Array], full: Array) -> Array:
        """Undo `rows` for a result."""
        source = self.source
        if self.split == len(source.shape) - 1:
            return full
        return source.arrays.xp.reshape(full, tuple(source.arrays.shape(source.get(values))))

    def factor(self, name: str, factor: Argument) -> tuple[Kind, Argument]:
        """Reshape an array that broadcasts to the source into the smallest kind of operand."""
        source, split, arrays = self.source, self.split, factor.arrays
        is_broadcast = _broadcast_axes(name, factor.shape, source.shape)
        xp = arrays.xp
        rank = len(is_broadcast)
        is_known = None not in factor.shape

        def padded(array: Array) -> tuple[Any, ...]:
            return (1,) * (rank - len(factor.shape)) + tuple(arrays.shape(array))

        def per_row(array: Array, like: Array) -> Array:
            array = xp.reshape(array, padded(array)[:split])
            return xp.broadcast_to(array, tuple(arrays.shape(like))[:split])

        def expanded(array: Array, like: Array) -> Array:
            return xp.broadcast_to(array, tuple(arrays.shape(like)))

        if is_known and True not in is_broadcast and len(factor.shape) == rank:
            return Kind.FULL, self.rows(factor.with_shape_of(name, source, "logits"))
        if is_known and False not in is_broadcast[split:]:
            return Kind.PER_ROW, factor.map(per_row, source, shape=source.shape[:split])
        if is_known and False not in is_broadcast[:split] and None not in source.shape[split:]:
            factor = factor.as_float(name)
            if len(factor.shape) != 1:
                factor = factor.map(lambda array: xp.reshape(array, (-1,)))
            return Kind.PER_CLASS, factor
        return Kind.FULL, self.rows(factor.map(expanded, source, shape=source.shape))


def _broadcast_axes(name: str, shape: Shape, target: Shape) -> list[bool | None]:
    """For each axis of `target`, whether `shape` is broadcast along it; None if its size is 1."""
    sizes = (1,) * (len(target) - len(shape)) + shape
    pairs = list(zip(sizes, target, strict=False))
    known = [pair for pair in pairs if None not in pair]
    if len(sizes) > len(target) or any(size not in (1, whole) for size, whole in known):
        raise ValueError(
            f"shape mismatch: {name} has shape {shape}, "
            f"which does not broadcast to the logits' shape {target}"
        )
    return [None if whole == 1 else bool(size == 1) for size, whole in pairs]

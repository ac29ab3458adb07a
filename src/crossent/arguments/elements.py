"""Arrays whose elements are all alike, cut into rows of a length that suits the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from crossent.arguments.argument import Argument, Shape
from crossent.formulas.operands import Array, Kind

_LONG_ROW = 512
"""A kernel's cost for each row is small beside that of so many elements."""
_FEW_ROWS = 256
"""So few take a kernel less time than a reshape, with its node for autograd, would."""


class Elements(NamedTuple):
    """The axes of `source` from `split` on are joined into one, the kernels' class axis."""

    source: Argument
    split: int

    @classmethod
    def of(cls, source: Argument, factors: dict[str, Argument]) -> Self:
        """Join axes until rows are long, or until a factor would have to be expanded."""
        shape, rank = source.shape, len(source.shape)
        spreads = [_spread(name, factor.shape, shape) for name, factor in factors.items()]
        split = max(rank - 1, 0)
        is_small = all(type(size) is int for size in shape) and math.prod(shape[:-1]) <= _FEW_ROWS
        while split and not is_small and all(type(size) is int for size in shape[split:]):
            is_even = all(len(set(spread[split - 1 :]) - {None}) < 2 for spread in spreads)
            if math.prod(shape[split:]) >= _LONG_ROW or not is_even:
                break
            split -= 1
        # Kernels need a class, so an empty array gets no rows of one.
        return cls(source, rank if 0 in shape[split:] else split)

    @property
    def has_short_rows(self) -> bool:
        """Whether more of them would have been joined."""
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
        return argument.then(join, shape=(*shape[:split], classes))

    def restore(self, values: Sequence[Array], full: Array) -> Array:
        """Undo `rows` for a result."""
        source = self.source
        if self.split == len(source.shape) - 1:
            return full
        return source.arrays.xp.reshape(full, tuple(source.arrays.shape(source.get(values))))

    def factor(self, name: str, factor: Argument) -> tuple[Kind, Argument]:
        """An array that broadcasts to the source, as the smallest kind of operand that it fits."""
        source, split, arrays = self.source, self.split, factor.arrays
        spread, xp = _spread(name, factor.shape, source.shape), arrays.xp
        rank, is_known = len(spread), None not in factor.shape

        def padded(array: Array) -> tuple[Any, ...]:
            return (1,) * (rank - len(factor.shape)) + tuple(arrays.shape(array))

        def a_row(array: Array, like: Array) -> Array:
            array = xp.reshape(array, padded(array)[:split])
            return xp.broadcast_to(array, tuple(arrays.shape(like))[:split])

        def everywhere(array: Array, like: Array) -> Array:
            return xp.broadcast_to(array, tuple(arrays.shape(like)))

        if is_known and True not in spread and len(factor.shape) == rank:
            return Kind.FULL, self.rows(factor.shaped_like(name, source, "logits"))
        if is_known and False not in spread[split:]:
            return Kind.PER_ROW, factor.then(a_row, source, shape=source.shape[:split])
        if is_known and False not in spread[:split] and None not in source.shape[split:]:
            factor = factor.real(name)
            is_flat = len(factor.shape) == 1
            return Kind.PER_CLASS, factor if is_flat else factor.then(
                lambda x: xp.reshape(x, (-1,))
            )
        return Kind.FULL, self.rows(factor.then(everywhere, source, shape=source.shape))


def _spread(name: str, shape: Shape, target: Shape) -> list[bool | None]:
    """For each axis of `target`, whether one value stands for all of it; None if its size is 1."""
    sizes = (1,) * (len(target) - len(shape)) + shape
    pairs = list(zip(sizes, target, strict=False))
    if len(sizes) > len(target) or any(
        None not in pair and pair[0] not in (1, pair[1]) for pair in pairs
    ):
        raise ValueError(
            f"shape mismatch: {name} has shape {shape}, "
            f"which does not broadcast to the logits' shape {target}"
        )
    return [None if whole == 1 else bool(size == 1) for size, whole in pairs]

"""The portable back end, tuned to XLA on a CPU. On a GPU its plain form is quicker."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from crossent.arrays import primary_inputs
from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.tile import Point
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.kernels import portable
from crossent.kernels.stages import Results

_FEW_CLASSES = 16
"""Up to this, XLA unrolls a compensated sum, while its own pays dearly for each row."""
_FEW_VALUES = 4096
"""Below this, XLA's own sum adds 32 terms in order, which can cost as many ulp."""
_LONGEST_ROW = 1 << 17
"""Beyond this many bytes a row, XLA's fused sums can be four times as slow as stored terms."""
_Sums = list[tuple[Array, Array]]
"""Some sums, each with the error that rounding has left in it."""


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """A `Run` for values alone."""
    return portable.run(ARRAYS, wanted, inputs, _tile_type_for(primary_inputs(inputs)[0]))


def _tile_type_for(primary: Array) -> type[portable.ArrayTile]:
    classes = primary.shape[-1]
    if not isinstance(classes, int):  # An export's sizes may be symbols.
        return portable.ValueOnlyTile
    if classes <= _FEW_CLASSES or (isinstance(primary.size, int) and primary.size < _FEW_VALUES):
        return _Compensated
    is_long = classes * ARRAYS.working_type(primary).dtype.itemsize > _LONGEST_ROW
    return portable.ValueOnlyTile if is_long else portable.XlaTile


class _Compensated(portable.ValueOnlyTile):
    """One reduction makes all of a sweep's sums, and gathers their rounding errors."""

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> list[Array]:
        wide = [
            jnp.broadcast_to(term.astype(self.wide), self.primary.shape) for term in terms(self)
        ]
        zero = jnp.zeros((), self.wide)
        pairs = [(term, jnp.zeros_like(term)) for term in wide]
        starts = [(zero, zero)] * len(wide)
        sums: _Sums = jax.lax.reduce(pairs, starts, _add, [self.primary.ndim - 1])
        # The error of an infinite sum is NaN.
        return [jnp.where(lost == lost, total + lost, total)[..., None] for total, lost in sums]


def _add(left: _Sums, right: _Sums) -> _Sums:
    return [
        (a + b, a_lost + b_lost + portable.rounding_error(a, -b, a + b))
        for (a, a_lost), (b, b_lost) in zip(left, right, strict=True)
    ]

"""The portable back end, tuned to XLA on a CPU. On a GPU its plain form is quicker."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from crossent.arrays import leaders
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
"""In bytes. Beyond it, XLA's fused sums on a CPU can be four times as slow as stored terms."""
_Sums = list[tuple[Array, Array]]
"""Each with what rounding has taken from it."""


def run(wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """A `Run` for values alone."""
    return portable.run(ARRAYS, wanted, inputs, _kind_for(leaders(inputs)[0]))


def _kind_for(lead: Array) -> type[portable.WholeArray]:
    classes = lead.shape[-1]
    if not isinstance(classes, int):  # An export's sizes may be symbols.
        return portable.ForValues
    if classes <= _FEW_CLASSES or (isinstance(lead.size, int) and lead.size < _FEW_VALUES):
        return _Compensated
    is_long = classes * ARRAYS.working_type(lead).dtype.itemsize > _LONGEST_ROW
    return portable.ForValues if is_long else portable.UnderXla


class _Compensated(portable.ForValues):
    """One reduction makes all of a sweep's sums, and gathers their rounding errors."""

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> list[Array]:
        wide = [jnp.broadcast_to(term.astype(self.wide), self.lead.shape) for term in terms(self)]
        zero = jnp.zeros((), self.wide)
        pairs, starts = [(term, jnp.zeros_like(term)) for term in wide], [(zero, zero)] * len(wide)
        sums: _Sums = jax.lax.reduce(pairs, starts, _add, [self.lead.ndim - 1])
        # The error of an infinite sum is NaN.
        return [jnp.where(lost == lost, total + lost, total)[..., None] for total, lost in sums]


def _add(left: _Sums, right: _Sums) -> _Sums:
    return [
        (a + b, a_lost + b_lost + portable.rounding_error(a, -b, a + b))
        for (a, a_lost), (b, b_lost) in zip(left, right, strict=True)
    ]

"""The portable back end: the formulas run directly on whole arrays, through the array API."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from crossent.arrays import Arrays, is_number, leaders
from crossent.formulas.arithmetic import split_ratio
from crossent.formulas.operands import LABELS, Array, Holds, Kind, Operand, Total, Values
from crossent.formulas.program import Program
from crossent.formulas.rows import COUNTED, counted
from crossent.formulas.scopes import BY_CLASS, Row
from crossent.formulas.statistics import merge
from crossent.formulas.tile import Block, Point, Selectless, Summary
from crossent.kernels.derivatives import with_idle_rows
from crossent.kernels.stages import Results, run_in_stages

_FAR = 1e30
"""A logit so far below the peak is a mask, whatever the scale."""
_REACH = 87.0
"""Within this of 0, an exponential is a normal float32 number."""


def run(
    arrays: Arrays,
    wanted: tuple[Operand, ...],
    inputs: Values,
    kind: "type[WholeArray] | None" = None,
) -> Results:
    """For values alone: differentiating this would carry NaN out of rows that are not counted."""
    run_rows = partial(_run_rows, kind or ForValues, arrays)
    return run_in_stages(run_rows, partial(reduce, arrays), wanted, inputs)


def run_smooth(arrays: Arrays, wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """As `run`, and smooth where the mathematics is, so that a framework may differentiate it."""

    def run_on_constants(wanted: tuple[Operand, ...], given: Values) -> Results:
        stopped = {o: v if is_number(v) else arrays.stop_gradient(v) for o, v in given.items()}
        return run(arrays, wanted, stopped)

    inputs = with_idle_rows(arrays, run_on_constants, wanted, inputs)
    counts = counted(Row(WholeArray(arrays, inputs), frozenset(inputs)))
    if counts is not None:
        cleared = {o: _cleared(arrays, o, value, counts) for o, value in inputs.items()}
        inputs = cleared | {COUNTED: counts[..., 0]}
    return run(arrays, wanted, inputs, WholeArray)


def _cleared(arrays: Arrays, operand: Operand, value: Array, counts: Array) -> Array:
    """With zeros in the rows that are not counted."""
    if operand.kind is Kind.FULL:
        return arrays.xp.where(counts, value, arrays.xp.zeros_like(value))
    if operand.kind is not Kind.PER_ROW or is_number(value):
        return value
    return arrays.xp.where(counts[..., 0], value, arrays.xp.zeros_like(value))


def _run_rows(
    kind: "type[WholeArray]", arrays: Arrays, program: Program, inputs: Values
) -> Results:
    is_wide = any(statistic.holds is Holds.WIDE for statistic in program.statistics)
    tile = kind(arrays, inputs, is_wide=is_wide)
    row = Row(tile, program.given)
    found = {result: value[..., 0] for result, value in program.measure(row).items()}
    for result, value in program.fill(row, tile).items():
        found[result] = arrays.xp.astype(value, arrays.result_type(result, inputs), copy=False)
    return found


def reduce(
    arrays: Arrays, terms: Mapping[Total, Array], scalars: tuple[Operand, ...], inputs: Values
) -> Results:
    totals: Results = {total: arrays.total(values) for total, values in terms.items()}
    known = {**inputs, **totals}
    row = Row(WholeArray(arrays, known), frozenset(known))
    return totals | {scalar: row[scalar] for scalar in scalars}


def merge_parts(arrays: Arrays, inputs: Values, parts: Sequence[Values]) -> Results:
    """The statistics of whole rows, from those of their parts in order."""
    # Statistics have no class axis here, and so the scales must not get one.
    tile = WholeArray(arrays, inputs)
    tile.given.update({o: value for o, value in inputs.items() if o.kind is Kind.PER_ROW})
    row, merged = Row(tile, frozenset(inputs)), dict(parts[0])
    for part in parts[1:]:
        merged = merge(row, merged, part)
    return merged


def rounding_error(left: Array, right: Array, difference: Array) -> Array:
    """Exactly what `difference`, which is `left - right`, lacks. The method is Knuth's."""
    kept = difference + right
    return (left - kept) - (right + (difference - kept))


class _Given(dict[Operand, Array]):
    """Converts an input when a formula first asks for it."""

    def __init__(self, convert: Callable[[Operand], Array]) -> None:
        self.convert = convert

    def __missing__(self, operand: Operand) -> Array:
        return self.setdefault(operand, self.convert(operand))


class WholeArray:
    """A tile that is its own one block and point. Per-row values keep the class axis."""

    merges_with_own_exp = False

    def __init__(self, arrays: Arrays, inputs: Values, *, is_wide: bool = False) -> None:
        self.arrays, self.xp, self.inputs = arrays, arrays.xp, inputs
        self.lead = leaders(inputs)[0]
        self.dtype = arrays.working_type(*leaders(inputs))
        self.wide = arrays.widest_type(self.lead) if is_wide else self.dtype
        self.given = _Given(self._convert)

    def _convert(self, operand: Operand) -> Array:
        arrays, value = self.arrays, self.inputs[operand]
        if is_number(value):
            return arrays.number(value, self.lead) if operand.holds is Holds.WIDE else value
        if operand is LABELS:
            value = arrays.labels(value)
        elif operand.holds in (Holds.REAL, Holds.WIDE):
            dtype = self.dtype if operand.holds is Holds.REAL else arrays.widest_type(self.lead)
            value = self.xp.astype(value, dtype, copy=False)
        if operand.kind is Kind.PER_CLASS:
            return self._along_classes(value)
        has_rows = operand.kind is Kind.PER_ROW or (
            operand.kind is Kind.SCALAR and len(value.shape)
        )
        return value[..., None] if has_rows else value

    def _along_classes(self, values: Array) -> Array:
        return values[(None,) * (len(self.lead.shape) - 1)]

    @property
    def classes(self) -> Array:
        return self.arrays.shape(self.lead)[-1]

    @cached_property
    def _ones(self) -> Array:
        return self.xp.ones_like(self.lead[..., :1], dtype=self.dtype)

    def ones(self) -> Array:
        return self._ones

    def __getitem__(self, operand: Operand) -> Array:
        assert operand.kind in BY_CLASS
        return self.given[operand]

    def is_class(self, index: Array) -> Array:
        return self._along_classes(self.arrays.class_indices(self.lead)) == index

    def if_in_row(self, term: Array) -> Array:
        return term

    def fold(self, summarise: Callable[[Block], Summary], merge: Any) -> Summary:
        return summarise(self)

    def max(self, operand: Operand) -> Array:
        return self.xp.max(self[operand], axis=-1, keepdims=True)

    def first(self, test: Callable[[Point], Array]) -> Array:
        return self.xp.argmax(self.xp.astype(test(self), self.xp.uint8), axis=-1, keepdims=True)

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> list[Array]:
        xp = self.xp
        wide = [xp.astype(term, self.wide, copy=False) for term in terms(self)]
        return [xp.sum(term, axis=-1, keepdims=True) for term in wide]

    def pick(self, operand: Operand, index: Array) -> Array:
        xp, inside = self.xp, (index >= 0) & (index < self.classes)
        index = xp.where(inside, index, 0)
        if operand.kind is Kind.PER_CLASS:
            picked = self.arrays.take(xp.reshape(self[operand], (-1,)), index)
        else:
            picked = self.arrays.pick(self[operand], index)
        return xp.where(inside, picked, operand.masked)

    def exp(self, values: Array, top: Array, scale: Array | None) -> Array:
        xp = self.xp
        gap = values - top
        finite = xp.abs(gap) < _FAR
        # It is tiny, so exp(error) is 1 + error.
        error = self.arrays.stop_gradient(xp.where(finite, rounding_error(values, top, gap), 0.0))
        if scale is not None:
            # -inf * scale would have a NaN derivative.
            gap, error = xp.where(finite, xp.where(finite, gap, 0.0) * scale, gap), error * scale
        return xp.exp(gap) * (1.0 + error)

    def log1p_to_one(self, values: Array) -> Array:
        return self.xp.log1p(values)

    def split_ratio(self, p: Array, q: Array, unused: Array) -> tuple[Array, Array]:
        return split_ratio(self.xp, p, q, unused)

    def count_term(self, chosen: Array, ones: Array) -> Array:
        return self.xp.where(chosen, ones, 0.0)


class ForValues(WholeArray):
    """With the short cuts that have no derivatives, or ones that overflow."""

    def exp(self, values: Array, top: Array, scale: Array | None) -> Array:
        if values is top:
            return self._ones
        if scale is not None:
            return super().exp(values, top, scale)
        origin, lift = self._origin_and_lift(top)
        # No factor: an optimiser might multiply it by later ones first, and underflow.
        return self.xp.exp(values - origin) / lift

    def _origin_and_lift(self, top: Array) -> tuple[Array, Array]:
        """What to subtract in place of `top`, and the exponential that `top` then has.

        A value within reach of `top` ends up no further from 0 than it was, or within 1 of it.
        So it loses no bits that matter.
        """
        xp = self.xp
        origin = xp.where(top > _REACH, top - _REACH, xp.where(top < 0.0, xp.floor(top), 0.0))
        origin = xp.where(top > 3.0 * _REACH, top, origin)
        return origin, xp.exp(top - origin)

    def count_term(self, chosen: Array, ones: Array) -> Array:
        return chosen


class UnderXla(ForValues, Selectless):
    """On a CPU, XLA stores a sum's terms unless they are arithmetic that nothing else shares."""

    def rest_terms(self, values: Array, top: Array) -> tuple[Array, Array]:
        xp, (origin, lift) = self.xp, self._origin_and_lift(top)

        def off_peak(weight: Array, tag: float) -> Array:
            """`weight`, which is at most 1, but 0 at the peak."""
            return xp.minimum(xp.ceil(xp.abs(values - self._apart(top, tag))), weight)

        others = xp.exp(values - self._apart(origin)) * off_peak(self._apart(1.0 / lift), 2.0)
        one = xp.where(top == top, self._ones, 0.0)
        return others, one - off_peak(one, 3.0)

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> list[Array]:
        return [self._apart(total) for total in super().sum(terms)]

    def _apart(self, value: Array, tag: float = float("nan")) -> Array:
        """`value`, behind a selection. XLA neither fuses across it nor merges unlike tags."""
        return self.xp.where(value == value, value, tag)

"""The portable back end: the formulas run directly on whole arrays, through the array API."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from crossent.arrays import Arrays, is_number, primary_inputs
from crossent.formulas.arithmetic import split_ratio
from crossent.formulas.operands import LABELS, Array, Kind, Operand, Total, Values, ValueType
from crossent.formulas.program import Program
from crossent.formulas.rows import COUNTED, counted
from crossent.formulas.scopes import BY_CLASS, Row
from crossent.formulas.statistics import merge
from crossent.formulas.tile import ArithmeticOnlyTile, Block, Point, Summary
from crossent.kernels.derivatives import with_zero_weight_rows
from crossent.kernels.stages import Results, run_in_stages

_MASK_GAP = 1e30
"""A logit this far below the peak is a mask, whatever the scale."""
_EXP_RANGE = 87.0
"""Within this of 0, an exponential is a normal float32 number."""


def run(
    arrays: Arrays,
    wanted: tuple[Operand, ...],
    inputs: Values,
    tile_type: "type[ArrayTile] | None" = None,
) -> Results:
    """Compute values alone. Differentiating this would carry NaN out of rows that do not count."""
    run_rows = partial(_run_rows, tile_type or ValueOnlyTile, arrays)
    return run_in_stages(run_rows, partial(reduce, arrays), wanted, inputs)


def run_smooth(arrays: Arrays, wanted: tuple[Operand, ...], inputs: Values) -> Results:
    """As `run`, and smooth where the mathematics is, so that a framework may differentiate it."""

    def run_on_constants(wanted: tuple[Operand, ...], given: Values) -> Results:
        stopped = {o: v if is_number(v) else arrays.stop_gradient(v) for o, v in given.items()}
        return run(arrays, wanted, stopped)

    inputs = with_zero_weight_rows(arrays, run_on_constants, wanted, inputs)
    counts = counted(Row(ArrayTile(arrays, inputs), frozenset(inputs)))
    if counts is not None:
        cleared = {o: _zero_uncounted_rows(arrays, o, value, counts) for o, value in inputs.items()}
        inputs = cleared | {COUNTED: counts[..., 0]}
    return run(arrays, wanted, inputs, ArrayTile)


def _zero_uncounted_rows(arrays: Arrays, operand: Operand, value: Array, counts: Array) -> Array:
    """With zeros in the rows that are not counted."""
    if operand.kind is Kind.FULL:
        return arrays.xp.where(counts, value, arrays.xp.zeros_like(value))
    if operand.kind is not Kind.PER_ROW or is_number(value):
        return value
    return arrays.xp.where(counts[..., 0], value, arrays.xp.zeros_like(value))


def _run_rows(
    tile_type: "type[ArrayTile]", arrays: Arrays, program: Program, inputs: Values
) -> Results:
    is_wide = any(statistic.value_type is ValueType.WIDE for statistic in program.statistics)
    tile = tile_type(arrays, inputs, is_wide=is_wide)
    row = Row(tile, program.given)
    found = {result: value[..., 0] for result, value in program.per_row_results(row).items()}
    for result, value in program.per_class_results(row, tile).items():
        found[result] = arrays.xp.astype(value, arrays.result_type(result, inputs), copy=False)
    return found


def reduce(
    arrays: Arrays, terms: Mapping[Total, Array], scalars: tuple[Operand, ...], inputs: Values
) -> Results:
    """A `Reduce`, once it is given its `arrays`."""
    totals: Results = {total: arrays.total(values) for total, values in terms.items()}
    known = {**inputs, **totals}
    row = Row(ArrayTile(arrays, known), frozenset(known))
    return totals | {scalar: row[scalar] for scalar in scalars}


def merge_parts(arrays: Arrays, inputs: Values, parts: Sequence[Values]) -> Results:
    """The statistics of whole rows, from those of their parts in order."""
    # Statistics have no class axis here, and so the scales must not get one.
    tile = ArrayTile(arrays, inputs)
    tile.given.update({o: value for o, value in inputs.items() if o.kind is Kind.PER_ROW})
    row = Row(tile, frozenset(inputs))
    merged = dict(parts[0])
    for part in parts[1:]:
        merged = merge(row, merged, part)
    return merged


def rounding_error(left: Array, right: Array, difference: Array) -> Array:
    """Exactly what `difference`, which is `left - right`, lacks. The method is Knuth's."""
    kept = difference + right
    return (left - kept) - (right + (difference - kept))


class _ConvertedInputs(dict[Operand, Array]):
    """Converts an input when a formula first asks for it."""

    def __init__(self, convert: Callable[[Operand], Array]) -> None:
        self.convert = convert

    def __missing__(self, operand: Operand) -> Array:
        return self.setdefault(operand, self.convert(operand))


class ArrayTile:
    """The whole array as a `Tile`, which is also its own one `Block` and `Point`.

    Per-row values keep the class axis, with size 1, so that they broadcast.
    """

    merges_with_own_exp = False

    def __init__(self, arrays: Arrays, inputs: Values, *, is_wide: bool = False) -> None:
        self.arrays, self.xp, self.inputs = arrays, arrays.xp, inputs
        self.primary = primary_inputs(inputs)[0]
        self.dtype = arrays.working_type(*primary_inputs(inputs))
        self.wide = arrays.widest_type(self.primary) if is_wide else self.dtype
        self.given = _ConvertedInputs(self._convert)

    def _convert(self, operand: Operand) -> Array:
        arrays, value = self.arrays, self.inputs[operand]
        if is_number(value):
            return (
                arrays.number(value, self.primary)
                if operand.value_type is ValueType.WIDE
                else value
            )
        if operand is LABELS:
            value = arrays.labels(value)
        elif operand.value_type in (ValueType.REAL, ValueType.WIDE):
            dtype = (
                self.dtype
                if operand.value_type is ValueType.REAL
                else arrays.widest_type(self.primary)
            )
            value = self.xp.astype(value, dtype, copy=False)
        if operand.kind is Kind.PER_CLASS:
            return self._along_classes(value)
        has_rows = operand.kind is Kind.PER_ROW or (
            operand.kind is Kind.SCALAR and len(value.shape)
        )
        return value[..., None] if has_rows else value

    def _along_classes(self, values: Array) -> Array:
        return values[(None,) * (len(self.primary.shape) - 1)]

    @property
    def classes(self) -> Array:
        return self.arrays.shape(self.primary)[-1]

    @cached_property
    def _ones(self) -> Array:
        return self.xp.ones_like(self.primary[..., :1], dtype=self.dtype)

    def ones(self) -> Array:
        return self._ones

    def __getitem__(self, operand: Operand) -> Array:
        assert operand.kind in BY_CLASS
        return self.given[operand]

    def is_class(self, index: Array) -> Array:
        return self._along_classes(self.arrays.class_indices(self.primary)) == index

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
        xp = self.xp
        inside = (index >= 0) & (index < self.classes)
        index = xp.where(inside, index, 0)
        if operand.kind is Kind.PER_CLASS:
            picked = self.arrays.take(xp.reshape(self[operand], (-1,)), index)
        else:
            picked = self.arrays.pick(self[operand], index)
        return xp.where(inside, picked, operand.masked)

    def offset_exp(self, values: Array, peak: Array, scale: Array | None) -> Array:
        xp = self.xp
        gap = values - peak
        finite = xp.abs(gap) < _MASK_GAP
        # The difference was rounded. Its error is tiny, so exp(error) is 1 + error.
        error = self.arrays.stop_gradient(xp.where(finite, rounding_error(values, peak, gap), 0.0))
        if scale is not None:
            # -inf * scale would have a NaN derivative.
            gap = xp.where(finite, xp.where(finite, gap, 0.0) * scale, gap)
            error = error * scale
        return xp.exp(gap) * (1.0 + error)

    def log1p_to_one(self, values: Array) -> Array:
        return self.xp.log1p(values)

    def split_ratio(self, p: Array, q: Array, unused: Array) -> tuple[Array, Array]:
        return split_ratio(self.xp, p, q, unused)

    def count_term(self, chosen: Array, ones: Array) -> Array:
        return self.xp.where(chosen, ones, 0.0)


class ValueOnlyTile(ArrayTile):
    """A tile that is never differentiated, and so may take short cuts that have no derivatives."""

    def offset_exp(self, values: Array, peak: Array, scale: Array | None) -> Array:
        if values is peak:
            return self._ones
        if scale is not None:
            return super().offset_exp(values, peak, scale)
        origin, peak_exp = self._origin_and_peak_exp(peak)
        # The offset is divided out here, as an optimiser might reorder later factors and underflow.
        return self.xp.exp(values - origin) / peak_exp

    def _origin_and_peak_exp(self, peak: Array) -> tuple[Array, Array]:
        """What to subtract in place of `peak`, and the exponential that `peak` then has.

        A value within reach of `peak` ends up no further from 0 than it was, or within 1 of it.
        So it loses no bits that matter.
        """
        xp = self.xp
        origin = xp.where(
            peak > _EXP_RANGE, peak - _EXP_RANGE, xp.where(peak < 0.0, xp.floor(peak), 0.0)
        )
        origin = xp.where(peak > 3.0 * _EXP_RANGE, peak, origin)
        return origin, xp.exp(peak - origin)

    def count_term(self, chosen: Array, ones: Array) -> Array:
        return chosen


class XlaTile(ValueOnlyTile, ArithmeticOnlyTile):
    """A tile for XLA on a CPU, which stores a sum's terms unless they are unshared arithmetic."""

    def rest_terms(self, values: Array, peak: Array) -> tuple[Array, Array]:
        xp = self.xp
        origin, peak_exp = self._origin_and_peak_exp(peak)

        def off_peak(weight: Array, tag: float) -> Array:
            """`weight`, which is at most 1, but 0 at the peak."""
            return xp.minimum(xp.ceil(xp.abs(values - self._fusion_barrier(peak, tag))), weight)

        others = xp.exp(values - self._fusion_barrier(origin)) * off_peak(
            self._fusion_barrier(1.0 / peak_exp), 2.0
        )
        one = xp.where(peak == peak, self._ones, 0.0)
        return others, one - off_peak(one, 3.0)

    def sum(self, terms: Callable[[Point], Sequence[Array]]) -> list[Array]:
        return [self._fusion_barrier(total) for total in super().sum(terms)]

    def _fusion_barrier(self, value: Array, tag: float = float("nan")) -> Array:
        """`value`, behind a selection that XLA does not fuse across.

        Different tags are not merged.
        """
        return self.xp.where(value == value, value, tag)

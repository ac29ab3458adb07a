"""The readers of the functions of probabilities."""

from collections.abc import Sequence

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes, Axis
from crossent.arguments.divergences import read_beta
from crossent.arguments.faults import FOR_LOGITS, check_distributions, check_probabilities
from crossent.arguments.logits import per_row_recipe
from crossent.arguments.options import read_base
from crossent.arguments.recipe import Check, Recipe
from crossent.arrays import Host
from crossent.formulas.distributions import (
    CROSS_ENTROPY_OF_PROBABILITIES,
    DIVERGENCE_OF_PROBABILITIES,
    ENTROPY_OF_PROBABILITIES,
    JENSEN_SHANNON_OF_PROBABILITIES,
    NOT_A_DISTRIBUTION,
    P_DISTRIBUTION,
    Q_DISTRIBUTION,
    Distribution,
)
from crossent.formulas.faults import fault
from crossent.formulas.information import BITS, INFORMATION, NOT_A_PROBABILITY, PROBABILITIES
from crossent.formulas.operands import Array, Measure, Operand

Options = tuple[Axis, bool, float, bool]
"""`axis`, `keepdims`, `base` and `normalize`."""


def information(p: Argument, base: float) -> Recipe:
    p = p.as_float("p")
    unit = read_base(base)
    rows, finish = p, None
    if not p.shape or p.shape[-1] == 0:  # Kernels need a class.
        rows = p.map(lambda array: array[..., None])
        finish = lambda values, found: found[..., 0]  # noqa: E731
    check = Check(
        fault(NOT_A_PROBABILITY),
        lambda values, _: check_probabilities(p.on_host(values)),
        waits=True,
    )
    if isinstance(base, int | float) and base == 2:
        return Recipe({PROBABILITIES: rows}, (BITS,), finish, check)
    return Recipe({PROBABILITIES: rows, **unit}, (INFORMATION,), finish, check)


def entropy(p: Argument, *options: *Options) -> Recipe:
    return _read(ENTROPY_OF_PROBABILITIES, {P_DISTRIBUTION: p}, *options)


def cross_entropy(p: Argument, q: Argument, *options: *Options) -> Recipe:
    return _read(
        CROSS_ENTROPY_OF_PROBABILITIES, _broadcast_pair(p, q, options[0], options[3]), *options
    )


def divergence(p: Argument, q: Argument, *options: *Options) -> Recipe:
    return _read(
        DIVERGENCE_OF_PROBABILITIES, _broadcast_pair(p, q, options[0], options[3]), *options
    )


def jensen_shannon(p: Argument, q: Argument, beta: float, *options: *Options) -> Recipe:
    recipe = _read(
        JENSEN_SHANNON_OF_PROBABILITIES, _broadcast_pair(p, q, options[0], options[3]), *options
    )
    return recipe._replace(inputs={**recipe.inputs, **read_beta(beta, "kl_divergence")})


def _read(
    measure: Measure,
    sides: dict[Distribution, Argument],
    axis: Axis,
    keepdims: bool,
    base: float,
    normalize: bool,
) -> Recipe:
    """The recipe of a measure of one or two distributions, with the check that they are such."""
    axes = Axes.of(sides[P_DISTRIBUTION], "p", axis)
    rows = {
        side: axes.classes_last(array.as_float(side.values.name)) for side, array in sides.items()
    }
    tolerances = {} if normalize else {side: _tolerance(array) for side, array in rows.items()}

    def raise_error(values: Sequence[Array], suspects: Host) -> None:
        for side, array in rows.items():
            name = side.values.name
            tolerance = tolerances.get(side)
            check_distributions(name, array.on_host(values), suspects, tolerance)

    inputs: dict[Operand, Argument | float] = {side.values: array for side, array in rows.items()}
    inputs |= {side.tolerance: tolerance for side, tolerance in tolerances.items()}
    recipe = per_row_recipe(measure, inputs, axes, keepdims, base)
    return recipe._replace(check=Check(fault(NOT_A_DISTRIBUTION), raise_error, waits=True))


def _broadcast_pair(
    p: Argument, q: Argument, axis: Axis, normalize: bool
) -> dict[Distribution, Argument]:
    """p and q in one shape. Either may be a single distribution, which is then broadcast."""
    if same_shape(p.shape, q.shape):
        return {P_DISTRIBUTION: p, Q_DISTRIBUTION: q.with_shape_of("q", p, "p")}
    p_rank, q_rank = len(p.shape), len(q.shape)
    if p_rank <= q_rank and (repeated := _broadcast_single(p, Axes.of(q, "q", axis), normalize)):
        return {P_DISTRIBUTION: repeated, Q_DISTRIBUTION: q}
    if q_rank <= p_rank and (repeated := _broadcast_single(q, Axes.of(p, "p", axis), normalize)):
        return {P_DISTRIBUTION: p, Q_DISTRIBUTION: repeated}
    like_labels = abs(p_rank - q_rank) == 1
    raise ValueError(
        f"shape mismatch: p has shape {p.shape} and q has shape {q.shape}."
        + (f" {FOR_LOGITS}" if like_labels else "")
    )


def _broadcast_single(one: Argument, axes: Axes, normalize: bool) -> Argument | None:
    """Broadcast a single distribution to each row of an array; or None if `one` is not such."""
    many, arrays = axes.source, one.arrays
    kept = tuple(size if axis in axes.classes else 1 for axis, size in enumerate(many.shape))
    alone = tuple(many.shape[axis] for axis in axes.classes)
    if not (same_shape(one.shape, kept) or same_shape(one.shape, alone)):
        return None
    if one.kind != "f" and not normalize and same_shape(one.shape, axes.row_shape):
        return None  # These are likelier to be labels.

    def repeat(single: Array, like: Array) -> Array:
        sizes = arrays.shape(like)
        placed = tuple(size if axis in axes.classes else 1 for axis, size in enumerate(sizes))
        return arrays.xp.broadcast_to(arrays.xp.reshape(single, placed), sizes)

    return one.as_float("the single distribution").map(repeat, many, shape=many.shape)


def _tolerance(rows: Argument) -> float:
    """How far a sum may be from 1: 1e-3, or what rounding and underflow do to a 16-bit type."""
    epsilon, smallest_normal = rows.arrays.precision(rows.dtype)
    if 4 * epsilon < 1e-3:
        return 1e-3
    return 4 * epsilon + int(rows.shape[-1] or 0) * epsilon * smallest_normal / 2

"""The readers of the functions of probabilities."""

from collections.abc import Sequence

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes, Axis
from crossent.arguments.divergences import read_beta
from crossent.arguments.faults import FOR_LOGITS, check_distributions, check_probabilities
from crossent.arguments.logits import one_value_a_row
from crossent.arguments.options import read_base
from crossent.arguments.recipe import Check, Recipe
from crossent.arrays import Host
from crossent.formulas.distributions import (
    CROSS_ENTROPY_OF_SHARES,
    DIVERGENCE_OF_SHARES,
    ENTROPY_OF_SHARES,
    JENSEN_SHANNON_OF_SHARES,
    NO_DISTRIBUTION,
    P_SHARES,
    Q_SHARES,
    Distribution,
)
from crossent.formulas.information import BITS, CHANCES, INFORMATION, NO_PROBABILITY
from crossent.formulas.losses import fault
from crossent.formulas.operands import Array, Measure, Operand

Options = tuple[Axis, bool, float, bool]
"""`axis`, `keepdims`, `base` and `normalize`."""


def information(p: Argument, base: float) -> Recipe:
    p, unit = p.real("p"), read_base(base)
    rows, finish = p, None
    if not p.shape or p.shape[-1] == 0:  # Kernels need a class.
        rows = p.then(lambda array: array[..., None])
        finish = lambda values, found: found[..., 0]  # noqa: E731
    check = Check(
        fault(NO_PROBABILITY),
        lambda values, _: check_probabilities(p.on_host(values)),
        waits=True,
    )
    if isinstance(base, int | float) and base == 2:
        return Recipe({CHANCES: rows}, (BITS,), finish, check)
    return Recipe({CHANCES: rows, **unit}, (INFORMATION,), finish, check)


def entropy(p: Argument, *options: *Options) -> Recipe:
    return _read(ENTROPY_OF_SHARES, {P_SHARES: p}, *options)


def cross_entropy(p: Argument, q: Argument, *options: *Options) -> Recipe:
    return _read(CROSS_ENTROPY_OF_SHARES, _paired(p, q, options[0], options[3]), *options)


def divergence(p: Argument, q: Argument, *options: *Options) -> Recipe:
    return _read(DIVERGENCE_OF_SHARES, _paired(p, q, options[0], options[3]), *options)


def jensen_shannon(p: Argument, q: Argument, beta: float, *options: *Options) -> Recipe:
    recipe = _read(JENSEN_SHANNON_OF_SHARES, _paired(p, q, options[0], options[3]), *options)
    return recipe._replace(inputs={**recipe.inputs, **read_beta(beta, "kl_divergence")})


def _read(
    measure: Measure,
    sides: dict[Distribution, Argument],
    axis: Axis,
    keepdims: bool,
    base: float,
    normalize: bool,
) -> Recipe:
    axes = Axes.of(sides[P_SHARES], "p", axis)
    rows = {side: axes.last(array.real(side.values.name)) for side, array in sides.items()}
    tolerances = {} if normalize else {side: _tolerance(array) for side, array in rows.items()}

    def explain(values: Sequence[Array], suspects: Host) -> None:
        for side, array in rows.items():
            name, tolerance = side.values.name, tolerances.get(side)
            check_distributions(name, array.on_host(values), suspects, tolerance)

    inputs: dict[Operand, Argument | float] = {side.values: array for side, array in rows.items()}
    inputs |= {side.tolerance: tolerance for side, tolerance in tolerances.items()}
    recipe = one_value_a_row(measure, inputs, axes, keepdims, base)
    return recipe._replace(check=Check(fault(NO_DISTRIBUTION), explain, waits=True))


def _paired(p: Argument, q: Argument, axis: Axis, normalize: bool) -> dict[Distribution, Argument]:
    if same_shape(p.shape, q.shape):
        return {P_SHARES: p, Q_SHARES: q.shaped_like("q", p, "p")}
    p_rank, q_rank = len(p.shape), len(q.shape)
    if p_rank <= q_rank and (spread := _spread(p, Axes.of(q, "q", axis), normalize)):
        return {P_SHARES: spread, Q_SHARES: q}
    if q_rank <= p_rank and (spread := _spread(q, Axes.of(p, "p", axis), normalize)):
        return {P_SHARES: p, Q_SHARES: spread}
    like_labels = abs(p_rank - q_rank) == 1
    raise ValueError(
        f"shape mismatch: p has shape {p.shape} and q has shape {q.shape}."
        + (f" {FOR_LOGITS}" if like_labels else "")
    )


def _spread(one: Argument, axes: Axes, normalize: bool) -> Argument | None:
    """A single distribution, repeated for each row of an array. None if `one` is not such."""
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

    return one.real("the single distribution").then(repeat, many, shape=many.shape)


def _tolerance(rows: Argument) -> float:
    """How far a sum may be from 1: 1e-3, or what rounding and underflow do to a 16-bit type."""
    epsilon, smallest_normal = rows.arrays.precision(rows.dtype)
    if 4 * epsilon < 1e-3:
        return 1e-3
    return 4 * epsilon + int(rows.shape[-1] or 0) * epsilon * smallest_normal / 2

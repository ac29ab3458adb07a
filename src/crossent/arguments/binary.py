"""The readers of the binary cross-entropy."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from crossent.arguments.argument import Argument
from crossent.arguments.elements import ElementRows
from crossent.arguments.faults import refuse_cancelling_weights, refuse_target
from crossent.arguments.logits import check_out
from crossent.arguments.losses import check_reduction, read_normalizer
from crossent.arguments.options import number, read_base
from crossent.arguments.recipe import Check, Recipe
from crossent.arrays import Host
from crossent.formulas.binary import (
    ELEMENT_LOSS,
    FOCAL_ALPHA,
    FOCAL_SQUARE,
    IGNORED_TARGET,
    MAX_TARGET,
    POSITIVE_WEIGHT,
    ROW_COUNT,
    ROW_LOSS,
    ROW_WEIGHT,
    TARGET_OUT_OF_RANGE,
    WEIGHT,
)
from crossent.formulas.faults import fault
from crossent.formulas.focal import FOCAL_GAMMA
from crossent.formulas.operands import LOGITS, NORMALIZER, SMOOTHING, TARGETS, Array, Kind, Operand
from crossent.formulas.reductions import reduced


class BinaryOptions(NamedTuple):
    """The options of `sigmoid_cross_entropy` that are not arrays."""

    reduction: str = "mean"
    base: float = math.e
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    focal_alpha: float | None = None
    positive_weight: float | None = None
    """The positive weight if it is a number. If it is an array, it is among the call's arrays."""
    follows_pytorch: bool = False
    """Whether targets go unchecked, and a mean divides by the count whatever the weights."""


def loss(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    positive_weight: Argument | None,
    normalizer: Argument | None,
    options: BinaryOptions,
) -> Recipe:
    return _read(logits, targets, weights, positive_weight, normalizer, options)[0]


def loss_and_gradient(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    positive_weight: Argument | None,
    normalizer: Argument | None,
    out: Argument | None,
    options: BinaryOptions,
) -> Recipe:
    recipe, elements = _read(logits, targets, weights, positive_weight, normalizer, options)
    if out is not None:
        check_out(out, elements.source)

    def finish(values: Sequence[Array], losses: Array, gradient: Array) -> tuple[Array, Array]:
        gradient = elements.restore(values, gradient)
        if out is not None:
            # NumPy and PyTorch skip this copy where the kernel has written to a view of `out`.
            out.get(values)[...] = gradient
        return losses if recipe.finish is None else recipe.finish(values, losses), gradient

    (result,) = recipe.results
    is_reduced = result.kind is Kind.SCALAR
    # Kernels write to `out` only where it is their one result of full size.
    target = elements.rows(out) if out is not None and is_reduced else None
    summed = result if is_reduced else reduced(ROW_LOSS, None)
    inputs = {**recipe.inputs, summed.gradient: 1.0}
    results = result, LOGITS.gradient
    return recipe._replace(inputs=inputs, results=results, finish=finish, out=target)


def _read(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    positive_weight: Argument | None,
    normalizer: Argument | None,
    options: BinaryOptions,
) -> tuple[Recipe, ElementRows]:
    """The recipe of the loss, and how the elements were cut into rows."""
    check_reduction(options.reduction, normalizer)
    logits, targets = logits.as_float("logits"), targets.with_shape_of("targets", logits, "logits")
    given = {"targets": targets, "weights": weights, "positive_weight": positive_weight}
    for name, array in given.items():
        if array is not None and array.kind == "other":
            array.as_float(name)  # This raises. Kernels read integers and booleans as they are.
    factors = {name: array for name, array in given.items() if array and name != "targets"}
    elements = ElementRows.of(logits, factors)
    inputs: dict[Operand, Argument | float] = {
        LOGITS: elements.rows(logits),
        TARGETS: elements.rows(targets),
        **_read_scalar_options(options, targets),
    }
    for name, array in factors.items():
        kind, rows = elements.factor(name, array)
        inputs[(WEIGHT if name == "weights" else POSITIVE_WEIGHT).forms[kind]] = rows

    divisor: Operand | None = None
    if normalizer is not None:
        divisor = NORMALIZER
        inputs[NORMALIZER] = read_normalizer(normalizer)
    elif options.reduction == "mean":
        divisor = ROW_COUNT if weights is None or options.follows_pytorch else ROW_WEIGHT
    may_cancel = divisor is ROW_WEIGHT and weights is not None and weights.kind != "b"

    def raise_error(values: Sequence[Array], bad: Host) -> None:
        if bad.any():
            factor = None if weights is None else weights.on_host(values)
            refuse_target(targets.on_host(values), factor, options.ignore_index)
        refuse_cancelling_weights()

    out_of_range = TARGET_OUT_OF_RANGE if MAX_TARGET in inputs else None
    check = None
    if out_of_range or may_cancel:
        check = Check(fault(out_of_range, ROW_WEIGHT if may_cancel else None), raise_error)
    recipe = Recipe(inputs, (), check=check, depends_on_row_count=elements.has_short_rows)
    if options.reduction == "none":
        return recipe._replace(results=(ELEMENT_LOSS,), finish=elements.restore), elements
    return recipe._replace(results=(reduced(ROW_LOSS, divisor, may_cancel=may_cancel),)), elements


def _read_scalar_options(options: BinaryOptions, targets: Argument) -> dict[Operand, float]:
    """The operands of the options that are on."""
    numbers = {
        SMOOTHING: number("label_smoothing", options.label_smoothing or 0.0, 0.0, 1.0),
        FOCAL_GAMMA: number("focal_gamma", options.focal_gamma or 0.0, 0.0),
    }
    numbers = {operand: value for operand, value in numbers.items() if value != 0.0}
    if numbers.get(FOCAL_GAMMA, 0.0) == 2.0:
        numbers[FOCAL_SQUARE] = numbers.pop(FOCAL_GAMMA)
    if options.focal_alpha is not None:
        numbers[FOCAL_ALPHA] = number("focal_alpha", options.focal_alpha, 0.0, 1.0)
    if options.positive_weight is not None:
        weight = number("positive_weight", options.positive_weight)
        numbers[POSITIVE_WEIGHT.forms[Kind.SCALAR]] = weight
    are_booleans = targets.kind == "b"
    if options.ignore_index is not None:
        ignored = operator.index(options.ignore_index)
        if not are_booleans or ignored in (0, 1):
            numbers[IGNORED_TARGET] = float(ignored)
    if not (are_booleans or options.follows_pytorch):
        numbers[MAX_TARGET] = 1.0
    return numbers | read_base(options.base)

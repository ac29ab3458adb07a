"""The readers of the binary cross-entropy."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from crossent.arguments.argument import Argument
from crossent.arguments.elements import Elements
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
    LARGEST_TARGET,
    POSITIVE_WEIGHT,
    ROW_COUNT,
    ROW_LOSS,
    ROW_WEIGHT,
    STRAY_TARGET,
    WEIGHT,
)
from crossent.formulas.focal import FOCAL_GAMMA
from crossent.formulas.losses import fault, reduced
from crossent.formulas.operands import LOGITS, NORMALIZER, SMOOTHING, TARGETS, Array, Kind, Operand


class BinaryOptions(NamedTuple):
    reduction: str = "mean"
    base: float = math.e
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    focal_alpha: float | None = None
    positive_weight: float | None = None
    """If it is a number. An array is among a call's values."""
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
    inputs = {**recipe.inputs, (result if is_reduced else reduced(ROW_LOSS, None)).gradient: 1.0}
    results = result, LOGITS.gradient
    return recipe._replace(inputs=inputs, results=results, finish=finish, out=target)


def _read(
    logits: Argument,
    targets: Argument,
    weights: Argument | None,
    positive_weight: Argument | None,
    normalizer: Argument | None,
    options: BinaryOptions,
) -> tuple[Recipe, Elements]:
    check_reduction(options.reduction, normalizer)
    logits, targets = logits.real("logits"), targets.shaped_like("targets", logits, "logits")
    given = {"targets": targets, "weights": weights, "positive_weight": positive_weight}
    for name, array in given.items():
        if array is not None and array.kind == "other":
            array.real(name)  # This raises. Kernels read integers and booleans as they are.
    factors = {name: array for name, array in given.items() if array and name != "targets"}
    elements = Elements.of(logits, factors)
    inputs: dict[Operand, Argument | float] = {
        LOGITS: elements.rows(logits),
        TARGETS: elements.rows(targets),
        **_read_numbers(options, targets),
    }
    for name, array in factors.items():
        kind, rows = elements.factor(name, array)
        inputs[(WEIGHT if name == "weights" else POSITIVE_WEIGHT).forms[kind]] = rows

    by: Operand | None = None
    if normalizer is not None:
        by, inputs[NORMALIZER] = NORMALIZER, read_normalizer(normalizer)
    elif options.reduction == "mean":
        by = ROW_COUNT if weights is None or options.follows_pytorch else ROW_WEIGHT
    may_cancel = by is ROW_WEIGHT and weights is not None and weights.kind != "b"

    def explain(values: Sequence[Array], bad: Host) -> None:
        if bad.any():
            factor = None if weights is None else weights.on_host(values)
            refuse_target(targets.on_host(values), factor, options.ignore_index)
        refuse_cancelling_weights()

    strays, check = STRAY_TARGET if LARGEST_TARGET in inputs else None, None
    if strays or may_cancel:
        check = Check(fault(strays, ROW_WEIGHT if may_cancel else None), explain)
    recipe = Recipe(inputs, (), check=check, is_for_these_rows=elements.has_short_rows)
    if options.reduction == "none":
        return recipe._replace(results=(ELEMENT_LOSS,), finish=elements.restore), elements
    return recipe._replace(results=(reduced(ROW_LOSS, by, may_cancel=may_cancel),)), elements


def _read_numbers(options: BinaryOptions, targets: Argument) -> dict[Operand, float]:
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
        numbers[LARGEST_TARGET] = 1.0
    return numbers | read_base(options.base)

"""The options of the cross-entropy losses, as a measure and its inputs."""

import math
from typing import Any, NamedTuple

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes
from crossent.arguments.options import number, read_base
from crossent.arguments.recipe import Recipe
from crossent.arguments.targets import Targets, read_targets
from crossent.formulas.focal import FOCAL_GAMMA
from crossent.formulas.losses import row_loss
from crossent.formulas.measures import SOFT_SURPRISAL, SURPRISAL, TARGET_WEIGHT, in_unit
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    NORMALIZER,
    SMOOTHING,
    Z_LOSS,
    Measure,
    Operand,
)
from crossent.formulas.reductions import reduced, row_weight
from crossent.formulas.rows import LABEL_WEIGHT


class LossOptions(NamedTuple):
    """The options of the softmax cross-entropy that are not arrays."""

    base: float = math.e
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    focal_gamma: float = 0.0
    reduction: str = "mean"
    shift: bool = False
    follows_pytorch: bool = False
    """Whether soft targets may have one class, and their mean leaves class weights out."""


def checked_normalizer(normalizer: Any) -> Any:
    """The normalizer as one of a call's arrays.

    It changes with each batch, so even a number is not passed as an option.
    """
    if normalizer is None or (
        not isinstance(normalizer, int | float) and hasattr(normalizer, "shape")
    ):
        return normalizer
    return number("normalizer", normalizer)


def read_loss(
    axes: Axes,
    classes: int | None,
    targets: Argument,
    weights: Argument | None,
    class_weights: Argument | None,
    normalizer: Argument | None,
    options: LossOptions,
    *,
    may_be_soft: bool,
) -> Recipe:
    """The recipe of a loss, except for the logits or the layer, which the caller adds."""
    read = read_targets(
        axes,
        classes,
        targets,
        weights,
        options.ignore_index,
        options.shift,
        may_be_soft=may_be_soft,
    )
    loss, numbers = _row_loss(read, options)
    inputs = {**read.inputs, **numbers, **read_base(options.base)}
    if class_weights is not None:
        inputs[CLASS_WEIGHTS] = _read_class_weights(axes, classes, class_weights)

    check_reduction(options.reduction, normalizer)
    if options.reduction != "mean":
        result = reduced(loss, None) if options.reduction == "sum" else in_unit(loss)
        return Recipe(inputs, (result,), check=read.check())
    if normalizer is not None:
        inputs[NORMALIZER] = read_normalizer(normalizer)
        return Recipe(inputs, (reduced(loss, NORMALIZER),), check=read.check())

    of_target = None
    if class_weights is not None and not (read.are_soft and options.follows_pytorch):
        of_target = TARGET_WEIGHT if read.are_soft else LABEL_WEIGHT
    weight = row_weight(of_target)
    may_cancel = of_target is not None or (weights is not None and weights.kind != "b")
    mean = reduced(loss, weight, may_cancel=may_cancel)
    return Recipe(inputs, (mean,), check=read.check(weight if may_cancel else None))


def check_reduction(reduction: str, normalizer: Argument | None) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none"; got {reduction!r}')
    if normalizer is not None and reduction != "mean":
        raise ValueError(f"normalizer is the mean's denominator, but reduction={reduction!r}")


def with_gradients(recipe: Recipe, *wrt: Operand) -> Recipe:
    """Extend a recipe with one result to give the gradients of that result's sum, too."""
    (loss,) = recipe.results
    results = (loss, *(operand.gradient for operand in wrt))
    return recipe._replace(inputs={**recipe.inputs, loss.gradient: 1.0}, results=results)


def _row_loss(targets: Targets, options: LossOptions) -> tuple[Measure, dict[Operand, float]]:
    """The measure of one row's loss, and the operands of the options that are on."""
    numbers = {
        SMOOTHING: number("label_smoothing", options.label_smoothing or 0.0, 0.0, 1.0),
        Z_LOSS: number("z_loss", options.z_loss or 0.0, 0.0),
        FOCAL_GAMMA: number("focal_gamma", options.focal_gamma or 0.0, 0.0),
    }
    numbers = {operand: value for operand, value in numbers.items() if value != 0.0}
    if targets.are_soft and FOCAL_GAMMA in numbers:
        raise ValueError("focal_gamma needs class indices, but the targets are distributions")
    surprisal = SOFT_SURPRISAL if targets.are_soft else SURPRISAL
    kept = surprisal if numbers.get(SMOOTHING, 0.0) < 1.0 else None
    return row_loss(
        kept, smoothed=SMOOTHING in numbers, z_loss=Z_LOSS in numbers, focal=FOCAL_GAMMA in numbers
    ), numbers


def _read_class_weights(axes: Axes, classes: int | None, class_weights: Argument) -> Argument:
    class_weights = class_weights.as_float("class_weights")
    if not same_shape(class_weights.shape, (classes,)):
        raise ValueError(
            f"shape mismatch: class_weights has shape {class_weights.shape}, "
            f"but {classes} classes need ({classes},)"
        )
    if classes is not None and class_weights.shape[0] is not None:
        return class_weights
    return class_weights.with_sizes_of(
        "class_weights", axes.classes_last(axes.source), axes.name, [-1]
    )


def read_normalizer(normalizer: Argument) -> Argument:
    if any(size != 1 for size in normalizer.shape):
        raise ValueError(f"normalizer must be one number; got shape {normalizer.shape}")
    xp = normalizer.arrays.xp
    normalizer = normalizer.as_float("normalizer") if normalizer.kind == "other" else normalizer
    return normalizer.map(lambda array: xp.reshape(array, ())) if normalizer.shape else normalizer

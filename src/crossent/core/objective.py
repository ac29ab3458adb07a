"""A loss as a weighted sum of measures, and its reduction.

Row weights, class weights, smoothing and z-loss become one coefficient for each measure. The
reduction and the unit become one factor. The coefficients times that factor are the upstream
gradients, so the loss and its gradient cannot disagree about an option.
"""

from typing import Any, NamedTuple

from crossent.core.checks import real, same_shape
from crossent.core.framework import Framework
from crossent.core.options import number
from crossent.core.tile import Array, Named
from crossent.core.transform import times

EACH_ROW = "none"


class Objective(NamedTuple):
    framework: Framework
    terms: Named
    """Each measure's coefficient: one a row, or a float."""
    axis: Any
    """The axis to sum over: None for all, `EACH_ROW` for none."""
    factor: Array | float

    def loss(self, measures: Named) -> Array:
        rows: Array = None
        for name, coefficient in self.terms.items():
            term = measures[name]
            dtype = term.dtype
            if not isinstance(coefficient, float):
                # A class of weight 0 costs nothing, even where it is masked.
                term = times(self.framework.xp, self.framework.cast(coefficient, dtype), term)
            elif coefficient != 1.0:
                term = term * coefficient
            rows = term if rows is None else rows + term
        if self.axis is EACH_ROW:
            return self.framework.cast(rows if self.factor == 1.0 else rows * self.factor, dtype)
        total = self.framework.total(rows, self.axis)
        if isinstance(self.factor, float) and self.factor:
            return self.framework.cast(total * self.factor, dtype)
        factor = self.framework.asarray(self.factor, total)
        return self.framework.cast(times(self.framework.xp, factor, total), dtype)

    def upstream(self) -> Named:
        """The gradient of the loss's sum by each measure. Arrays broadcast against the rows."""
        xp, factor = self.framework.xp, self.factor
        if isinstance(self.axis, int):
            factor = xp.expand_dims(factor, axis=self.axis)

        def scaled(coefficient: Array) -> Array:
            if isinstance(coefficient, float) or isinstance(factor, float):
                return coefficient * factor
            return xp.astype(coefficient, factor.dtype) * factor

        return {name: scaled(coefficient) for name, coefficient in self.terms.items()}


def share(framework: Framework, unit: float, denominator: Array | float) -> Array | float:
    """`unit / denominator`; a mean over nothing is 0."""
    if isinstance(denominator, float):
        return unit / denominator if denominator else 0.0
    xp, nothing = framework.xp, denominator == 0
    return xp.where(nothing, 0.0, unit / xp.where(nothing, 1.0, denominator))


def cross_entropy_objective(
    framework: Framework,
    inputs: Named,
    classes: int | None,
    weights: Array | None,
    class_weights: Any,
    label_smoothing: float,
    z_loss: float,
    reduction: str,
    normalizer: Any,
    unit: float,
) -> Objective:
    """The objective for targets from `add_targets`. Adds to `inputs` what its measures need."""
    soft = "targets" in inputs
    targets = inputs["targets" if soft else "labels"]
    row_weight = target_weight = 1.0 if weights is None else weights
    if class_weights is not None:
        class_weights = _read_class_weights(framework, class_weights, targets, classes)
        if "logits" in inputs:
            class_weights = framework.sized_like(
                "class_weights", class_weights, inputs["logits"], [-1]
            )
        if soft or label_smoothing:
            inputs["class_weights"] = class_weights
        if not soft:
            weights = target_weight = _weigh_labels(framework, inputs, weights, class_weights)
            if not label_smoothing and not z_loss:
                inputs["counted"] = weights != 0

    terms = {"soft_surprisal" if soft else "surprisal": target_weight}
    if label_smoothing:
        smoothing = number("label_smoothing", label_smoothing, 0.0, 1.0)
        terms = {
            name: weight * (1.0 - smoothing) for name, weight in terms.items() if smoothing < 1
        }
        terms["spread_surprisal"] = row_weight * smoothing
    if z_loss:
        terms["logsumexp_squared"] = row_weight * number("z_loss", z_loss, 0.0)

    if reduction != "mean":
        if reduction not in ("sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none"; got {reduction!r}')
        if normalizer is not None:
            raise ValueError(f"normalizer is the mean's denominator, but reduction={reduction!r}")
        return Objective(framework, terms, None if reduction == "sum" else EACH_ROW, unit)

    if normalizer is not None:
        denominator = _read_normalizer(framework, normalizer, targets)
    elif soft and class_weights is not None:
        mass = framework.measure(inputs, ("target_weight",))["target_weight"]
        denominator = framework.total(
            mass if weights is None else mass * framework.cast(weights, mass.dtype)
        )
    elif weights is not None or "counted" in inputs:
        denominator = framework.total(inputs["counted"] if weights is None else weights)
    else:
        denominator = framework.count_rows(targets, len(targets.shape) - soft)
    return Objective(framework, terms, None, share(framework, unit, denominator))


def _read_class_weights(
    framework: Framework, value: Any, like: Array, classes: int | None
) -> Array:
    class_weights = real(framework, "class_weights", framework.asarray(value, like))
    if not same_shape(class_weights.shape, (classes,)):
        raise ValueError(
            f"shape mismatch: class_weights has shape {tuple(class_weights.shape)}, "
            f"but {classes} classes need ({classes},)"
        )
    return framework.xp.astype(class_weights, framework.result_type(class_weights))


def _weigh_labels(
    framework: Framework, inputs: Named, weights: Array | None, class_weights: Array
) -> Array:
    """Each row's weight times its label's class weight."""
    xp, labels = framework.xp, inputs["labels"]
    inside = (labels >= 0) & (labels <= framework.class_indices(class_weights)[-1])
    # A label out of range keeps a weight, so that its NaN shows.
    found = xp.where(inside, framework.take(class_weights, xp.where(inside, labels, 0)), 1.0)
    if weights is not None:
        dtype = framework.result_type(found, weights)
        found = xp.astype(found, dtype) * xp.astype(weights, dtype)
    return xp.where(inputs["counted"], found, 0.0) if "counted" in inputs else found


def _read_normalizer(framework: Framework, normalizer: Any, like: Array) -> Array | float:
    if not hasattr(normalizer, "shape"):
        return number("normalizer", normalizer)
    normalizer = real(framework, "normalizer", framework.asarray(normalizer, like))
    if any(size != 1 for size in normalizer.shape):
        raise ValueError(f"normalizer must be one number; got shape {tuple(normalizer.shape)}")
    return framework.total(normalizer)


def kernel_upstream(framework: Framework, upstream: Named, inputs: Named) -> Named:
    """Upstream gradients as kernel inputs, which are floats or have one value a row."""
    rows = inputs["labels"] if "labels" in inputs else inputs["targets"][..., 0]
    return {
        f"d_{name}": float(value) if isinstance(value, float) else framework.spread(value, rows)
        for name, value in upstream.items()
    }

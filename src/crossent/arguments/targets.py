"""Targets, row weights, `ignore_index` and `shift`, as kernel inputs."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossent.arguments.argument import Argument, same_shape
from crossent.arguments.axes import Axes
from crossent.arguments.faults import refuse_cancelling_weights, refuse_label
from crossent.arguments.recipe import Check, Inputs
from crossent.arrays import Host
from crossent.formulas.losses import fault
from crossent.formulas.operands import (
    IGNORE_INDEX,
    LABELS,
    MASK,
    TARGETS,
    WEIGHTS,
    Array,
    Measure,
    Operand,
)
from crossent.formulas.rows import OUT_OF_RANGE


class Targets(NamedTuple):
    inputs: Inputs
    given: Argument
    classes: int | None
    ignore_index: int | None
    shift: bool

    @property
    def are_soft(self) -> bool:
        return TARGETS in self.inputs

    def check(self, signed_weight: Measure | None = None) -> Check | None:
        """That the labels are in range, and that the rows' `signed_weight` does not cancel."""
        if self.are_soft and signed_weight is None:
            return None
        return Check(fault(None if self.are_soft else OUT_OF_RANGE, signed_weight), self._explain)

    def _explain(self, values: Sequence[Array], bad: Host) -> None:
        if bad.any():
            labels = self.given.arrays.host(self.given.get(values))
            bad = np.roll(bad, 1, -1) if self.shift else bad
            refuse_label(labels, bad, self.classes, self.ignore_index)
        refuse_cancelling_weights()


def read_targets(
    axes: Axes,
    classes: int | None,
    targets: Argument,
    weights: Argument | None = None,
    ignore_index: int | None = None,
    shift: bool = False,
    *,
    may_be_soft: bool = False,
) -> Targets:
    """`axes` are those of the logits, or of the hidden states."""
    inputs: dict[Operand, Argument] = {}
    numbers: dict[Operand, float] = {}
    if weights is not None:
        inputs[WEIGHTS] = read_weights(axes, weights)
    if may_be_soft and axes.classes and same_shape(targets.shape, axes.source.shape):
        if targets.kind == "other":
            raise ValueError(f"targets must hold real numbers; got {targets.dtype}")
        inputs[TARGETS] = axes.last(targets.shaped_like("targets", axes.source, axes.name))
    else:
        inputs[LABELS] = _read_labels(axes, targets)
        if ignore_index is not None:
            numbers[IGNORE_INDEX] = operator.index(ignore_index)
    if shift:
        inputs = _shifted(axes, inputs)
    return Targets({**inputs, **numbers}, targets, classes, ignore_index, shift)


def read_weights(axes: Axes, weights: Argument) -> Argument:
    """Kernels read integers and booleans as they are."""
    return axes.per_row("weights", weights.real("weights") if weights.kind == "other" else weights)


def _read_labels(axes: Axes, targets: Argument) -> Argument:
    labels = axes.per_row("targets", targets)
    if labels.kind not in ("i", "b") and 0 not in labels.shape:
        raise ValueError(
            f"targets of shape {labels.shape} are class indices, "
            f"so they must be integers; got {labels.dtype}"
        )
    return (
        labels if labels.dtype in labels.arrays.index_types else labels.then(labels.arrays.labels)
    )


def _shifted(axes: Axes, inputs: dict[Operand, Argument]) -> dict[Operand, Argument]:
    """The first target goes round to the last position, which is masked."""
    if not axes.rows:
        raise ValueError(
            f"shift needs a sequence, but {axes.name} of shape {axes.source.shape} is one row"
        )
    arrays, time = axes.source.arrays, len(axes.rows) - 1
    xp = arrays.xp

    def roll(array: Array) -> Array:
        return xp.roll(array, -1, axis=time)

    def predicts(targets: Array) -> Array:
        rows = targets[..., 0] if TARGETS in inputs else targets
        positions = arrays.class_indices(rows)[(None,) * time]
        return xp.broadcast_to(positions + 1 < arrays.shape(rows)[-1], arrays.shape(rows))

    mask = inputs[TARGETS if TARGETS in inputs else LABELS].then(predicts)
    return {operand: argument.then(roll) for operand, argument in inputs.items()} | {MASK: mask}

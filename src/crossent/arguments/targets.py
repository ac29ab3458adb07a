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
from crossent.formulas.faults import fault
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
    """The operands of a call's targets, and what an error's message needs to know of them."""

    inputs: Inputs
    given: Argument
    classes: int | None
    ignore_index: int | None
    shift: bool

    @property
    def are_soft(self) -> bool:
        return TARGETS in self.inputs

    def check(self, signed_weight: Measure | None = None) -> Check | None:
        """The check that labels are in range, and that any `signed_weight` does not cancel."""
        if self.are_soft and signed_weight is None:
            return None
        return Check(
            fault(None if self.are_soft else OUT_OF_RANGE, signed_weight), self._raise_error
        )

    def _raise_error(self, values: Sequence[Array], bad: Host) -> None:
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
    """Check the targets and the row weights. `axes` are those of the logits or the hidden states.

    With `may_be_soft`, targets that have the logits' shape are distributions.
    """
    inputs: dict[Operand, Argument] = {}
    numbers: dict[Operand, float] = {}
    if weights is not None:
        inputs[WEIGHTS] = read_weights(axes, weights)
    if may_be_soft and axes.classes and same_shape(targets.shape, axes.source.shape):
        if targets.kind == "other":
            raise ValueError(f"targets must hold real numbers; got {targets.dtype}")
        inputs[TARGETS] = axes.classes_last(
            targets.with_shape_of("targets", axes.source, axes.name)
        )
    else:
        inputs[LABELS] = _read_labels(axes, targets)
        if ignore_index is not None:
            numbers[IGNORE_INDEX] = operator.index(ignore_index)
    if shift:
        inputs = _shifted(axes, inputs)
    return Targets({**inputs, **numbers}, targets, classes, ignore_index, shift)


def read_weights(axes: Axes, weights: Argument) -> Argument:
    """Check the row weights. Kernels read integers and booleans as they are."""
    return axes.per_row(
        "weights", weights.as_float("weights") if weights.kind == "other" else weights
    )


def _read_labels(axes: Axes, targets: Argument) -> Argument:
    labels = axes.per_row("targets", targets)
    if labels.kind not in ("i", "b") and 0 not in labels.shape:
        raise ValueError(
            f"targets of shape {labels.shape} are class indices, "
            f"so they must be integers; got {labels.dtype}"
        )
    return labels if labels.dtype in labels.arrays.index_types else labels.map(labels.arrays.labels)


def _shifted(axes: Axes, inputs: dict[Operand, Argument]) -> dict[Operand, Argument]:
    """Move each target and weight one position earlier, and mask the last position.

    The first target wraps round to that position, so that no shape changes.
    """
    if not axes.rows:
        raise ValueError(
            f"shift needs a sequence, but {axes.name} of shape {axes.source.shape} is one row"
        )
    arrays = axes.source.arrays
    time = len(axes.rows) - 1
    xp = arrays.xp

    def roll(array: Array) -> Array:
        return xp.roll(array, -1, axis=time)

    def predicts(targets: Array) -> Array:
        rows = targets[..., 0] if TARGETS in inputs else targets
        positions = arrays.class_indices(rows)[(None,) * time]
        return xp.broadcast_to(positions + 1 < arrays.shape(rows)[-1], arrays.shape(rows))

    mask = inputs[TARGETS if TARGETS in inputs else LABELS].map(predicts)
    return {operand: argument.map(roll) for operand, argument in inputs.items()} | {MASK: mask}

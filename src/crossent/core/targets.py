"""Targets, row weights, `ignore_index` and `shift`, turned into kernel inputs."""

import operator
from typing import Any

from crossent.core.checks import (
    Shape,
    all_in_range,
    check_labels,
    check_shape,
    classes_last,
    real,
    same_shape,
)
from crossent.core.framework import Framework
from crossent.core.tile import Array, Named


def add_targets(
    framework: Framework,
    inputs: Named,
    source: Array,
    classes: int | None,
    targets: Any,
    weights: Any = None,
    ignore_index: int | None = None,
    shift: bool = False,
    axis: int = -1,
    *,
    of: str = "logits",
    soft: bool = False,
) -> Array | None:
    """Add to `inputs` the `labels` or `targets`, and `counted` unless all rows are.

    `source` is the argument named `of`: logits or hidden states, whose `axis` is not a row axis.
    `soft` allows distributions. Returns the row weights, with 0 in rows that are not counted.
    """
    xp, shape = framework.xp, tuple(source.shape)
    rows: Shape = shape[:-1] if axis == -1 else (*shape[:axis], *shape[axis + 1 :])
    targets = given = framework.asarray(targets, source)
    counted = None
    if weights is not None:
        weights = real(framework, "weights", framework.asarray(weights, source))
        check_shape("weights", weights, rows, of, source)
        row_axes = [index for index in range(len(shape)) if index != axis % len(shape)]
        weights = framework.sized_like("weights", weights, source, row_axes)
        counted = weights != 0
    soft = soft and len(targets.shape) == len(shape) and same_shape(targets.shape, shape)
    if soft:
        if framework.kind(targets) == "other":
            raise ValueError(f"targets must hold real numbers; got {targets.dtype}")
        targets = classes_last(framework, "targets", targets, axis)
    else:
        check_shape("targets", targets, rows, of, source)
        if framework.kind(targets) not in ("i", "b") and 0 not in rows:
            raise ValueError(
                f"targets of shape {tuple(targets.shape)} are class indices, "
                f"so they must be integers; got {targets.dtype}"
            )
        targets = framework.labels(targets)
    if shift:
        if not rows:
            raise ValueError(f"shift needs a sequence, but {of} of shape {shape} is one row")
        one_a_row = targets[..., 0] if soft else targets
        predicted = xp.ones_like(one_a_row, dtype=xp.bool) & (
            framework.class_indices(one_a_row) > 0
        )
        counted = predicted if counted is None else counted & predicted
    if not soft:
        counted = _count_labels(framework, given, targets, counted, classes, ignore_index)
    if shift:
        # The first target, which is not counted, goes round to the last position.
        targets, counted = (
            xp.roll(targets, -1, axis=-2 if soft else -1),
            xp.roll(counted, -1, axis=-1),
        )
        weights = None if weights is None else xp.roll(weights, -1, axis=-1)

    inputs["targets" if soft else "labels"] = targets
    if counted is not None:
        inputs["counted"] = counted
    if weights is not None:
        weights = xp.where(counted, xp.astype(weights, framework.result_type(source, weights)), 0.0)
    return weights


def _count_labels(
    framework: Framework,
    given: Array,
    labels: Array,
    counted: Array | None,
    classes: int | None,
    ignore_index: int | None,
) -> Array | None:
    """Leave out ignored labels, and refuse those out of range where they can be seen.

    `given` are the labels before their conversion to the index type, which may be narrower.
    """
    seen = None if classes is None else framework.host(labels)
    if seen is not None and classes is not None and all_in_range(seen, classes):
        if ignore_index is None or not 0 <= ignore_index < classes:
            return counted
        seen = None
    if ignore_index is not None:
        kept = labels != operator.index(ignore_index)
        counted = kept if counted is None else counted & kept
    if seen is not None and classes is not None:
        seen_counted: Any = True if counted is None else framework.host(counted)
        seen = seen if given is labels else framework.host(given)
        if seen is not None and seen_counted is not None:
            check_labels(seen, seen_counted, classes, ignore_index)
    return counted

"""Errors that name their cause."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from crossent.core.framework import Framework
from crossent.core.tile import Array

Shape: TypeAlias = Sequence[int | None]
Host: TypeAlias = np.ndarray[Any, Any]

_FOR_LOGITS = "For logits and labels, use softmax_cross_entropy(logits, targets)."


def same_shape(left: Shape, right: Shape) -> bool:
    """A size that is not known while tracing, None, matches any."""
    return left == right or (
        len(left) == len(right)
        and all(a is None or b is None or a == b for a, b in zip(left, right, strict=True))
    )


def check_shape(name: str, array: Array, expected: Shape, because: str, source: Array) -> None:
    if not same_shape(array.shape, expected):
        raise ValueError(
            f"shape mismatch: {name} has shape {tuple(array.shape)}, "
            f"but {because} of shape {tuple(source.shape)} needs {tuple(expected)}"
        )


def real(framework: Framework, name: str, array: Array) -> Array:
    """`array` in a float type."""
    kind = framework.kind(array)
    if kind == "f":
        return array
    if kind == "other":
        raise ValueError(f"{name} must hold real numbers of at most 64 bits; got {array.dtype}")
    return framework.xp.astype(array, framework.widest_type(array))


def classes_last(framework: Framework, name: str, array: Array, axis: int) -> Array:
    """A view with the class axis last."""
    rank = len(array.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"{name} of shape {tuple(array.shape)} has no class axis {axis}")
    if array.shape[axis] == 0:
        raise ValueError(f"{name} of shape {tuple(array.shape)} has no classes on axis {axis}")
    return array if axis in (-1, rank - 1) else framework.xp.moveaxis(array, axis, -1)


def all_in_range(labels: Host, classes: int) -> bool:
    if not labels.size:
        return True
    # Unsigned, a negative label is a huge one. argmax has a quarter of max's fixed cost.
    unsigned = labels.view(np.uint64 if labels.itemsize == 8 else np.uint32)
    return bool(unsigned.item(unsigned.argmax()) < classes)


def check_labels(labels: Host, counted: Host, classes: int, ignore_index: int | None) -> None:
    bad = counted & ((labels < 0) | (labels >= classes))
    if bad.any():
        position = _first(bad)
        skip = "give it weight 0" if ignore_index is None else f"use ignore_index={ignore_index}"
        raise ValueError(
            f"label out of range: {labels[position]} at position {_show(position)} "
            f"is not one of the classes 0 to {classes - 1}. To leave a row out, {skip}."
        )


def check_out(out: Array, like: Array) -> None:
    check_shape("out", out, like.shape, "logits", like)
    if out.dtype != like.dtype:
        raise ValueError(f"out has type {out.dtype}, but the result has type {like.dtype}")


def check_probabilities(p: Host) -> None:
    bad = (p < 0) | (p > 1)
    if bad.any():
        position = _first(bad)
        raise ValueError(
            f"p holds {p[position]:.7g} at position {_show(position)}; "
            "probabilities lie from 0 to 1"
        )


def check_distributions(name: str, rows: Array, suspects: Host, tolerance: float | None) -> None:
    """Raise for the first of the `suspects` rows that is no distribution. NaN is let through."""
    with np.errstate(all="ignore"):
        totals, lowest = rows.sum(axis=-1, dtype=np.float64), rows.min(axis=-1)
    off = (totals <= 0) | (totals == np.inf) if tolerance is None else abs(totals - 1) > tolerance
    bad = suspects & (off | (lowest < 0))
    if not bad.any():
        return
    position = _first(bad)
    subject = f"row {_show(position)} of {name}" if position else name
    problem = f"{subject} sums to {totals[position]:.7g}"
    if lowest[position] < 0:
        raise ValueError(
            f"{problem} and holds {lowest[position]:.7g}, but neither probabilities nor counts "
            f"(normalize=True) can be negative. {_FOR_LOGITS}"
        )
    if tolerance is None:
        raise ValueError(f"{problem}, so normalize=True cannot make it a distribution")
    raise ValueError(f"{problem}, not 1. For counts, pass normalize=True. {_FOR_LOGITS}")


def check_pair(p: Array, q: Array) -> None:
    if not same_shape(p.shape, q.shape):
        like_labels = abs(len(p.shape) - len(q.shape)) == 1
        raise ValueError(
            f"shape mismatch: p has shape {tuple(p.shape)} and q has shape {tuple(q.shape)}."
            + (f" {_FOR_LOGITS}" if like_labels else "")
        )


def _first(mask: Host) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))


def _show(position: tuple[int, ...]) -> str:
    return str(position[0] if len(position) == 1 else position)

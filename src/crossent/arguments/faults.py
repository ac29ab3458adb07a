"""The errors for bad values. A kernel only sets a flag; these then find and name the cause.

Each is given NumPy copies of the arrays, and `bad` marks the rows that the kernel has flagged.
"""

import numpy as np

from crossent.arrays import Host

FOR_LOGITS = "For logits and labels, use softmax_cross_entropy(logits, targets)."


def refuse_label(labels: Host, bad: Host, classes: int | None, ignore_index: int | None) -> None:
    position = _first(bad)
    skip = "give it weight 0" if ignore_index is None else f"use ignore_index={ignore_index}"
    raise ValueError(
        f"label out of range: {labels[position]} at position {_show(position)} is not one of the "
        f"classes 0 to {(classes or 0) - 1}. To leave a row out, {skip}."
    )


def refuse_target(targets: Host, weights: Host | None, ignore_index: int | None) -> None:
    bad = ((targets < 0) | (targets > 1)) & (targets != ignore_index)
    position = _first(bad if weights is None else bad & (weights != 0))
    skip = "give it weight 0" if ignore_index is None else f"use ignore_index={ignore_index}"
    raise ValueError(
        f"label out of range: {targets[position]:.7g} at position {_show(position)} is not from "
        f"0 to 1. To leave an element out, {skip}."
    )


def refuse_id(worst: Host, bad: Host, classes: int | None) -> None:
    position = _first(bad)
    raise ValueError(
        f"id out of range: {worst[position]} in row {_show(position)} is not one of the "
        f"classes 0 to {(classes or 0) - 1}, nor the padding -1"
    )


def refuse_temperature(temperatures: Host, bad: Host) -> None:
    if bad.any():
        position = _first(bad)
        raise ValueError(
            "temperature must be a finite number from 1e-18 to 1e+18; "
            f"got {temperatures[position]:g}"
            + (f" at position {_show(position)}" if position else "")
        )


def refuse_cancelling_weights() -> None:
    raise ValueError(
        "the weights of the counted rows cancel to 0, so their mean is not defined; "
        'use reduction="sum", or give a normalizer'
    )


def check_probabilities(p: Host) -> None:
    bad = (p < 0) | (p > 1)
    if bad.any():
        position = _first(bad)
        raise ValueError(
            f"p holds {p[position]:.7g} at position {_show(position)}; "
            "probabilities lie from 0 to 1"
        )


def check_distributions(name: str, rows: Host, suspects: Host, tolerance: float | None) -> None:
    """Raise for the first of the `suspects` rows that is no distribution. NaN is let through."""
    with np.errstate(all="ignore"):
        totals = rows.sum(axis=-1, dtype=np.float64)
        lowest = rows.min(axis=-1)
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
            f"(normalize=True) can be negative. {FOR_LOGITS}"
        )
    if tolerance is None:
        raise ValueError(f"{problem}, so normalize=True cannot make it a distribution")
    raise ValueError(f"{problem}, not 1. For counts, pass normalize=True. {FOR_LOGITS}")


def _first(mask: Host) -> tuple[int, ...]:
    """The position of the first true element."""
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))


def _show(position: tuple[int, ...]) -> str:
    return str(position[0] if len(position) == 1 else position)

"""The standard error of a ratio of sums, such as a weighted mean or nats a token."""

import math


def ratio_standard_error(squared_residuals: float, units: float, size: float) -> float | None:
    """By the delta method, for `ratio = sum(totals) / sum(sizes)` over independent units.

    It takes `sum((totals - ratio * sizes)**2)`, the number of units and `sum(sizes)`, which can be
    gathered in one pass. With equal sizes it is the usual error of a mean. One unit gives `None`.
    """
    if units < 2:
        return None
    return math.sqrt(squared_residuals * units / (units - 1)) / size if size else math.nan

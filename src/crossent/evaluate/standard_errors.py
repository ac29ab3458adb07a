"""The standard error of a ratio of sums, such as a weighted mean or nats per token."""

import math


def ratio_standard_error(squared_residuals: float, units: float, size: float) -> float | None:
    """Return the standard error of `ratio = sum(totals) / sum(sizes)`, by the delta method.

    With equal sizes it is the usual error of a mean. It is `None` for fewer than two units.

    Args:
        squared_residuals: `sum((totals - ratio * sizes)**2)`.
        units: How many independent units, such as rows or documents, the sums are over.
        size: `sum(sizes)`.
    """
    if units < 2:
        return None
    return math.sqrt(squared_residuals * units / (units - 1)) / size if size else math.nan

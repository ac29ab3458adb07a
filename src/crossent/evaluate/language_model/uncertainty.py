"""Standard errors. Tokens of one document are not independent, so the unit is the document."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossent.evaluate.standard_errors import residual_error


def ratio_error(totals: ArrayLike, sizes: ArrayLike) -> float | None:
    """The standard error of `sum(totals) / sum(sizes)`, by the delta method. None for one unit."""
    totals, sizes = np.asarray(totals, np.float64), np.asarray(sizes, np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        residuals = totals - totals.sum() / sizes.sum() * sizes
    return residual_error(float(np.sum(residuals**2)), len(sizes), float(sizes.sum()))


def unit_sums(by_document: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Each document's sum. A lone document of n tokens is cut into √n blocks of neighbours."""
    parts = [values for values in by_document if len(values)]
    if len(parts) == 1:
        parts = np.array_split(parts[0], math.isqrt(len(parts[0])))
    return np.array([values.sum() for values in parts], np.float64)

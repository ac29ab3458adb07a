"""Standard errors. Tokens of one document are not independent, so the unit is the document."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def unit_sums(by_document: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Each document's sum. A lone document of n tokens is cut into √n blocks of neighbours."""
    parts = [values for values in by_document if len(values)]
    if len(parts) == 1:
        parts = np.array_split(parts[0], math.isqrt(len(parts[0])))
    return np.array([values.sum() for values in parts], np.float64)

"""A program of a user who has no framework, for mypy and pyright to check. It is not run.

Each `type: ignore` marks a mistake that both must find, as they are told to report unused ones.
"""

from typing import Any, TypeAlias, assert_type

import numpy as np
from numpy.typing import NDArray

import crossent

Result: TypeAlias = NDArray[Any]

counts = np.array([[3, 1]], dtype=np.int64)
assert_type(crossent.information(0.5), Result)
assert_type(crossent.softmax([3.0, 1.0]), Result)
assert_type(crossent.entropy(counts, normalize=True), Result)
assert_type(crossent.softmax_cross_entropy_and_grad([[3, 1]], [0]), tuple[Result, Result])
assert_type(crossent.token_stats(counts, [0]), crossent.TokenStats[Result])
assert_type(crossent.linear_cross_entropy_and_stats(counts, counts, [0])[1].argmax, Result)

crossent.softmax(None)  # type: ignore
crossent.softmax(counts).backward()  # type: ignore
crossent.softmax(counts, softcap="30")  # type: ignore
crossent.softmax_cross_entropy(counts, [0], weight=[1.0])  # type: ignore
crossent.softmax_cross_entropy(counts, [0], reduction="average")  # type: ignore

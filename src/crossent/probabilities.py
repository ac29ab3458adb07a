"""Information, entropy, cross-entropy and KL divergence of probabilities."""

import math
from typing import Any

import numpy as np

from crossent.core.checks import (
    check_distributions,
    check_pair,
    check_probabilities,
    classes_last,
    real,
)
from crossent.core.framework import Framework
from crossent.core.options import unit_of
from crossent.core.results import in_unit
from crossent.core.tile import Array, Named
from crossent.frameworks import adopt, without_autograph


@without_autograph
def information(p: Any, *, base: float = math.e) -> Array:
    """The surprise of an outcome of probability `p`: `-log p`, element by element.

    >>> information([1.0, 0.5, 0.125, 0.0], base=2)
    array([ 0.,  1.,  3., inf])
    """
    framework, p = adopt(p)
    xp, unit, p = framework.xp, unit_of(base), real(framework, "p", p)
    wide = framework.cast(p, framework.result_type(p))

    def surprise(possible: Array) -> Array:
        # Subtracting keeps a certain outcome's 0 from being -0.
        return 0.0 - (
            xp.log2(possible) if base == 2 else in_unit(framework, xp.log(possible), unit)
        )

    if (seen := framework.host(wide, wait=True)) is None:
        wide = xp.where(wide > 1.0, math.nan, wide)
    elif seen.size and seen.min() > 0 and seen.max() <= 1:
        return framework.cast(surprise(wide), p.dtype)
    else:
        check_probabilities(seen)
    impossible = wide == 0.0
    found = xp.where(impossible, math.inf * unit, surprise(xp.where(impossible, 1.0, wide)))
    return framework.cast(found, p.dtype)


@without_autograph
def entropy(p: Any, *, axis: int = -1, base: float = math.e, normalize: bool = False) -> Array:
    """The expected information of each distribution: `-sum(p log p)`.

    With `normalize=True`, `p` holds counts.

    >>> print(f"{entropy([3, 2, 2, 1], base=2, normalize=True):.6f}")
    1.905639
    """
    framework, p = adopt(p)
    return _measure(framework, "entropy", {"p": p}, axis, base, normalize)


@without_autograph
def cross_entropy(
    p: Any, q: Any, *, axis: int = -1, base: float = math.e, normalize: bool = False
) -> Array:
    """The expected information of outcomes from `p` to one who believes `q`: `-sum(p log q)`.

    For a model's logits, use `softmax_cross_entropy`.

    >>> print(cross_entropy([1, 0], [0.25, 0.75], base=2))
    2.0
    """
    framework, p = adopt(p, q)
    pair = {"p": p, "q": framework.asarray(q, p)}
    return _measure(framework, "cross_entropy", pair, axis, base, normalize)


@without_autograph
def kl_divergence(
    p: Any, q: Any, *, axis: int = -1, base: float = math.e, normalize: bool = False
) -> Array:
    """What believing `q` costs beyond the entropy of `p`: `sum(p log(p / q))`.

    >>> print(f"{kl_divergence([0.5, 0.5], [0.25, 0.75], base=2):.6f}")
    0.207519
    """
    framework, p = adopt(p, q)
    pair = {"p": p, "q": framework.asarray(q, p)}
    return _measure(framework, "divergence", pair, axis, base, normalize)


def _measure(
    framework: Framework, measure: str, arrays: Named, axis: int, base: float, normalize: bool
) -> Array:
    unit = unit_of(base)
    if "q" in arrays:
        check_pair(arrays["p"], arrays["q"])
    inputs = {}
    for name, array in arrays.items():
        inputs[name] = classes_last(framework, name, real(framework, name, array), axis)
        if not normalize:
            inputs[f"{name}_tolerance"] = _tolerance(framework, inputs[name])
    result = framework.measure(inputs, (measure,))[measure]

    # The kernel gives NaN for a row that is no distribution. Only then is the cause looked for.
    seen = framework.host(result, wait=True)
    if seen is not None and (suspects := np.isnan(seen)).any():
        for name in arrays:
            rows = framework.xp.astype(inputs[name], result.dtype, copy=False)
            tolerance = inputs.get(f"{name}_tolerance")
            check_distributions(name, framework.host(rows, wait=True), suspects, tolerance)
    return in_unit(framework, result, unit)


def _tolerance(framework: Framework, rows: Array) -> float:
    """How far a sum may be from 1: 1e-3, or what rounding and underflow do to a 16-bit type."""
    epsilon, smallest_normal = framework.precision(rows)
    return max(1e-3, 4 * epsilon + (rows.shape[-1] or 0) * epsilon * smallest_normal / 2)

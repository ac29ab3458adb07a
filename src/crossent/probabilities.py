"""Information, entropy, cross-entropy and divergences of probabilities."""

import math
from typing import Any

from crossent.arguments import probabilities as read
from crossent.arguments.axes import Axis
from crossent.formulas.operands import Array
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, without_autograph


@without_autograph
def information(p: Any, *, base: float = math.e) -> Array:
    """The surprise of an outcome of probability `p`: `-log p`, element by element.

    >>> information([1.0, 0.5, 0.125, 0.0], base=2)
    array([ 0.,  1.,  3., inf])
    """
    return evaluate(read.information, (p,), (base,))


@without_autograph
def entropy(
    p: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> Array:
    """The expected information of each distribution: `-sum(p log p)`.

    With `normalize=True`, `p` holds counts.

    >>> print(f"{entropy([3, 2, 2, 1], base=2, normalize=True):.6f}")
    1.905639
    """
    return evaluate(read.entropy, (p,), (axis, keepdims, base, normalize))


@without_autograph
def cross_entropy(
    p: Any,
    q: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> Array:
    """The expected information of outcomes from `p` to one who believes `q`: `-sum(p log q)`.

    Either may be one distribution, held against each row of the other. For a model's logits, use
    `softmax_cross_entropy`.

    >>> print(cross_entropy([1, 0], [0.25, 0.75], base=2))
    2.0
    """
    return evaluate(
        read.cross_entropy, (p, by_label(q, p, axis)), (axis, keepdims, base, normalize)
    )


@without_autograph
def kl_divergence(
    p: Any,
    q: Any,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> Array:
    """What believing `q` costs beyond the entropy of `p`: `sum(p log(p / q))`.

    >>> print(f"{kl_divergence([0.5, 0.5], [0.25, 0.75], base=2):.6f}")
    0.207519
    """
    return evaluate(read.divergence, (p, by_label(q, p, axis)), (axis, keepdims, base, normalize))


@without_autograph
def js_divergence(
    p: Any,
    q: Any,
    beta: float = 0.5,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> Array:
    """The Jensen-Shannon divergence of two distributions, such as two histograms.

    It is `beta * KL(p, m) + (1 - beta) * KL(q, m)`, for `m = beta * p + (1 - beta) * q`. Unlike the
    KL divergence it is always finite. SciPy's `jensenshannon` is its square root.

    Args:
        p, q: Probabilities, and not logits; for those, use `softmax_js_divergence`. Either may be
            one distribution, which is compared with each row of the other.
        beta: The share of `p` in the mixture, strictly between 0 and 1.
        axis: The axis or axes of the classes.
        keepdims: Keep those axes, with size 1.
        base: The base of the logarithm: 2 gives bits.
        normalize: `p` and `q` hold counts, which are divided by their sums.

    Returns:
        One divergence for each pair of distributions.

    Raises:
        ValueError: If a row is no distribution, or the shapes do not fit.

    >>> print(f"{js_divergence([3, 1], [1, 3], base=2, normalize=True):.6f}")
    0.188722
    """
    options = beta, axis, keepdims, base, normalize
    return evaluate(read.jensen_shannon, (p, by_label(q, p, axis)), options)

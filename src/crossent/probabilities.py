"""Information, entropy, cross-entropy and divergences of probabilities."""

from __future__ import annotations

import math

from crossent.arguments import probabilities as read
from crossent.arguments.axes import Axis
from crossent.array_types import ArrayLike, ArrayT
from crossent.frameworks.conversion import by_label
from crossent.frameworks.dispatch import evaluate, without_autograph


@without_autograph
def information(p: ArrayLike[ArrayT], *, base: float = math.e) -> ArrayT:
    """The information, or surprise, of an outcome of probability `p`: `-log p`.

    Args:
        p: Probabilities from 0 to 1, in any shape. They need not sum to 1.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.

    Returns:
        The information of each element, in the shape of `p`. That of probability 0 is inf.

    Raises:
        ValueError: A value is outside 0 to 1.

    Example:
        >>> information([1.0, 0.5, 0.125, 0.0], base=2)
        array([ 0.,  1.,  3., inf])
    """
    return evaluate(read.information, (p,), (base,))


@without_autograph
def entropy(
    p: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> ArrayT:
    """The entropy of a distribution, which is its average information: `-sum(p log p)`.

    Args:
        p: Probabilities that sum to 1 along `axis`. For a model's logits, use `softmax_entropy`.
        axis: The axis of the classes. A tuple joins several axes, and None joins all. The default
            is the last, where `scipy.stats.entropy` takes the first.
        keepdims: Keep the class axes in the result, with size 1.
        base: The base of the logarithm, which sets the unit: e gives nats, and 2 gives bits.
        normalize: Take the input as counts, and divide each distribution by its sum.

    Returns:
        One entropy for each distribution: the shape of `p` without `axis`.

    Raises:
        ValueError: A value is negative, or a distribution's sum is more than 1e-3 from 1 (with
            `normalize`, is 0 or infinite). Traced code, which cannot raise, gives NaN.

    Example:
        >>> print(entropy([0.5, 0.5], base=2))
        1.0
        >>> print(f"{entropy([3, 2, 2, 1], base=2, normalize=True):.6f}")
        1.905639
    """
    return evaluate(read.entropy, (p,), (axis, keepdims, base, normalize))


@without_autograph
def cross_entropy(
    p: ArrayLike[ArrayT],
    q: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> ArrayT:
    """The average surprise of outcomes from `p` to one who believes `q`: `-sum(p log q)`.

    This takes probabilities, with the truth first. It is not PyTorch's function of the same name:
    for logits and labels, use `softmax_cross_entropy`.

    Args:
        p: The true distributions, such as one-hot labels.
        q: The predicted distributions, shaped like `p`. Either may instead be one distribution,
            which is compared with each row of the other.
        axis, keepdims, base, normalize: As in `entropy`.

    Returns:
        One value for each pair of distributions. Nothing is clipped, so it is inf where `q` gives
        probability 0 to a class and `p` does not.

    Raises:
        ValueError: A row is no distribution, as in `entropy`, or the shapes do not fit.

    Example:
        >>> print(cross_entropy([1, 0], [0.25, 0.75], base=2))
        2.0
    """
    return evaluate(
        read.cross_entropy, (p, by_label(q, p, axis)), (axis, keepdims, base, normalize)
    )


@without_autograph
def kl_divergence(
    p: ArrayLike[ArrayT],
    q: ArrayLike[ArrayT],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> ArrayT:
    """The KL divergence: what believing `q` costs beyond the entropy of `p`, `sum(p log(p / q))`.

    It is not symmetric, so the order matters. PyTorch's `kl_div` takes the two in the other order,
    and `q` as logarithms.

    Args:
        p: The true or reference distributions. For logits, use `softmax_kl_divergence`.
        q: The approximations, shaped like `p`. Either may instead be one distribution, which is
            compared with each row of the other.
        axis, keepdims, base, normalize: As in `entropy`.

    Returns:
        One divergence for each pair of distributions. It is 0 if they are equal, and inf where `q`
        gives probability 0 to a class and `p` does not.

    Raises:
        ValueError: A row is no distribution, as in `entropy`, or the shapes do not fit.

    Example:
        >>> fair, bent = [0.5, 0.5], [0.25, 0.75]
        >>> kl_divergence([fair, bent], [bent, fair], base=2).round(6)
        array([0.207519, 0.188722])
    """
    return evaluate(read.divergence, (p, by_label(q, p, axis)), (axis, keepdims, base, normalize))


@without_autograph
def js_divergence(
    p: ArrayLike[ArrayT],
    q: ArrayLike[ArrayT],
    beta: float = 0.5,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    base: float = math.e,
    normalize: bool = False,
) -> ArrayT:
    """The Jensen-Shannon divergence of two distributions, such as two histograms.

    It is `beta * KL(p, m) + (1 - beta) * KL(q, m)`, for `m = beta * p + (1 - beta) * q`. Unlike the
    KL divergence it is always finite. SciPy's `jensenshannon` is its square root.

    Args:
        p, q: Probabilities, and not logits; for those, use `softmax_js_divergence`. Either may be
            one distribution, which is compared with each row of the other.
        beta: The share of `p` in the mixture, strictly between 0 and 1.
        axis, keepdims, base, normalize: As in `entropy`.

    Returns:
        One divergence for each pair of distributions.

    Raises:
        ValueError: A row is no distribution, as in `entropy`; the shapes do not fit; or `beta` is
            out of range.

    Example:
        >>> print(f"{js_divergence([3, 1], [1, 3], base=2, normalize=True):.6f}")
        0.188722
    """
    options = beta, axis, keepdims, base, normalize
    return evaluate(read.jensen_shannon, (p, by_label(q, p, axis)), options)

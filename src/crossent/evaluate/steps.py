"""What `crossent explain` computes: every intermediate value of a hand calculation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import crossent

# Up to here the exponentials are shown as a textbook shows them, with no maximum taken off.
_LARGEST_PLAIN_LOGIT = 20.0


@dataclass(frozen=True)
class SoftmaxSteps:
    """The steps from logits to softmax and, given a target, to the loss and its gradient.

    Attributes:
        logits: The logits as given.
        shift: What is subtracted from them first: the largest if it is beyond ±20, and otherwise 0.
        exponentials: `exp(logit - shift)` for each class.
        sum: The sum of the exponentials.
        softmax: Each exponential divided by that sum.
        entropy: The entropy of the softmax.
        target: The true class. Without one, this and the next two are `None`.
        cross_entropy: The loss, `-log(softmax[target])`.
        gradient: The derivative of the loss in nats by each logit.
    """

    logits: list[float]
    shift: float
    exponentials: list[float]
    sum: float
    softmax: list[float]
    entropy: float
    target: int | None = None
    cross_entropy: float | None = None
    gradient: list[float] | None = None


@dataclass(frozen=True)
class SigmoidSteps:
    """The steps from one logit to the probability of a yes and, given a target, to the loss.

    Attributes:
        logit: The logit as given.
        sigmoid: The probability of a yes.
        complement: The probability of a no.
        entropy: The entropy of those two.
        target: 1 for yes or 0 for no. Without one, this and the next two are `None`.
        cross_entropy: The loss, which is minus the logarithm of the target's probability.
        gradient: The derivative of the loss in nats by the logit.
    """

    logit: float
    sigmoid: float
    complement: float
    entropy: float
    target: int | None = None
    cross_entropy: float | None = None
    gradient: float | None = None


@dataclass(frozen=True)
class DistributionSteps:
    """The steps from probabilities to entropy and, given `q`, to cross-entropy and KL divergence.

    Attributes:
        p: The true probabilities.
        information: `-log p` for each outcome.
        entropy_terms: `-p log p` for each outcome.
        entropy: The sum of those terms.
        maximum: The entropy if all outcomes were equally likely.
        q: The predicted probabilities. Without them, this and all that follow are `None`.
        q_information: `-log q` for each outcome.
        cross_entropy_terms: `-p log q` for each outcome.
        cross_entropy: The sum of those terms.
        kl_divergence: The cross-entropy minus the entropy.
    """

    p: list[float]
    information: list[float]
    entropy_terms: list[float]
    entropy: float
    maximum: float
    q: list[float] | None = None
    q_information: list[float] | None = None
    cross_entropy_terms: list[float] | None = None
    cross_entropy: float | None = None
    kl_divergence: float | None = None


def explain_softmax(
    logits: Sequence[float], target: int | None = None, *, base: float = math.e
) -> SoftmaxSteps:
    """Work through the softmax of one row of logits, and through its loss.

    Args:
        logits: One raw score for each class, where `-inf` masks a class. For probabilities, use
            `explain_distribution`.
        target: The true class, counted from 0. Without it there is no loss.
        base: The base of the logarithm: e for nats, 2 for bits. The gradient is always in nats.

    Returns:
        A `SoftmaxSteps` with each intermediate value.

    Raises:
        ValueError: If the largest logit is not finite, or `target` is not one of the classes.

    Example:
        >>> from crossent.evaluate import explain_softmax
        >>> steps = explain_softmax([3, 1, -3], target=0)
        >>> [round(p, 3) for p in steps.softmax], round(steps.cross_entropy, 6)
        ([0.879, 0.119, 0.002], 0.129109)
    """
    row = np.asarray(logits, dtype=np.float64)
    largest = float(row.max())
    if not math.isfinite(largest):
        raise ValueError("logits must be finite; -inf masks a class, but one class must remain")
    shift = largest if abs(largest) > _LARGEST_PLAIN_LOGIT else 0.0
    exponentials = [math.exp(logit - shift) for logit in row.tolist()]
    steps = SoftmaxSteps(
        logits=row.tolist(),
        shift=shift,
        exponentials=exponentials,
        sum=math.fsum(exponentials),
        softmax=crossent.softmax(row).tolist(),
        entropy=float(crossent.softmax_entropy(row, base=base)),
    )
    if target is None:
        return steps
    if not 0 <= target < len(row):
        raise ValueError(f"the target is {target}, but the classes are 0 to {len(row) - 1}")
    nats, gradient = crossent.softmax_cross_entropy_and_grad(row[None], np.array([target]))
    return replace(
        steps,
        target=target,
        cross_entropy=float(nats) / math.log(base),
        gradient=gradient[0].tolist(),
    )


def explain_sigmoid(
    logit: float, target: int | None = None, *, base: float = math.e
) -> SigmoidSteps:
    """Work through the sigmoid of one logit, and through its binary cross-entropy.

    Args:
        logit: The log-odds of a yes, and not its probability.
        target: 1 if the answer is yes, and 0 if it is no. Without it there is no loss.
        base: The base of the logarithm: e for nats, 2 for bits. The gradient is always in nats.

    Returns:
        A `SigmoidSteps` with each intermediate value.

    Raises:
        ValueError: If the logit is not finite, or `target` is neither 0 nor 1.

    Example:
        >>> from crossent.evaluate import explain_sigmoid
        >>> steps = explain_sigmoid(2.0, target=1)
        >>> round(steps.sigmoid, 6), round(steps.cross_entropy, 6)
        (0.880797, 0.126928)
    """
    if not math.isfinite(logit):
        raise ValueError("a single logit must be finite")
    both = np.array([0.0, logit])  # The sigmoid is the softmax of the logit beside 0.
    no, yes = crossent.softmax(both).tolist()
    steps = SigmoidSteps(logit, yes, no, float(crossent.softmax_entropy(both, base=base)))
    if target is None:
        return steps
    if target not in (0, 1):
        raise ValueError(f"the target is {target}, but that of a single logit is 0 or 1")
    nats, gradient = crossent.sigmoid_cross_entropy_and_grad(both[1:], np.array([target]))
    loss = float(nats) / math.log(base)
    return replace(steps, target=target, cross_entropy=loss, gradient=float(gradient[0]))


def explain_distribution(
    p: Sequence[float],
    q: Sequence[float] | None = None,
    *,
    normalize: bool = False,
    base: float = math.e,
) -> DistributionSteps:
    """Work through the entropy of `p`, and through the cost of predicting `q` for it.

    Args:
        p: The true probabilities, which must sum to 1 within 0.001.
        q: The predicted probabilities of the same outcomes. Swapping the two changes the result.
        normalize: Divide `p` and `q` by their sums, so that they may be counts.
        base: The base of the logarithm: e for nats, 2 for bits.

    Returns:
        A `DistributionSteps` with each intermediate value.

    Raises:
        ValueError: If `p` or `q` is not a distribution, or their lengths differ.

    Example:
        >>> from crossent.evaluate import explain_distribution
        >>> steps = explain_distribution([0.5, 0.5], [0.25, 0.75], base=2)
        >>> round(steps.entropy, 6), round(steps.kl_divergence, 6)
        (1.0, 0.207519)
    """
    true = _distribution(p, "p", normalize)
    information = crossent.information(true, base=base)
    steps = DistributionSteps(
        p=true.tolist(),
        information=information.tolist(),
        entropy_terms=_weighted(true, information),
        entropy=float(crossent.entropy(true, base=base)),
        maximum=math.log(len(true), base),
    )
    if q is None:
        return steps
    if len(q) != len(p):
        raise ValueError(f"p has {len(p)} outcomes, but q has {len(q)}")
    predicted = _distribution(q, "q", normalize)
    q_information = crossent.information(predicted, base=base)
    return replace(
        steps,
        q=predicted.tolist(),
        q_information=q_information.tolist(),
        cross_entropy_terms=_weighted(true, q_information),
        cross_entropy=float(crossent.cross_entropy(true, predicted, base=base)),
        kl_divergence=float(crossent.kl_divergence(true, predicted, base=base)),
    )


def _distribution(values: Sequence[float], name: str, normalize: bool) -> NDArray[np.float64]:
    for value in values:
        if not 0 <= value < math.inf:
            raise ValueError(
                f"{name} holds {value:g}, which is no probability; logits go in --logits"
            )
    total = sum(values)
    if not 0 < total < math.inf:
        raise ValueError(f"{name} sums to {total:g}, not 1")
    if abs(total - 1) > 1e-3 and not normalize:
        raise ValueError(f"{name} sums to {total:g}, not 1; --normalize divides it by its sum")
    return np.asarray(values, dtype=np.float64) / (total if normalize else 1)


def _weighted(p: NDArray[np.float64], information: NDArray[np.float64]) -> list[float]:
    """Return each outcome's term of the mean. One that never happens adds 0, not NaN."""
    terms: list[float] = (p * np.where(p > 0, information, 0)).tolist()
    return terms

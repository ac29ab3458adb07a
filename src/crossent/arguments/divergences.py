"""What the divergences of logits and of hidden states have in common."""

from typing import NamedTuple

from crossent.arguments.argument import Argument
from crossent.arguments.axes import Axes
from crossent.arguments.options import number
from crossent.arguments.recipe import Inputs
from crossent.formulas.divergence import DIVERGENCE
from crossent.formulas.mixture import BETA, JENSEN_SHANNON, ONE_MINUS_BETA
from crossent.formulas.operands import MASK, Measure


class Mixture(NamedTuple):
    """The distribution `beta * p + (1 - beta) * q` of a Jensen-Shannon divergence."""

    beta: float


def read_divergence(
    axes: Axes, mask: Argument | None, mixture: Mixture | None, kl_name: str
) -> tuple[Measure, Inputs]:
    """The Jensen-Shannon divergence if there is a `mixture`, and otherwise the KL divergence."""
    inputs: Inputs = {}
    if mask is not None:
        if mask.kind != "b":
            raise ValueError(f"mask must hold booleans, such as `labels != -100`; got {mask.dtype}")
        inputs = {MASK: axes.per_row("mask", mask)}
    if mixture is None:
        return DIVERGENCE, inputs
    return JENSEN_SHANNON, {**inputs, **read_beta(mixture.beta, kl_name)}


def read_beta(beta: float, kl_name: str) -> Inputs:
    """The mixture's two weights. `kl_name` is the function that an error suggests instead."""
    beta = number("beta", beta, 0.0, 1.0)
    if not 0.0 < beta < 1.0:
        raise ValueError(f"beta={beta:g} makes the divergence 0; use {kl_name}, which is its limit")
    return {BETA: beta, ONE_MINUS_BETA: 1.0 - beta}


def check_vocabularies(noun: str, p: Argument, q: Argument, axis: int) -> None:
    """Refuse two sides with different class counts, and say how to cut the longer one."""
    sizes = {"p": p.shape[axis], "q": q.shape[axis]}
    if None in sizes.values() or sizes["p"] == sizes["q"]:
        return
    longer, common = ("p", sizes["q"]) if sizes["p"] > sizes["q"] else ("q", sizes["p"])
    before = "..., " if axis == len(p.shape) - 1 else ":, " * axis
    raise ValueError(
        f"shape mismatch: p_{noun} has shape {p.shape} and q_{noun} has shape {q.shape}. If the "
        f"first {common} classes are the same tokens, pass {longer}_{noun}[{before}:{common}]"
    )

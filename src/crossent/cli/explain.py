"""`crossent explain`: a hand calculation, step by step."""

import math
from typing import Annotated

import typer

from crossent.cli.options import JsonOption, Unit, UnitOption, parse_numbers
from crossent.cli.render import number, print_facts, print_json, print_line, print_table
from crossent.evaluate.steps import (
    DistributionSteps,
    SigmoidSteps,
    SoftmaxSteps,
    explain_distribution,
    explain_sigmoid,
    explain_softmax,
)


def explain(
    logits: Annotated[
        str | None, typer.Option(metavar="LIST", help="One logit a class, such as 3,1,-3.")
    ] = None,
    target: Annotated[
        int | None, typer.Option(metavar="CLASS", help="The true class, counted from 0.")
    ] = None,
    p: Annotated[
        str | None, typer.Option(metavar="LIST", help="The true probabilities, such as 1/4,3/4.")
    ] = None,
    q: Annotated[
        str | None, typer.Option(metavar="LIST", help="The predicted probabilities.")
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Divide --p and --q by their sums.")
    ] = False,
    unit: UnitOption = Unit.BITS,
    as_json: JsonOption = False,
) -> None:
    """Show a calculation step by step.

    From --logits and --target: softmax, the loss and its gradient; or the sigmoid, for one logit
    and a target of 0 or 1. From --p: information and entropy, and with --q cross-entropy and KL
    divergence.
    """
    steps: SoftmaxSteps | SigmoidSteps | DistributionSteps
    if logits is not None and p is None and q is None:
        if len(row := parse_numbers(logits, "--logits")) == 1:
            steps = explain_sigmoid(row[0], target, base=unit.base)
        else:
            steps = explain_softmax(row, target, base=unit.base)
    elif p is not None and logits is None and target is None:
        predicted = None if q is None else parse_numbers(q, "--q")
        steps = explain_distribution(
            parse_numbers(p, "--p"), predicted, normalize=normalize, base=unit.base
        )
    else:
        raise ValueError(
            "give either logits (--logits 3,1,-3 --target 0) "
            "or probabilities (--p 0.5,0.5, with or without --q 0.9,0.1)"
        )

    if as_json:
        print_json({k: v for k, v in vars(steps).items() if v is not None}, unit=unit)
    elif isinstance(steps, SoftmaxSteps):
        _print_softmax(steps, unit)
    elif isinstance(steps, SigmoidSteps):
        _print_sigmoid(steps, unit)
    else:
        _print_distribution(steps, unit)


def _print_softmax(steps: SoftmaxSteps, unit: Unit) -> None:
    exponential = f"exp(logit - {steps.shift:g})" if steps.shift > 0 else "exp(logit)"
    if steps.shift < 0:
        exponential = f"exp(logit + {-steps.shift:g})"
    columns = {"logit": steps.logits, exponential: steps.exponentials, "softmax": steps.softmax}
    if steps.gradient is not None:
        columns["gradient"] = steps.gradient
    _print_columns("class", columns, steps.target)

    facts = [
        ("sum", f"sum of {exponential} = {number(steps.sum)}"),
        ("softmax", f"{exponential} / {number(steps.sum)}"),
        ("entropy", _amount(steps.entropy, unit)),
    ]
    if steps.shift:
        facts.insert(0, ("shift", "the largest logit is taken off: softmax stays the same"))
    if steps.target is not None and steps.cross_entropy is not None:
        probability = number(steps.softmax[steps.target])
        facts += [
            ("cross-entropy", f"-log({probability}) = {_amount(steps.cross_entropy, unit)}"),
            ("gradient", "softmax - one-hot(target), for the loss in nats"),
        ]
    print_facts(facts)


def _print_sigmoid(steps: SigmoidSteps, unit: Unit) -> None:
    facts = [
        ("p(1)", f"sigmoid = 1 / (1 + exp({0.0 - steps.logit:g})) = {number(steps.sigmoid)}"),
        ("p(0)", f"1 - sigmoid = {number(steps.complement)}"),
        ("entropy", _amount(steps.entropy, unit)),
    ]
    if steps.cross_entropy is not None and steps.gradient is not None:
        probability = number(steps.sigmoid if steps.target else steps.complement)
        facts += [
            ("cross-entropy", f"-log({probability}) = {_amount(steps.cross_entropy, unit)}"),
            ("gradient", f"sigmoid - target = {number(steps.gradient)}, for the loss in nats"),
        ]
    print_facts(facts)


def _print_distribution(steps: DistributionSteps, unit: Unit) -> None:
    columns = {
        "p": steps.p,
        "-log p": steps.information,
        "-p log p": steps.entropy_terms,
        "q": steps.q,
        "-log q": steps.q_information,
        "-p log q": steps.cross_entropy_terms,
    }
    print_line(f"Information is in {unit}.")
    print_line()
    _print_columns("outcome", {k: v for k, v in columns.items() if v is not None})

    facts = [
        ("entropy", f"sum of -p log p = {_amount(steps.entropy, unit)}"),
        ("maximum", f"log({len(steps.p)}) = {_amount(steps.maximum, unit)}"),
    ]
    if steps.cross_entropy is not None and steps.kl_divergence is not None:
        facts += [
            ("cross-entropy", f"sum of -p log q = {_amount(steps.cross_entropy, unit)}"),
            ("KL divergence", f"cross-entropy - entropy = {_amount(steps.kl_divergence, unit)}"),
        ]
    print_facts(facts)


def _print_columns(title: str, columns: dict[str, list[float]], target: int | None = None) -> None:
    rows = [
        [f"{index} (target)" if index == target else str(index), *map(number, values)]
        for index, values in enumerate(zip(*columns.values(), strict=True))
    ]
    print_table([title, *columns], rows)
    print_line()


def _amount(value: float, unit: Unit) -> str:
    """Return an amount of information as text in the chosen unit, and then in bits and nats."""
    units = dict.fromkeys([unit, Unit.BITS, Unit.NATS])
    return " = ".join(f"{number(value * math.log(unit.base, to.base))} {to}" for to in units)

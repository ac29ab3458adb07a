"""How frameworks differentiate kernels, in terms of further kernels."""

from collections.abc import Collection
from functools import cache

from crossent.arrays import Arrays
from crossent.formulas.arithmetic import is_finite
from crossent.formulas.layers import as_logits
from crossent.formulas.losses import Cost
from crossent.formulas.operands import CLASS_WEIGHTS, WEIGHTS, Gradient, Kind, Operand, Values
from crossent.formulas.rows import COUNTED
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import differentiated, reached
from crossent.kernels.stages import Results, Run

WEIGHINGS = (WEIGHTS, CLASS_WEIGHTS)


def pull_back(
    arrays: Arrays,
    run: Run,
    inputs: Values,
    saved: Values,
    upstream: Values,
    by: Collection[Operand],
) -> Results:
    """Gradients by some inputs, from those by some measures. One that is zero is left out.

    `saved` holds any of what `worth_saving` names.
    """
    given: Results = {**inputs}
    given.update((measure.gradient, value) for measure, value in upstream.items())
    plain, by_weights = _gradients(tuple(upstream), tuple(by))
    found = run(plain, {**given, **saved}) if plain else {}
    if by_weights:
        found |= run(by_weights, with_idle_rows(arrays, run, tuple(upstream), given))
    gradients = {}
    for operand in by:
        if (gradient := found.get(operand.gradient)) is not None:
            if operand.kind is Kind.PER_CLASS:
                gradient = arrays.total(gradient, tuple(range(len(gradient.shape) - 1)))
            if gradient.dtype != inputs[operand].dtype:
                gradient = arrays.xp.astype(gradient, inputs[operand].dtype)
            gradients[operand] = gradient
    return gradients


@cache
def _gradients(
    measures: tuple[Operand, ...], by: tuple[Operand, ...]
) -> tuple[tuple[Operand, ...], tuple[Operand, ...]]:
    """Those that are not zero: by anything but weights, and by weights."""
    live = [operand for operand in by if as_logits([operand])[0] in reached(measures)]
    return (
        tuple(operand.gradient for operand in live if operand not in WEIGHINGS),
        tuple(operand.gradient for operand in live if operand in WEIGHINGS),
    )


def with_idle_rows(arrays: Arrays, run: Run, wanted: Collection[Operand], inputs: Values) -> Values:
    """The inputs, with those rows of weight 0 counted whose loss is finite.

    They still add nothing to the loss, but they have a derivative by their weight.
    """
    measures = [*wanted, *differentiated(inputs)]
    costs = [operand for operand in reached(measures) if isinstance(operand, Cost)]
    if not costs or COUNTED in inputs or not any(operand in inputs for operand in WEIGHINGS):
        return inputs
    given = {o: value for o, value in inputs.items() if not isinstance(o, Gradient)}
    idle = run((costs[0], COUNTED), {o: v for o, v in given.items() if o not in WEIGHINGS})
    finite = idle[COUNTED] & is_finite(arrays.xp, idle[costs[0]])
    return {**inputs, COUNTED: run((COUNTED,), given)[COUNTED] | finite}


@cache
def worth_saving(
    measures: tuple[Operand, ...], given: tuple[Operand, ...], by: tuple[Operand, ...]
) -> tuple[Operand, ...]:
    """What the forward pass has anyway, and the backward pass would have to find again."""
    given, wanted = as_logits(given), as_logits(_gradients(measures, by)[0])
    full = [measure for measure in measures if measure.kind is Kind.FULL]
    backward = schedule_for(wanted, (*given, *full, *(one.gradient for one in measures)))
    both = schedule_for(as_logits(measures), given).gathered & backward.gathered
    return (*sorted(both), *(measure for measure in full if measure in backward.reads))

"""The backward pass of a kernel, as further kernels. Every framework's autograd uses it."""

from collections.abc import Collection
from functools import cache

from crossent.arrays import Arrays
from crossent.formulas.arithmetic import is_finite
from crossent.formulas.layers import as_logits
from crossent.formulas.losses import UnweightedLoss
from crossent.formulas.operands import CLASS_WEIGHTS, WEIGHTS, Gradient, Kind, Operand, Values
from crossent.formulas.rows import COUNTED
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import dependencies, differentiated
from crossent.kernels.stages import Results, Run

LOSS_WEIGHTS = (WEIGHTS, CLASS_WEIGHTS)


def pull_back(
    arrays: Arrays,
    run: Run,
    inputs: Values,
    saved: Values,
    upstream: Values,
    wrt: Collection[Operand],
) -> Results:
    """The gradients with respect to the inputs `wrt`, from the `upstream` gradients of some
    measures.

    A gradient that is zero is left out. `saved` holds any of what `worth_saving` names.
    """
    given: Results = {**inputs}
    given.update((measure.gradient, value) for measure, value in upstream.items())
    plain, by_weights = _gradients(tuple(upstream), tuple(wrt))
    found = run(plain, {**given, **saved}) if plain else {}
    if by_weights:
        found |= run(by_weights, with_zero_weight_rows(arrays, run, tuple(upstream), given))
    gradients = {}
    for operand in wrt:
        if (gradient := found.get(operand.gradient)) is not None:
            if operand.kind is Kind.PER_CLASS:
                gradient = arrays.total(gradient, tuple(range(len(gradient.shape) - 1)))
            if gradient.dtype != inputs[operand].dtype:
                gradient = arrays.xp.astype(gradient, inputs[operand].dtype)
            gradients[operand] = gradient
    return gradients


@cache
def _gradients(
    measures: tuple[Operand, ...], wrt: tuple[Operand, ...]
) -> tuple[tuple[Operand, ...], tuple[Operand, ...]]:
    """The gradients that are not zero: those of anything but the loss's weights, and of those."""
    nonzero = [operand for operand in wrt if as_logits([operand])[0] in dependencies(measures)]
    return (
        tuple(operand.gradient for operand in nonzero if operand not in LOSS_WEIGHTS),
        tuple(operand.gradient for operand in nonzero if operand in LOSS_WEIGHTS),
    )


def with_zero_weight_rows(
    arrays: Arrays, run: Run, wanted: Collection[Operand], inputs: Values
) -> Values:
    """The inputs, changed so that a row of weight 0 counts if its loss is finite.

    Such a row still adds nothing to the loss, but the gradient of its weight is not 0.
    """
    measures = [*wanted, *differentiated(inputs)]
    losses = [operand for operand in dependencies(measures) if isinstance(operand, UnweightedLoss)]
    if not losses or COUNTED in inputs or not any(operand in inputs for operand in LOSS_WEIGHTS):
        return inputs
    given = {o: value for o, value in inputs.items() if not isinstance(o, Gradient)}
    without_weights = run(
        (losses[0], COUNTED), {o: v for o, v in given.items() if o not in LOSS_WEIGHTS}
    )
    finite = without_weights[COUNTED] & is_finite(arrays.xp, without_weights[losses[0]])
    return {**inputs, COUNTED: run((COUNTED,), given)[COUNTED] | finite}


@cache
def worth_saving(
    measures: tuple[Operand, ...], given: tuple[Operand, ...], wrt: tuple[Operand, ...]
) -> tuple[Operand, ...]:
    """The statistics that the forward pass has anyway, and the backward pass would have to find."""
    given = as_logits(given)
    wanted = as_logits(_gradients(measures, wrt)[0])
    full = [measure for measure in measures if measure.kind is Kind.FULL]
    backward = schedule_for(wanted, (*given, *full, *(one.gradient for one in measures)))
    both = schedule_for(as_logits(measures), given).gathered & backward.gathered
    return (*sorted(both), *(measure for measure in full if measure in backward.reads))

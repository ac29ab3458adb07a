"""Kernels behind `custom_gradient`.

A measure's gradient is another kernel. Higher derivatives come from differentiating that one's
portable formulas, and forward mode from transposing it.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from crossent.arrays import is_number, primary_inputs
from crossent.formulas.operands import Array, Gradient, Operand, Values, ValueType
from crossent.frameworks.tensorflow import graphs, modes, native, standard
from crossent.frameworks.tensorflow.arrays import ARRAYS
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.stages import Results, Run

Operands = tuple[Operand, ...]


def run(wanted: Operands, inputs: Values, saved: Operands = ()) -> Results:
    """A differentiable `Run`. The inputs `saved` follow from the others, and only spare work."""
    is_eager = tf.executing_eagerly()
    back_end = _back_end(inputs)
    has_derivatives = not any(isinstance(result, Gradient) for result in wanted)
    if not is_eager:  # A gradient function can capture tensors of the graph it differentiates only.
        inputs = {
            o: value if is_number(value) else tf.identity(value) for o, value in inputs.items()
        }
    needed = {operand: value for operand, value in inputs.items() if operand not in saved}
    if is_eager and not has_derivatives and modes.is_recording():
        return standard.run(wanted, needed, smooth=True)
    wrt = tuple(
        operand
        for operand, value in inputs.items()
        if not is_number(value) and value.dtype.is_floating and operand not in saved
        if not is_eager or modes.is_watched(value)
    )
    real = tuple(result for result in wanted if result.value_type is ValueType.REAL)
    if not wrt or not real:
        return back_end(wanted, _stop_gradients(inputs, back_end))
    kept = worth_saving(real, tuple(inputs), wrt) if has_derivatives else ()
    results: Results = {}

    def forward(*_: Array) -> tuple[list[Array], Callable[..., list[Array]]]:
        asked = tuple(dict.fromkeys((*wanted, *kept)))
        results.update(back_end(asked, _stop_gradients(inputs, back_end)))
        if has_derivatives:
            pull = partial(_pull_back, needed, {operand: results[operand] for operand in kept}, wrt)
        else:
            pull = partial(_differentiate_formulas, needed, wrt)

        def backward(*gradients: Array) -> list[Array]:
            pairs = zip(real, gradients, strict=True)
            # A gradient may be sparse, and is made dense.
            return pull({r: tf.convert_to_tensor(g) for r, g in pairs if g is not None})

        return [results[result] for result in real], backward

    found = tf.custom_gradient(forward)(*[inputs[operand] for operand in wrt])
    return results | dict(zip(real, found, strict=True))


def _back_end(inputs: Values) -> Run:
    if not tf.executing_eagerly():
        return graphs.run
    return native.run if "CPU" in primary_inputs(inputs)[0].device else standard.run


def _stop_gradients(inputs: Values, back_end: Run) -> Values:
    """Hide inputs from the tape, which would keep every intermediate of the portable formulas."""
    if back_end is native.run:
        return inputs
    return {o: v if is_number(v) else tf.stop_gradient(v) for o, v in inputs.items()}


def _pull_back(inputs: Values, saved: Values, wrt: Operands, upstream: Values) -> list[Array]:
    def with_saved(wanted: Operands, given: Values) -> Results:
        return run(wanted, given, tuple(saved))

    # Each gradient has a kernel of its own, so that a graph drops those that it does not use.
    return [pull_back(ARRAYS, with_saved, inputs, saved, upstream, [o]).get(o) for o in wrt]


def _differentiate_formulas(inputs: Values, wrt: Operands, upstream: Values) -> list[Array]:
    """Differentiate a gradient in a graph.

    One tensor may be two inputs, so each gets its own node.
    """
    sources = {operand: tf.identity(inputs[operand]) for operand in wrt}
    results = standard.run(tuple(upstream), {**inputs, **sources}, smooth=True)
    found: list[Array] = tf.gradients(
        [*results.values()], [*sources.values()], [*upstream.values()]
    )
    return found

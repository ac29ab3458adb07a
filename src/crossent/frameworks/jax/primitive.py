"""A kernel as a primitive of JAX, with its rules for lowering, differentiation and batching."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from crossent.arrays import primary_inputs
from crossent.formulas.operands import Array, Gradient, Kind, Measure, Operand, Values, ValueType
from crossent.formulas.schedule import schedule_for
from crossent.formulas.scopes import dependencies
from crossent.frameworks.jax import lowering
from crossent.frameworks.jax.arrays import ARRAYS
from crossent.frameworks.jax.linear_maps import (
    LinearMap,
    Shapes,
    differentiate,
    in_front,
    new_primitive,
)
from crossent.kernels import portable
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.stages import Results, run_in_stages

Operands = tuple[Operand, ...]


class _KernelCall(NamedTuple):
    """The static parameter of the primitive: which operands its arrays are, and which it gives."""

    wanted: Operands
    given: Operands
    saved: Operands
    """Those of `given` that follow from the others. They spare work, and have no derivative."""

    def inputs(self, arrays: Sequence[Array]) -> Results:
        return dict(zip(self.given, arrays, strict=True))

    def needed(self, arrays: Sequence[Array]) -> Results:
        """The inputs without those that were only saved."""
        return {o: array for o, array in self.inputs(arrays).items() if o not in self.saved}

    def smooth(self, *arrays: Array) -> list[Array]:
        """The same call in operations that JAX can transform by itself."""
        return [*run_smooth(self.wanted, self.needed(arrays)).values()]


def run(wanted: Operands, inputs: Values, saved: "Values | None" = None) -> Results:
    """A `Run` that passes through every transformation."""
    given = {**inputs, **(saved or {})}
    call = _KernelCall(wanted, tuple(given), tuple(saved or ()))
    return dict(zip(wanted, _KERNEL.bind(*given.values(), call=call), strict=True))


def run_smooth(wanted: Operands, inputs: Values) -> Results:
    found = portable.run_smooth(ARRAYS, wanted, inputs)
    return {result: found[result] for result in wanted}


def _shapes(arrays: Sequence[Array], call: _KernelCall) -> Shapes:
    inputs = call.inputs(arrays)
    shape = primary_inputs(inputs)[0].shape
    shapes = {Kind.SCALAR: (), Kind.PER_ROW: shape[:-1]}
    return tuple(
        (shapes.get(r.kind, shape), jax.dtypes.canonicalize_dtype(ARRAYS.result_type(r, inputs)))
        for r in call.wanted
    )


def _lower(context: mlir.LoweringRuleContext, *values: Any, call: _KernelCall, on_cpu: bool) -> Any:
    def compute(*arrays: Array) -> list[Array]:
        back_end = partial(lowering.run, context) if on_cpu else partial(portable.run, ARRAYS)
        found = back_end(call.wanted, call.inputs(arrays))
        pairs = zip(call.wanted, context.avals_out, strict=True)
        return [found[result].astype(aval.dtype) for result, aval in pairs]

    return mlir.lower_fun(compute)(context, *values)


def _differentiate(arrays: Sequence[Array], tangents: Sequence[Array], *, call: _KernelCall) -> Any:
    """A measure's rule is the transpose of its gradient's kernel, which `grad` transposes back."""
    if any(isinstance(result, Gradient) for result in call.wanted):
        results = _KERNEL.bind(*arrays, call=call)
        return results, differentiate(call.smooth, arrays, tangents)[1]
    inputs = call.inputs(arrays)
    varying = {o: t for o, t in call.inputs(tangents).items() if not isinstance(t, ad.Zero)}
    measures = tuple(
        r for r in call.wanted if isinstance(r, Measure) and r.value_type is ValueType.REAL
    )
    # JAX cannot transpose a scan whose result is used, and yet gets no cotangent.
    varying = {o: t for o, t in varying.items() if o in dependencies(measures)} or varying
    # A total depends on how rows are grouped, which `vmap` changes.
    saved = tuple(
        o for o in worth_saving(measures, call.given, (*varying,)) if o.kind is not Kind.SCALAR
    )
    results = run(tuple(dict.fromkeys((*call.wanted, *saved))), inputs)

    known = _KernelCall(measures, (*inputs, *saved), saved)
    push = LinearMap(
        partial(_push_forward, known, tuple(varying)),
        partial(_pull_back, known, tuple(varying)),
        len(known.given),
        _shapes(arrays, call._replace(wanted=measures)),
    )
    pushed = push(*arrays, *map(results.get, saved), *varying.values()) if measures else ()
    found = dict(zip(measures, pushed, strict=True))
    return [results[r] for r in call.wanted], [
        found[r] if r in found else ad.Zero(jax.typeof(results[r]).to_tangent_aval())
        for r in call.wanted
    ]


def _pull_back(
    call: _KernelCall, wrt: Operands, arrays: Sequence[Array], upstream: Sequence[Array]
) -> Any:
    """The backward pass, by crossent's kernels."""

    def run_with_saved(wanted: Operands, given: Values) -> Results:
        return run(wanted, given, {o: given[o] for o in call.saved if o in given})

    given = {m: one for m, one in zip(call.wanted, upstream, strict=True) if one is not None}
    saved = {operand: call.inputs(arrays)[operand] for operand in call.saved}
    return [
        *map(pull_back(ARRAYS, run_with_saved, call.needed(arrays), saved, given, wrt).get, wrt)
    ]


def _push_forward(
    call: _KernelCall, wrt: Operands, arrays: Sequence[Array], tangents: Sequence[Array]
) -> Any:
    """Forward mode, as the transpose of the backward pass."""

    def gradients(upstream: Values) -> Results:
        return pull_back(ARRAYS, run_smooth, call.needed(arrays), {}, upstream, wrt)

    shapes = zip(call.wanted, _shapes(arrays, call), strict=True)
    zeros = {result: jnp.zeros_like(arrays[0], dtype, shape) for result, (shape, dtype) in shapes}
    found, transposed = jax.vjp(gradients, zeros)
    (pushed,) = transposed({o: t for o, t in zip(wrt, tangents, strict=True) if o in found})
    return [pushed[result] for result in call.wanted]


def _batch(arrays: Sequence[Array], axes: tuple[Any, ...], *, call: _KernelCall) -> Any:
    """The rule for `vmap`. A batch is one more axis of rows, unless the call has totals."""
    operands = [*zip(call.given, arrays, axes, strict=True)]
    schedule = schedule_for(call.wanted, call.given)
    if any(operand.kind is Kind.PER_CLASS and axis is not None for operand, _, axis in operands):
        found = jax.vmap(call.smooth, tuple(axes))(*arrays)
    elif schedule.scalars or len(schedule.passes) > 1:
        found = jax.vmap(partial(_in_stages, call), tuple(axes))(*arrays)
    else:
        size = next(array.shape[axis] for _, array, axis in operands if axis is not None)
        primary = next(in_front(array, axis, size) for o, array, axis in operands if o.is_primary)
        rows = primary.shape[:-1]
        found = _KERNEL.bind(*[_as_rows(*operand, rows) for operand in operands], call=call)
    return found, [0] * len(found)


def _as_rows(operand: Operand, array: Array, axis: int | None, rows: tuple[int, ...]) -> Array:
    """Give an operand the batch axis. A scalar that differs along it gets a value for each row."""
    if axis is None and (
        operand.kind is Kind.PER_CLASS or (operand.kind is Kind.SCALAR and not array.ndim)
    ):
        return array
    array = in_front(array, axis, rows[0])
    return jax.lax.broadcast_in_dim(array, rows, (0,)) if array.ndim == 1 else array


def _in_stages(call: _KernelCall, *arrays: Array) -> list[Array]:
    def run_rows(program: Any, known: Values) -> Results:
        saved = {operand: known[operand] for operand in call.saved}
        return run((*program.per_row, *program.per_class), known, saved)

    found = run_in_stages(
        run_rows, partial(portable.reduce, ARRAYS), call.wanted, call.inputs(arrays)
    )
    return [found[result] for result in call.wanted]


_KERNEL = new_primitive("crossent", _shapes)
mlir.register_lowering(_KERNEL, partial(_lower, on_cpu=False))
mlir.register_lowering(_KERNEL, partial(_lower, on_cpu=True), platform="cpu")
ad.primitive_jvps[_KERNEL] = _differentiate
batching.primitive_batchers[_KERNEL] = _batch

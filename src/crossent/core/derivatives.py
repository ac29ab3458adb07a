"""The rules that frameworks use to differentiate kernels, in terms of further kernels."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from crossent.core.tile import Array, Named, Namespace, Task

Run: TypeAlias = Callable[[Named, Task], Named]

DIFFERENTIABLE_INPUTS = ("logits", "q_logits", "targets")


def pull_back(run: Run, inputs: Named, upstream: Named, by: Collection[str]) -> Named:
    """Gradients by some inputs, given those by some measures. A gradient of zero is left out.

    `inputs` may include the statistics of the forward pass.
    """
    inputs = inputs | {f"d_{name}": value for name, value in upstream.items()}
    check_differentiable(by, DIFFERENTIABLE_INPUTS)
    sees_logits = any(measure != "target_weight" for measure in upstream)
    return {
        name: run(inputs, Task(fill=f"{name}_gradient"))["out"]
        for name in by
        if sees_logits or name != "logits"
    }


def pull_back_fill(
    run: Run, xp: Namespace, inputs: Named, probabilities: Array | None, upstream: Array
) -> Array:
    """The gradient by the logits, given that by `log_softmax` or by `softmax`'s `probabilities`.

    sum(upstream * log p) is a cross-entropy with soft targets, and d p is p times d log p.
    """
    if probabilities is not None:
        wide = xp.float64 if upstream.dtype == xp.float64 else xp.float32
        upstream = xp.astype(upstream, wide, copy=False) * probabilities
    as_targets = {name: value for name, value in inputs.items() if name != "unit"}
    slope = {"soft_surprisal": -inputs.get("unit", 1.0)}
    return pull_back(run, as_targets | {"targets": upstream}, slope, ["logits"])["logits"]


def check_differentiable(names: Collection[str], differentiable: Collection[str]) -> None:
    for name in names:
        if name not in differentiable:
            raise NotImplementedError(f"with these options, crossent has no derivative by {name}")

"""Calls on PyTorch tensors: crossent's kernels behind autograd.

Forward mode, `torch.func`, second derivatives and exports take the portable path instead, which
PyTorch can differentiate by itself.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arguments.argument import Argument
from crossent.arguments.recipe import Reader, Recipe
from crossent.arrays import primary_inputs
from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.sides import P
from crossent.frameworks.engine import Engine
from crossent.frameworks.torch import back_ends, devices, modes, standard, triton_trial
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.frameworks.torch.autograd import differentiable
from crossent.frameworks.torch.layouts import describe
from crossent.kernels.linear.planning import can_pack
from crossent.kernels.stages import Kernel, Results


class _Torch(Engine):
    arrays = ARRAYS

    def signature(self, values: Sequence[Any]) -> list[Any] | None:
        first = values[0]
        if not modes.is_ordinary() or (found := describe(values, first)) is None:
            return None
        found += torch.is_grad_enabled(), _autocast_type(first), modes.accumulates_in_float16()
        return found

    def may_remember(self, values: Sequence[Array]) -> bool:
        return not triton_trial.may_be_postponed(values[0].device)

    def evaluate_once(self, read: Reader, values: Sequence[Any], options: tuple[Any, ...]) -> Any:
        if not modes.is_jit_tracing():
            return super().evaluate_once(read, values, options)
        with warnings.catch_warnings():  # Sizes are compared only to check them.
            warnings.filterwarnings("ignore", "Converting a tensor to a Python")
            return super().evaluate_once(read, values, options)

    def may_raise(self, like: Array, *, wait: bool) -> bool:
        is_real = modes.has_memory(like) and not modes.is_traced() and not modes.in_torch_func()
        return is_real and (wait or devices.is_on_host(like))

    def kernel(
        self, recipe: Recipe, wanted: tuple[Operand, ...], inputs: Values, out: Array
    ) -> Kernel:
        if recipe.linear is not None:
            scale = recipe.inputs.get(P.scale, 1.0)
            settings = recipe.linear._replace(
                # Autocast's type is noted now, as it may be off by the backward pass.
                product_type=_autocast_type(primary_inputs(inputs)[0]),
                may_pack=not isinstance(scale, Argument) and can_pack(scale),
            )
            recipe = recipe._replace(linear=settings)
        tracked: tuple[Operand, ...] = ()
        if recipe.is_differentiable and torch.is_grad_enabled():
            tracked = tuple(
                o for o, v in inputs.items() if isinstance(v, Tensor) and v.requires_grad
            )
        if out is not None and (tracked or modes.is_transformed()):
            raise ValueError("out= cannot be differentiated; leave it out, or use torch.no_grad()")
        if out is not None and out.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "out requires grad, and its history would not match its new values; "
                "pass out.detach(), or use torch.no_grad()"
            )

        if modes.is_transformed() or modes.is_exported():
            kernel = back_ends.kernel_for(standard, wanted, inputs, recipe.linear)
            return (
                kernel if recipe.is_differentiable or modes.is_transformed() else _detached(kernel)
            )
        if tracked:
            return differentiable(recipe, wanted, inputs, tracked)
        kernel = back_ends.kernel_for(back_ends.choose(inputs), wanted, inputs, recipe.linear, out)
        return kernel if out is None else _noting_the_write(kernel)


def _autocast_type(like: Tensor) -> torch.dtype | None:
    """The type that autocast would multiply in on this tensor's device, or None if it is off."""
    if like.is_cpu or like.is_cuda:  # These flags are quicker to read than the device.
        device = "cpu" if like.is_cpu else "cuda"
    elif not torch.amp.is_autocast_available(device := like.device.type):
        return None
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _detached(kernel: Kernel) -> Kernel:
    def run(inputs: Values, out: Array) -> Results:
        return kernel(
            {o: v.detach() if isinstance(v, Tensor) else v for o, v in inputs.items()}, out
        )

    return run


def _noting_the_write(kernel: Kernel) -> Kernel:
    """Tell autograd that `out` has changed, so that it refuses a backward pass that saved it."""

    def run(inputs: Values, out: Array) -> Results:
        torch.autograd.graph.increment_version(out)
        return kernel(inputs, out)

    return run


ENGINE = _Torch()

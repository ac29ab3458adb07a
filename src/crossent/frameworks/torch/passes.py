"""The forward and backward kernels of a differentiable call on tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from crossent.arguments.recipe import Recipe
from crossent.formulas.operands import Kind, Operand, Values
from crossent.formulas.picks import OF_OTHERS
from crossent.frameworks.torch import back_ends, devices, standard
from crossent.frameworks.torch.arrays import ARRAYS, dense
from crossent.frameworks.torch.layouts import check_storage, describe
from crossent.kernels.cache import remember
from crossent.kernels.derivatives import pull_back, worth_saving
from crossent.kernels.linear.saved import NOTHING, LinearKernel, Saved
from crossent.kernels.linear.strategy import Strategy
from crossent.kernels.stages import Results


class ForwardAndBackward:
    """The kernels of both passes of one kind of call, and what the first saves for the second."""

    def __init__(
        self,
        back_end: Any,
        recipe: Recipe,
        wanted: tuple[Operand, ...],
        inputs: Values,
        tracked: tuple[Operand, ...],
        strategy: Strategy,
    ) -> None:
        self.tracked, self.strategy, self.measures = tracked, strategy, recipe.measures
        self.gradients: tuple[Operand, ...] = tuple(operand.gradient for operand in tracked)
        self.types = [inputs[operand].dtype for operand in tracked]
        self.tensors = [operand for operand, value in inputs.items() if isinstance(value, Tensor)]
        self.numbers = [operand for operand in inputs if operand not in self.tensors]
        self.is_one_kernel = all(
            one.is_primary or one.kind is Kind.LAYER or one in OF_OTHERS for one in tracked
        )
        """Whether one kernel gives all the gradients. Those of the loss's weights take more."""

        self.seed: Results = {}
        """The upstream gradient of 1 that a forward pass is given, if it forms the gradients."""
        self.saved = self.tensors
        """The operands whose tensors autograd saves: the inputs, and then any statistics."""
        if strategy.gradients_in_forward:
            self.seed[wanted[0].gradient] = 1.0
            extra = self.gradients
        else:
            extra = worth_saving(self.measures, (*inputs,), tracked)
            self.saved = [*self.tensors, *extra]
        asked = tuple(dict.fromkeys((*wanted, *extra)))
        settings = strategy.settings
        self.forward = back_ends.pass_for(back_end, asked, {**inputs, **self.seed}, settings)

        self.saves_logits = bool(settings and settings.saves)
        self.overwrites_logits = bool(settings and settings.saves and settings.may_overwrite)
        self._recomputing = settings and settings._replace(saves="", returns_float32_sums=False)
        """A layer's settings for a backward pass that has no saved logits."""
        self._settings = settings if self.saves_logits else self._recomputing
        self._given = [*self.saved, *(measure.gradient for measure in self.measures)]
        self._primary_place = [operand.is_primary for operand in self.tensors].index(True)
        self._backward_kernels: dict[Any, LinearKernel] = {}

    def backward(
        self, tensors: Sequence[Any], numbers: Values, layer_saved: Saved, upstream: Sequence[Any]
    ) -> list[Any] | None:
        """The usual backward pass, whose kernel is cached; or None unless all tensors are plain.

        `tensors` are those of `saved`, and `upstream` has a gradient or None for each measure.
        """
        tensors = (*tensors, *upstream)
        # The layouts are read again, as hooks may have changed what was saved.
        layouts = describe(tensors, tensors[self._primary_place])
        layer_layouts: list[Any] | None = []
        if layer_saved.logits is not None:
            layer_layouts = describe(layer_saved[:-1], layer_saved.logits)
        if layouts is None or layer_layouts is None:
            return None
        inputs = {o: one for o, one in zip(self._given, tensors, strict=True) if one is not None}
        inputs |= numbers
        key = *layouts, *layer_layouts
        if (kernel := self._backward_kernels.get(key)) is None:
            kernel = back_ends.pass_for(devices, self.gradients, inputs, self._settings)
            remember(self._backward_kernels, key, kernel)
        results, _ = kernel(inputs, layer_saved)
        return [*map(results.get, self.gradients)]

    def general_backward(
        self,
        tensors: Sequence[Any],
        numbers: Values,
        layer_saved: Saved,
        gradients: Sequence[Any],
        *,
        is_transformed: bool,
    ) -> list[Any]:
        """The backward pass for any tensors, traced or not, and for any inputs.

        If it `is_transformed`, it is made of PyTorch's own operations. It then computes the
        statistics anew, as saved ones would be constants to a second derivative.
        """
        check_storage((*tensors, *layer_saved, *(() if is_transformed else gradients)))
        statistics = dict(zip(self.saved, map(dense, tensors), strict=False))
        inputs = {operand: statistics.pop(operand) for operand in self.tensors} | {**numbers}
        pairs = zip(self.measures, map(dense, gradients), strict=True)
        upstream = {measure: one for measure, one in pairs if one is not None}
        layer_saved = Saved._make((*map(dense, layer_saved[:-1]), layer_saved.row_count))
        if is_transformed:
            back_end = standard
            statistics = {}
        else:
            back_end = back_ends.choose({**inputs, **upstream})

        def run(wanted: tuple[Operand, ...], given: Values) -> Results:
            # Only the kernel of the layer's own gradients may use up the saved logits.
            saved = layer_saved if any(one.kind is Kind.LAYER for one in wanted) else NOTHING
            settings = self._recomputing if saved.logits is None else self._settings
            results, _ = back_ends.pass_for(back_end, wanted, given, settings)(given, saved)
            return results

        found = pull_back(ARRAYS, run, inputs, statistics, upstream, self.tracked)
        return [*map(found.get, self.tracked)]

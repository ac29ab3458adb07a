"""Cuts the inputs of a layer into those of a kernel, for some counted rows and some classes."""

from typing import Any

from crossent.arrays import is_number
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import (
    CLASS_WEIGHTS,
    FIRST_CLASS,
    LABELS,
    LOGITS,
    Array,
    Kind,
    Operand,
    Values,
    total,
)
from crossent.formulas.picks import IDS
from crossent.formulas.rows import COUNTED, LABEL_WEIGHT, OUT_OF_RANGE
from crossent.kernels.linear.device import as_factor, as_type
from crossent.kernels.linear.picked import PickedClasses
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.rows import CountedRows
from crossent.kernels.linear.saved import Saved
from crossent.kernels.linear.scaling import fit_to_float16
from crossent.kernels.linear.tile_products import Products
from crossent.kernels.stages import Results, compute_missing


class Tiles:
    """The inputs of one call, from which the inputs of each tile's kernel are cut."""

    def __init__(self, plan: LinearPlan, inputs: Values, known: Values, saved: Saved) -> None:
        """`known` has the options, and placeholders for the logits."""
        self.plan, self.device, self.inputs, self.saved = plan, plan.device, inputs, saved
        self.parts: Results = {}
        """The layers' hidden states, weights and biases, ready to be sliced."""
        for _, weight, bias, _ in plan.layers:
            narrow = plan.factor_type if plan.casts_weights_once else inputs[weight].dtype
            self.parts[weight] = as_type(self.device, inputs[weight], narrow)
            if bias in inputs:
                self.parts[bias] = as_type(self.device, inputs[bias], plan.sum_type)

        # These are found first. A tile could not tell them, as it sees only some of the classes.
        of_whole_rows: list[Operand] = [COUNTED]
        if LABELS in known:
            of_whole_rows.append(OUT_OF_RANGE)
        if LABELS in known and CLASS_WEIGHTS in known:
            of_whole_rows.append(LABEL_WEIGHT)
        if saved.row_count is None:
            of_whole_rows.append(total(COUNTED))
        self.known = compute_missing(self.device.run, of_whole_rows, known)
        # A GPU is idle from this wait until the first product.
        count = int(self.known.pop(total(COUNTED), saved.row_count))
        shape = tuple(inputs[LAYER.hidden].shape[:-1])
        self.rows = CountedRows(self.device, shape, self.known[COUNTED], count)
        self.parts |= self.factors()

        self.float16_scale = None
        """The factor by which the upstream gradients are scaled for float16, or None."""
        if plan.scales_gradient and count:
            self.known, self.float16_scale = fit_to_float16(plan, self.known, self.parts, self.rows)
        self.uniform, self.per_row = Results(), Results()
        for operand, value in self.known.items():
            if operand.kind is Kind.SCALAR or is_number(value):
                self.uniform[operand] = value
            elif operand.kind is Kind.PER_ROW:
                self.per_row[operand] = self.rows.of(operand, value)
        self.picked = (
            PickedClasses(self.rows, plan.wanted, self.known) if IDS in self.known else None
        )

    def factors(self) -> Results:
        """The hidden states as matrices. Each tile gathers its own rows, which bounds the copy."""
        return {hidden: self.rows.flat(self.inputs[hidden]) for hidden, *_ in self.plan.layers}

    def index(self, rows: slice) -> Any:
        """Where some counted rows are among the hidden states of `factors`."""
        return self.rows.index(rows)

    def like_input(self, part: Operand, gradient: Array) -> Array:
        """Give the gradient of a part the shape of that part."""
        return gradient.reshape(self.inputs[part].shape)

    def hidden(self, rows: slice) -> Results:
        """The hidden states of some counted rows, as factors for a product."""
        index = self.index(rows)
        dtype = self.plan.factor_type
        return {
            layer.hidden: as_factor(self.device, self.parts[layer.hidden][index], dtype)
            for layer in self.plan.layers
        }

    def inputs_of(self, products: Products, hidden: Values, rows: slice, classes: slice) -> Results:
        """Multiply out one tile of logits, and give it with the rest of its kernel's inputs."""
        tile = {
            layer.side.logits: products.logits(layer, hidden[layer.hidden], classes)
            for layer in self.plan.layers
        }
        if self.picked:
            self.picked.take(tile[LOGITS], rows, self.in_vocabulary(classes).start)
        return tile | self.options(rows, classes)

    def options(self, rows: slice, classes: slice) -> Results:
        """The inputs of a tile's kernel, other than its logits."""
        options = self.uniform | {operand: values[rows] for operand, values in self.per_row.items()}
        options[FIRST_CLASS] = self.in_vocabulary(classes).start
        if CLASS_WEIGHTS in self.known:
            options[CLASS_WEIGHTS] = self.known[CLASS_WEIGHTS][self.in_vocabulary(classes)]
        return options

    def in_vocabulary(self, classes: slice) -> slice:
        """Where some of this process's classes are in the whole vocabulary."""
        first = self.plan.settings.shard.first_class
        return slice(first + classes.start, first + classes.stop)

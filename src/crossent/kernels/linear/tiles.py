"""Cuts the inputs of a layer into those of a kernel, for some counted rows and some classes."""

from crossent.arrays import is_number
from crossent.formulas.layers import BLOCK, BLOCK_PEAKS, LAYER, PACKED, ROW_COUNT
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
from crossent.kernels.linear.budget import Budget
from crossent.kernels.linear.device import as_type
from crossent.kernels.linear.packing import in_vectors
from crossent.kernels.linear.picked import Picked
from crossent.kernels.linear.products import Products
from crossent.kernels.linear.rows import Rows
from crossent.kernels.linear.scaling import fit_to_float16
from crossent.kernels.stages import Results, complete


class Tiles:
    def __init__(
        self,
        budget: Budget,
        inputs: Values,
        known: Values,
        wanted: tuple[Operand, ...],
        *,
        first_class: int,
        has_gradients: bool,
    ) -> None:
        """`known` has the options, and stand-ins for the logits."""
        self.budget, self.device, self.inputs = budget, budget.device, inputs
        self.first_class = first_class
        self.parts: dict[Operand, Array] = {}
        for _, weight, bias, _ in budget.layers:
            narrow = budget.factor_type if budget.narrows_weights else inputs[weight].dtype
            self.parts[weight] = as_type(self.device, inputs[weight], narrow)
            if bias in inputs:
                self.parts[bias] = as_type(self.device, inputs[bias], budget.sum_type)

        # A tile cannot tell these, as it sees only some of the classes.
        facts: list[Operand] = [COUNTED, *[OUT_OF_RANGE] * (LABELS in known)]
        facts += [LABEL_WEIGHT] * (LABELS in known and CLASS_WEIGHTS in known)
        facts += [total(COUNTED)] * (ROW_COUNT not in inputs)
        self.known = complete(self.device.run, facts, known)
        # A GPU is idle from this wait until the first product.
        count = int(self.known.pop(total(COUNTED), inputs.get(ROW_COUNT)))
        shape = tuple(inputs[LAYER.hidden].shape[:-1])
        self.rows = Rows(self.device, shape, self.known[COUNTED], count)

        # Fused tiles are narrow, and so their rows are gathered once for all of them.
        states = self.rows.kept if budget.fuses else self.rows.flat
        self.index = (lambda rows: rows) if budget.fuses else self.rows.index
        self.parts |= {layer.hidden: states(inputs[layer.hidden]) for layer in budget.layers}
        for factor in LAYER.parts[:2] if budget.fuses else ():
            self.parts[factor] = in_vectors(self.device, self.parts[factor], budget.factor_type)

        self.factor = None
        """By which the upstream gradients are scaled, if they are."""
        # A rounded product would overflow from that scale; it has a plain layer's range.
        is_half = self.budget.factor_type == self.device.arrays.xp.float16
        if has_gradients and is_half and not self.device.rounds:
            self.known, self.factor = fit_to_float16(self.device, self.known)
        self.uniform, self.per_row = dict[Operand, Array](), dict[Operand, Array]()
        for operand, value in self.known.items():
            if operand.kind is Kind.SCALAR or is_number(value):
                self.uniform[operand] = value
            elif operand.kind is Kind.PER_ROW:
                self.per_row[operand] = self.rows.of(operand, value)
        self.picked = Picked(self.rows, wanted, self.known) if IDS in self.known else None

    def hidden(self, rows: slice) -> Results:
        index, dtype = self.index(rows), self.budget.factor_type
        found = {layer.hidden: self.parts[layer.hidden][index] for layer in self.budget.layers}
        return {
            part: values
            if self.device.is_operand(values, dtype)
            else self.device.convert(values, self.device.empty(values.shape, dtype))
            for part, values in found.items()
        }

    def inputs_of(self, products: Products, hidden: Values, rows: slice, classes: slice) -> Results:
        """A kernel's inputs."""
        if self.budget.fuses:
            return self.fused(rows, classes)
        tile = {
            layer.side.logits: products.logits(layer, hidden[layer.hidden], classes)
            for layer in self.budget.layers
        }
        if self.picked:
            self.picked.take(tile[LOGITS], rows, self.among_all(classes).start)
        return tile | self._options(rows, classes)

    def fused(self, rows: slice, classes: slice) -> Results:
        """A kernel's inputs, with a layer in place of logits."""
        tile = {LAYER.hidden: self.parts[LAYER.hidden][rows]}
        tile |= {p: self.parts[p][classes] for p in (LAYER.weight, LAYER.bias) if p in self.parts}
        if PACKED in self.inputs:
            tile[PACKED] = self.inputs[PACKED][rows, classes]
            tile[BLOCK_PEAKS] = self.inputs[BLOCK_PEAKS][rows, classes.start // BLOCK :]
        return tile | self._options(rows, classes)

    def _options(self, rows: slice, classes: slice) -> Results:
        options = self.uniform | {operand: values[rows] for operand, values in self.per_row.items()}
        options[FIRST_CLASS] = self.among_all(classes).start
        if CLASS_WEIGHTS in self.known:
            options[CLASS_WEIGHTS] = self.known[CLASS_WEIGHTS][self.among_all(classes)]
        return options

    def among_all(self, classes: slice) -> slice:
        first = self.first_class
        return slice(first + classes.start, first + classes.stop)

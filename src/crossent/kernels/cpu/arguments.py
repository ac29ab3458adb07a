"""Records the reading of a kernel's arguments, from the two arrays that `variant.py` describes."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from crossent.formulas.operands import Gradient, Kind, Operand, ValueType
from crossent.kernels.cpu.processor import Processor
from crossent.kernels.cpu.storage import Storage
from crossent.kernels.cpu.tile import Matrix
from crossent.kernels.cpu.variant import CpuVariant
from crossent.kernels.cpu.vectors import FLOAT64, INT64, Value, load, prefetch


def _read_integers(address: Value) -> Iterator[Value]:
    return (load(address + 8 * k, INT64) for k in count())


class KernelArguments:
    """The arguments as symbolic values: sizes, addresses, and the scalar inputs."""

    def __init__(
        self, variant: CpuVariant, processor: Processor, fixed: Value, varying: Value
    ) -> None:
        self.dtype = np.dtype(variant.dtype)
        self.lanes = processor.vector_bytes // self.dtype.itemsize
        self.slots = {slot.operand: slot for slot in (*variant.arrays, *variant.results)}
        self._processor = processor

        integers = _read_integers(fixed)
        self.slabs, self.rows, self.classes, self.parts = (next(integers) for _ in range(4))
        if variant.classes:
            self.classes = self.classes.constant(variant.classes)
        self._strides = {
            slot.operand: [next(integers) for _ in range(3)] for slot in variant.matrices
        }

        integers = _read_integers(varying)
        self.start_team, self.team, self.threads = (next(integers) for _ in range(3))
        self.addresses = {operand: next(integers) for operand in self.slots}
        self.uniform = {}
        """The inputs that have one value for all rows."""
        for operand in variant.numbers:
            integer = next(integers)
            number = integer if operand.value_type is ValueType.INDEX else integer.view(FLOAT64)
            self.uniform[operand] = self._typed(operand, number)
        for slot in variant.arrays:
            if slot.uniform:
                value = self.storage(slot.operand, 1).read(self.addresses[slot.operand])
                self.uniform[slot.operand] = self._typed(slot.operand, value)

    def storage(self, operand: Operand, lanes: int) -> Storage:
        return Storage(self._processor, self.slots[operand].stored, lanes)

    def matrix(self, operand: Operand, slab: Value, row: Value) -> Matrix:
        """A full or per-class array, from some row on."""
        storage = self.storage(operand, self.lanes)
        address = self.addresses[operand]
        if operand not in self._strides:
            return Matrix(storage, address, row.constant(0), row.constant(storage.itemsize))
        by_slab, by_row, by_class = self._strides[operand]
        return Matrix(storage, address + slab * by_slab + row * by_row, by_row, by_class)

    def read_rows(self, operand: Operand, first: Value, remaining: Value | None) -> Value:
        """Read a per-row input from row `first`: one value, or a vector if `remaining` rows are
        given.
        """
        storage, address = self._per_row(operand, first, remaining)
        return self._typed(operand, storage.read(address, remaining))

    def write_rows(
        self, result: Operand, value: Value, first: Value, remaining: Value | None
    ) -> None:
        storage, address = self._per_row(result, first, remaining)
        storage.write(address, value, remaining)

    def _per_row(
        self, operand: Operand, first: Value, remaining: Value | None
    ) -> tuple[Storage, Value]:
        storage = self.storage(operand, 1 if remaining is None else self.lanes)
        address = self.addresses[operand] + first * storage.itemsize
        if remaining is not None:  # The processor's own prefetcher misses these.
            prefetch(address + 2048, self.lanes * storage.itemsize)
        return storage, address

    def _typed(self, operand: Operand, value: Value) -> Value:
        """Convert a value to the type in which formulas see its operand."""
        if operand.value_type is ValueType.FLAG:
            return value
        if operand.value_type is not ValueType.REAL:
            return value.astype(INT64 if operand.value_type is ValueType.INDEX else FLOAT64)
        if operand.kind is not Kind.SCALAR or isinstance(operand, Gradient):
            return value.astype(self.dtype)
        # Like a Python float, an option keeps its digits for a formula that asks for them.
        return Value(value.builder, value.astype(FLOAT64).ir, FLOAT64, value.lanes, weak=True)

"""Spares the pass that writes a row from repeating the exponentials of the pass that summed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from crossent.formulas.operands import Operand
from crossent.kernels.cpu.vectors import Value, load, stack_space, store


class ExpMemo:
    """Keeps the exponentials of full inputs on the stack, for rows of up to `classes`.

    With `heap`, it keeps those of one input there instead. With neither, it keeps nothing.
    """

    def __init__(self, classes: int | None, class_bytes: int, heap: Value | None) -> None:
        self.classes, self.class_bytes, self.heap = classes, class_bytes, heap
        self.reads: list[tuple[Value, Operand, Value]] = []
        """Each value read from a full input, with that input and the class."""
        self._room: dict[Operand, Value] = {}
        self._kept: set[Operand] = set()
        self._in_loop = False

    @contextmanager
    def over_all_classes(self) -> Iterator[None]:
        """Wrap the recording of a loop. Later loops load the exponentials that this one stores."""
        self._in_loop = self.classes is not None or self.heap is not None
        yield
        self._in_loop = False
        self._kept = set(self._room)

    def exp(self, values: Value, compute: Callable[[], Value], *, keep: bool) -> Value:
        """Load the exponential of `values` if it was stored. Otherwise compute it, and store it if
        `keep`.

        Only that of an input as it was read is stored, and not that of a capped one, for example.
        """
        for read, operand, position in self.reads if self._in_loop else ():
            if read is values and operand in self._kept:
                address = self._room[operand] + position * self.class_bytes
                return load(address, values.dtype, values.lanes)
            if read is values and keep:
                if operand not in self._room:
                    size = (self.classes or 0) * self.class_bytes
                    self._room[operand] = (
                        stack_space(values.builder, size) if self.heap is None else self.heap
                    )
                store(self._room[operand] + position * self.class_bytes, computed := compute())
                return computed
        return compute()

"""Spares the pass that writes a row from repeating the exponentials of the pass that summed it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from crossent.kernels.cpu.vectors import Value, load, store


class ExpMemo:
    """Keeps the exponentials of the inputs that have `room` on the stack, by class."""

    def __init__(self, room: dict[str, Value], class_bytes: int) -> None:
        self.room, self.class_bytes = room, class_bytes
        self.reads: list[tuple[Value, str, Value]] = []
        """Each value read from a full input, with that input's name and the class."""
        self._phase = ""

    def keeping(self) -> AbstractContextManager[None]:
        return self._during("keep")

    def recalling(self) -> AbstractContextManager[None]:
        return self._during("recall")

    def exp(self, values: Value, compute: Callable[[], Value]) -> Value:
        """Values that are not an input as it was read, such as capped ones, are not kept."""
        for read, name, position in self.reads:
            if read is values and name in self.room and self._phase:
                address = self.room[name] + position * self.class_bytes
                if self._phase == "recall":
                    return load(address, values.dtype, values.lanes)
                store(address, computed := compute())
                return computed
        return compute()

    @contextmanager
    def _during(self, phase: str) -> Iterator[None]:
        self._phase = phase
        yield
        self._phase = ""

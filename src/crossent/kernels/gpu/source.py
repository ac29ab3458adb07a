"""Symbolic values that write the source of a Triton kernel as they are computed with."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

ValueLike: TypeAlias = "Expression | float"
State: TypeAlias = "dict[Any, Expression]"

BOOL, INT32, INT64, FLOAT32, FLOAT64 = "int1", "int32", "int64", "float32", "float64"
_BY_RANK = (BOOL, INT32, INT64, FLOAT32, FLOAT64)
_NAME = re.compile(r"\bv\d+\b")


class Source:
    """The body of a function that is being written.

    Each expression is written once, and outside any loop that it does not depend on.
    """

    def __init__(self) -> None:
        self._lines: list[list[str]] = [[]]
        self._known: list[dict[str, Expression]] = [{}]
        self._count = 0

    def fresh(self, dtype: str, depth: int, per_class: bool = False) -> "Expression":
        self._count += 1
        return Expression(self, f"v{self._count}", dtype, depth, per_class)

    def value(
        self, template: str, dtype: str, *operands: "Expression", per_class: bool | None = None
    ) -> "Expression":
        """The expression `template`, with an operand in place of each `{}`."""
        text = template.format(*(operand.name for operand in operands))
        depth = max((operand.depth for operand in operands), default=0)
        if text not in self._known[depth]:
            if per_class is None:
                per_class = any(operand.per_class for operand in operands)
            value = self._known[depth][text] = self.fresh(dtype, depth, per_class)
            self._lines[depth].append(f"{value.name} = {text}")
        return self._known[depth][text]

    def constant(self, number: float, dtype: str) -> "Expression":
        """A constant with a stated type, as Triton would otherwise choose one by its size."""
        number = float(number) if dtype in (FLOAT32, FLOAT64) else int(number)
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return self.value(f"tl.full((), {text}, tl.{dtype})", dtype)

    def do(self, template: str, *operands: "Expression") -> None:
        """Write a statement, with an operand in place of each `{}`."""
        self._lines[-1].append(template.format(*(operand.name for operand in operands)))

    def loop(
        self,
        iterations: "Expression",
        state: State,
        body: Callable[["Expression", State], State],
        *,
        flatten: bool = False,
    ) -> State:
        """Write `state = body(iteration, state)` in a loop. Types and shapes must stay as they are.

        With `flatten`, Triton makes one loop of this and the one inside it.
        """
        carried = {name: self.fresh(v.dtype, len(self._lines)) for name, v in state.items()}
        self._assign(carried, state)
        with self._indented(iterations, flatten) as iteration:
            self._assign(carried, body(iteration, carried))
        outside = len(self._lines) - 1
        return {
            name: Expression(self, v.name, v.dtype, outside, False) for name, v in carried.items()
        }

    def text(self) -> str:
        """The indented body, less what nothing uses, which would only slow compilation."""
        used: set[str] = set()
        kept = []
        for line in reversed(self._lines[0]):
            assigned = _NAME.match(line.lstrip())
            if assigned is None or assigned[0] in used:
                used.update(_NAME.findall(line))
                kept.append(f"    {line}\n")
        return "".join(reversed(kept))

    def _assign(self, variables: State, values: State) -> None:
        if variables:
            slots = ", ".join(["{}"] * len(variables))
            self.do(
                f"({slots},) = ({slots},)", *variables.values(), *map(values.__getitem__, variables)
            )

    @contextmanager
    def _indented(self, iterations: "Expression", flatten: bool) -> Iterator["Expression"]:
        counter = self.fresh(INT32, len(self._lines))
        self._lines.append([])
        self._known.append({})
        yield self.value("tl.cast({}, tl.int32)", INT32, counter)
        self._known.pop()
        body = [f"    {line}" for line in self._lines.pop()]
        span = (
            f"tl.range(0, {iterations.name}, flatten=True)"
            if flatten
            else f"range({iterations.name})"
        )
        self._lines[-1] += [f"for {counter.name} in {span}:", *body]


def promote(*operands: ValueLike) -> list["Expression"]:
    """The operands in their widest type. Python numbers take the type of the others."""
    values = [operand for operand in operands if isinstance(operand, Expression)]
    dtype = max((value.dtype for value in values), key=_BY_RANK.index)
    return [
        operand.astype(dtype)
        if isinstance(operand, Expression)
        else values[0].source.constant(operand, dtype)
        for operand in operands
    ]


def call(template: str, *operands: ValueLike, dtype: str | None = None) -> "Expression":
    """An expression on operands of one type, which is also its own unless `dtype` is given."""
    values = promote(*operands)
    return values[0].source.value(template, dtype or values[0].dtype, *values)


def _operator(template: str, dtype: str | None = None) -> Any:
    return lambda self, other: call(template, self, other, dtype=dtype)


class Expression:
    """A variable of the kernel: a scalar, a column with a value a row, or a block of classes."""

    def __init__(self, source: Source, name: str, dtype: str, depth: int, per_class: bool) -> None:
        self.source, self.name, self.dtype = source, name, dtype
        self.depth = depth
        """The number of enclosing loops that it depends on."""
        self.per_class = per_class

    def astype(self, dtype: str) -> "Expression":
        if dtype == self.dtype:
            return self
        return self.source.value(f"{{}}.to(tl.{dtype})", dtype, self)

    def view(self, dtype: str) -> "Expression":
        return self.source.value(f"{{}}.to(tl.{dtype}, bitcast=True)", dtype, self)

    __add__, __radd__ = _operator("{0} + {1}"), _operator("{1} + {0}")
    __sub__, __rsub__ = _operator("{0} - {1}"), _operator("{1} - {0}")
    __mul__, __rmul__ = _operator("{0} * {1}"), _operator("{1} * {0}")
    __floordiv__, __mod__ = _operator("{} // {}"), _operator("{} % {}")
    __and__, __or__, __xor__ = _operator("{} & {}"), _operator("{} | {}"), _operator("{} ^ {}")
    __lshift__, __rlshift__ = _operator("{0} << {1}"), _operator("{1} << {0}")
    __lt__, __le__ = _operator("{} < {}", BOOL), _operator("{} <= {}", BOOL)
    __gt__, __ge__ = _operator("{} > {}", BOOL), _operator("{} >= {}", BOOL)
    __eq__, __ne__ = _operator("{} == {}", BOOL), _operator("{} != {}", BOOL)

    def __neg__(self) -> "Expression":
        return call("-{}", self)

    def __invert__(self) -> "Expression":
        return call("~{}", self)

    def __truediv__(self, other: ValueLike) -> "Expression":
        return _divide(self, other)

    def __rtruediv__(self, other: ValueLike) -> "Expression":
        return _divide(other, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written; use xp.where")


def _divide(*operands: ValueLike) -> Expression:
    """Triton's float32 `/` may be 2 ulp off. For a per-row value, exact division costs nothing."""
    values = promote(*operands)
    exact = values[0].dtype == FLOAT32 and not any(value.per_class for value in values)
    return call("tl.div_rn({}, {})" if exact else "{} / {}", *values)

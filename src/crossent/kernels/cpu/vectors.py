"""Symbolic scalars and vectors that record LLVM instructions, with loops and memory to match.

This is the only module that builds LLVM code. Everything above it is Python arithmetic on
`Value`. No fast-math flag is set: the formulas rely on IEEE rounding, infinities and NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float"
State: TypeAlias = "dict[str, Value]"

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
CACHE_LINE = 64
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_BYTE, _WORD = ir.IntType(8), ir.IntType(32)


def _llvm_type(dtype: DType, lanes: int) -> Any:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(on_floats: str, on_integers: str, *, swap: bool = False) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = align(other, self) if swap else align(self, other)
        name = on_floats if left.dtype.kind == "f" else on_integers
        return left.holding(getattr(left.builder, name)(left.ir, right.ir))

    return operator


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = align(self, other)
        name = "icmp_signed"
        if left.dtype.kind == "f":
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return left.holding(getattr(left.builder, name)(symbol, left.ir, right.ir), BOOL)

    return operator


class Value:
    """A scalar or a vector. A scalar broadcasts; a `weak` one also adapts, like a Python float."""

    def __init__(
        self, builder: Any, instruction: Any, dtype: DType, lanes: int = 1, *, weak: bool = False
    ) -> None:
        self.builder, self.ir = builder, instruction
        self.dtype, self.lanes, self.weak = dtype, lanes, weak

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swap=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__ = _arithmetic("", "udiv")  # Only sizes and positions are divided.
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value; use `where` or `branch`")

    @property
    def literal(self) -> int:
        """The number of an integer made by `constant`."""
        return int(self.ir.constant)

    def holding(self, instruction: Any, dtype: DType | None = None) -> "Value":
        """Another value with as many lanes."""
        weak = self.weak and dtype is None
        return Value(self.builder, instruction, dtype or self.dtype, self.lanes, weak=weak)

    def constant(self, number: Any, dtype: DType | None = None) -> "Value":
        """A scalar, or a vector for a list, of this value's type unless another is given."""
        dtype = dtype or self.dtype
        lanes = len(number) if isinstance(number, list) else 1
        literal = ir.Constant(_llvm_type(dtype, lanes), np.array(number, dtype).tolist())
        return Value(self.builder, literal, dtype, lanes, weak=self.weak)

    def broadcast(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        blank = ir.Constant(_llvm_type(self.dtype, lanes), ir.Undefined)
        first = self.builder.insert_element(blank, self.ir, _WORD(0))
        return Value(self.builder, first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes `order` of this vector followed by `other`."""
        if len(order) == 1:
            return Value(
                self.builder, self.builder.extract_element(self.ir, _WORD(*order)), self.dtype
            )
        indices = ir.Constant(ir.VectorType(_WORD, len(order)), list(order))
        mixed = self.builder.shuffle_vector(self.ir, (self if other is None else other).ir, indices)
        return Value(self.builder, mixed, self.dtype, len(order))

    def astype(self, dtype: DType) -> "Value":
        if dtype == self.dtype:
            return self.holding(self.ir, dtype)
        signed, grows = self.dtype.kind == "i", dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == "f":
            name = "fptosi" if dtype.kind != "f" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if signed else "zext"
        convert = getattr(self.builder, name)
        return self.holding(convert(self.ir, _llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: DType) -> "Value":
        """The same bits as another type."""
        return self.holding(self.builder.bitcast(self.ir, _llvm_type(dtype, self.lanes)), dtype)


def align(*operands: Operand) -> list[Value]:
    """Bring operands to one type and lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    leader = next((value for value in values if not value.weak), values[0])
    lanes = max(value.lanes for value in values)
    aligned = []
    for operand in operands:
        if not isinstance(operand, Value):
            operand = leader.constant(operand)
        elif operand.weak and not leader.weak:
            operand = operand.astype(leader.dtype)
        elif operand.dtype != leader.dtype:
            raise TypeError(f"cannot mix {operand.dtype} and {leader.dtype} in a kernel")
        aligned.append(operand.broadcast(lanes))
    return aligned


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    left, right = align(if_true, if_false)
    lanes = max(left.lanes, condition.lanes)
    left, right = left.broadcast(lanes), right.broadcast(lanes)
    return left.holding(left.builder.select(condition.broadcast(lanes).ir, left.ir, right.ir))


def opaque(value: Value) -> Value:
    """The same value, kept from being merged with its uses.

    Two selections cost less than one on a combined mask, which is what LLVM would make of them.
    """
    name = f"llvm.arithmetic.fence.{_suffix(value)}"
    return value.holding(_call(value.builder, name, value.ir.type, value.ir))


def _suffix(value: Value) -> str:
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    first, *others = align(*operands)
    arguments = [value.ir for value in (first, *others)]
    full_name = f"llvm.{name}.{_suffix(first)}"
    return first.holding(_call(first.builder, full_name, first.ir.type, *arguments))


def loop(
    start: Value, stop: Value, step: "Value | int", state: State, body: Callable[..., Any]
) -> State:
    """`for position in range(start, stop, step): state = body(position, state)`."""
    builder = start.builder
    cells = {name: cgutils.alloca_once_value(builder, value.ir) for name, value in state.items()}

    def current() -> State:
        return {name: state[name].holding(builder.load(cell)) for name, cell in cells.items()}

    stride = align(start, step)[1].ir
    with cgutils.for_range_slice(builder, start.ir, stop.ir, stride) as (position, _):
        updated = body(start.holding(position), current())
        for name, cell in cells.items():
            builder.store(updated[name].ir, cell)
    return current()


def each(start: Value, stop: Value, step: "Value | int", body: Callable[[Value], Any]) -> None:
    loop(start, stop, step, {}, lambda position, _: body(position))


def reduce_over(
    stop: Value, step: int, produce: Callable[[Value], State], combine: Callable[..., State]
) -> State:
    """`functools.reduce(combine, map(produce, range(0, stop, step)))`, for `stop > 0`."""
    builder = stop.builder
    cells: dict[str, tuple[Value, Any]] = {}

    def so_far() -> State:
        return {name: like.holding(builder.load(cell)) for name, (like, cell) in cells.items()}

    def body(position: Value) -> None:
        part = produce(position)
        for name, value in part.items():
            cells[name] = value, cgutils.alloca_once(builder, value.ir.type)
        joined = branch(position == 0, lambda: part, lambda: combine(so_far(), part))
        for name, (_, cell) in cells.items():
            builder.store(joined[name].ir, cell)

    each(stop.constant(0), stop, step, body)
    return so_far()


def branch(condition: Value, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """Run one of two bodies, which return values of the same names and types."""
    builder, outcomes = condition.builder, []
    with builder.if_else(condition.ir) as arms:
        for arm, body in zip(arms, (if_true, if_false), strict=True):
            with arm:
                outcomes.append((body(), builder.block))
    joined = {}
    for name, value in outcomes[0][0].items():
        joined[name] = value.holding(builder.phi(value.ir.type))
        for state, block in outcomes:
            joined[name].ir.add_incoming(state[name].ir, block)
    return joined


def repeat_while(builder: Any, body: Callable[[], Value]) -> None:
    """Run `body` until it returns false."""
    again, done = builder.append_basic_block("again"), builder.append_basic_block("done")
    builder.branch(again)
    builder.position_at_end(again)
    builder.cbranch(body().ir, again, done)
    builder.position_at_end(done)


# Addresses are 64-bit integers that count bytes, and need no alignment.


def _pointer(address: Value, pointee: Any) -> Any:
    builder = address.builder
    return builder.inttoptr(address.ir, pointee.as_pointer())


def load(address: Value, dtype: DType, lanes: int = 1, mask: Value | None = None) -> Value:
    """Read consecutive elements. Lanes outside `mask` touch no memory and give 0."""
    builder, kind = address.builder, _llvm_type(dtype, lanes)
    blank = Value(builder, ir.Constant(kind, None), dtype, lanes)
    if mask is None:
        return blank.holding(builder.load(_pointer(address, kind), align=1))
    name = f"llvm.masked.load.{_suffix(blank)}.p0"
    pointer = _pointer(address, kind)
    return blank.holding(_call(builder, name, kind, pointer, _WORD(1), mask.ir, blank.ir))


def store(address: Value, value: Value, mask: Value | None = None) -> None:
    builder, pointer = address.builder, _pointer(address, value.ir.type)
    if mask is None:
        builder.store(value.ir, pointer, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(value)}.p0"
        _call(builder, name, ir.VoidType(), value.ir, pointer, _WORD(1), mask.ir)


def prefetch(address: Value, size: int) -> None:
    """Ask for `size` bytes to be brought into the first-level cache. A bad address does no harm."""
    for offset in range(0, size, CACHE_LINE):
        arguments = (_pointer(address + offset, _BYTE), _WORD(0), _WORD(3), _WORD(1))
        _call(address.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


def stack_space(builder: Any, size: int) -> Value:
    """The address of `size` bytes on the stack, aligned to a cache line."""
    space = cgutils.alloca_once(builder, _BYTE, size)
    space.align = CACHE_LINE
    return Value(builder, builder.ptrtoint(space, ir.IntType(64)), INT64)


def fetch_and_add(address: Value, amount: Value) -> Value:
    pointer = _pointer(address, amount.ir.type)
    return amount.holding(address.builder.atomic_rmw("add", pointer, amount.ir, "monotonic"))


def run_in_team(
    shared: State, body: Callable[[State], None], start_team: Value, threads: Value
) -> None:
    """Run `body(shared)`: on an OpenMP team if `start_team` is `GOMP_parallel`, here if it is 0."""
    caller = threads.builder
    packed = cgutils.make_anonymous_struct(caller, [value.ir for value in shared.values()])
    parcel = cgutils.alloca_once_value(caller, packed)
    signature = ir.FunctionType(ir.VoidType(), [parcel.type])
    worker = ir.Function(caller.module, signature, caller.module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    fields = cgutils.unpack_tuple(builder, builder.load(worker.args[0]), len(shared))
    body(
        {
            name: Value(builder, field, value.dtype, weak=value.weak)
            for (name, value), field in zip(shared.items(), fields, strict=True)
        }
    )
    builder.ret_void()

    with caller.if_else((start_team == 0).ir) as (alone, together):
        with alone:
            caller.call(worker, [parcel])
        with together:
            arguments = [worker, parcel, threads.astype(INT32).ir, _WORD(0)]
            launch = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            caller.call(_pointer(start_team, launch), arguments)

"""Symbolic scalars and vectors that record LLVM instructions, with loops and memory to match.

This is the only module that builds LLVM code. Everything above it is Python arithmetic on
`Value`. No fast-math flag is set: the formulas rely on IEEE rounding, infinities and NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

DType: TypeAlias = np.dtype[Any]
ValueLike: TypeAlias = "Value | float"
State: TypeAlias = "dict[Any, Value]"
"""Named values that a loop carries, or that a branch gives."""

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
CACHE_LINE = 64
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_BYTE, _INT32, _ADDRESS = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _llvm_type(dtype: DType, lanes: int) -> Any:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(on_floats: str, on_integers: str, *, swap: bool = False) -> Callable[..., "Value"]:
    def operator(self: "Value", other: ValueLike) -> "Value":
        left, right = promote(other, self) if swap else promote(self, other)
        name = on_floats if left.dtype.kind == "f" else on_integers
        return left.with_ir(getattr(left.builder, name)(left.ir, right.ir))

    return operator


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def operator(self: "Value", other: ValueLike) -> "Value":
        left, right = promote(self, other)
        name = "icmp_signed"
        if left.dtype.kind == "f":
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return left.with_ir(getattr(left.builder, name)(symbol, left.ir, right.ir), BOOL)

    return operator


class Value:
    """A symbolic scalar or vector. Arithmetic on it appends an instruction to its `builder`.

    A scalar broadcasts to a vector. A `weak` one also takes the other operand's type, as a Python
    float does.
    """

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

    def __invert__(self) -> "Value":
        return self.with_ir(self.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value; use `where` or `branch`")

    @property
    def literal(self) -> int:
        """The Python integer of a value that `constant` has made."""
        return int(self.ir.constant)

    def with_ir(self, instruction: Any, dtype: DType | None = None) -> "Value":
        """A value for another instruction, with as many lanes as this one."""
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
        first = self.builder.insert_element(blank, self.ir, _INT32(0))
        return Value(self.builder, first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes `order` of this vector followed by `other`."""
        if len(order) == 1:
            return Value(
                self.builder, self.builder.extract_element(self.ir, _INT32(*order)), self.dtype
            )
        indices = ir.Constant(ir.VectorType(_INT32, len(order)), list(order))
        mixed = self.builder.shuffle_vector(self.ir, (self if other is None else other).ir, indices)
        return Value(self.builder, mixed, self.dtype, len(order))

    def astype(self, dtype: DType) -> "Value":
        if dtype == self.dtype:
            return self.with_ir(self.ir, dtype)
        signed = self.dtype.kind == "i"
        grows = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if self.dtype.kind == "f":
            name = "fptosi" if dtype.kind != "f" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if signed else "zext"
        convert = getattr(self.builder, name)
        return self.with_ir(convert(self.ir, _llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: DType) -> "Value":
        """The same bits as another type."""
        return self.with_ir(self.builder.bitcast(self.ir, _llvm_type(dtype, self.lanes)), dtype)


def promote(*operands: ValueLike) -> list[Value]:
    """Bring operands to one type and lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    strong = next((value for value in values if not value.weak), values[0])
    lanes = max(value.lanes for value in values)
    aligned = []
    for operand in operands:
        if not isinstance(operand, Value):
            operand = strong.constant(operand)
        elif operand.weak and not strong.weak:
            operand = operand.astype(strong.dtype)
        elif operand.dtype != strong.dtype:
            raise TypeError(f"cannot mix {operand.dtype} and {strong.dtype} in a kernel")
        aligned.append(operand.broadcast(lanes))
    return aligned


def where(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    left, right = promote(if_true, if_false)
    lanes = max(left.lanes, condition.lanes)
    left, right = left.broadcast(lanes), right.broadcast(lanes)
    return left.with_ir(left.builder.select(condition.broadcast(lanes).ir, left.ir, right.ir))


def _suffix(value: Value) -> str:
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    callee = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(callee, arguments)


def intrinsic(name: str, *operands: ValueLike) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    first, *others = promote(*operands)
    arguments = [value.ir for value in (first, *others)]
    full_name = f"llvm.{name}.{_suffix(first)}"
    return first.with_ir(_call(first.builder, full_name, first.ir.type, *arguments))


def do_while(builder: Any, state: State, body: Callable[[State], tuple[State, Value]]) -> State:
    """Run `state, again = body(state)` until `again` is false. Its values stay usable after."""
    before = builder.block
    top = builder.append_basic_block("again")
    builder.branch(top)
    builder.position_at_end(top)
    carried = {name: value.with_ir(builder.phi(value.ir.type)) for name, value in state.items()}
    updated, again = body(carried)
    for name, value in carried.items():
        value.ir.add_incoming(state[name].ir, before)
        value.ir.add_incoming(updated[name].ir, builder.block)
    done = builder.append_basic_block("done")
    builder.cbranch(again.ir, top, done)
    builder.position_at_end(done)
    return {name: updated[name] for name in state}


def loop(
    start: Value, stop: Value, step: "Value | int", state: State, body: Callable[..., Any]
) -> State:
    """`for position in range(start, stop, step): state = body(position, state)`."""

    def iteration(carried: State) -> tuple[State, Value]:
        following = carried[loop] + step
        updated = body(carried[loop], {name: carried[name] for name in state})
        return {name: updated[name] for name in state} | {loop: following}, following < stop

    def run() -> State:
        final = do_while(start.builder, state | {loop: start}, iteration)
        return {name: final[name] for name in state}

    return branch(start < stop, run, lambda: state)


def for_range(start: Value, stop: Value, step: "Value | int", body: Callable[[Value], Any]) -> None:
    """`for position in range(start, stop, step): body(position)`."""
    loop(start, stop, step, {}, lambda position, _: body(position))


def for_true_lanes(mask: Value, body: Callable[[Value], Any]) -> None:
    """`for lane in flatnonzero(mask): body(lane)`, for a mask of fewer than 64 lanes."""
    builder = mask.builder
    packed = builder.bitcast(mask.ir, ir.IntType(mask.lanes))
    bits = Value(builder, builder.zext(packed, _ADDRESS), INT64)

    def iteration(state: State) -> tuple[State, Value]:
        left = state["left"]
        body(intrinsic("ctpop", ~left & (left - 1)))  # This counts the trailing zeros.
        left &= left - 1
        return {"left": left}, left != 0

    if_then(bits != 0, lambda: do_while(builder, {"left": bits}, iteration))


def reduce_over(
    start: Value,
    stop: Value,
    step: int,
    produce: Callable[[Value], State],
    combine: Callable[..., State],
) -> State:
    """`functools.reduce(combine, map(produce, range(start, stop, step)))`, for `start < stop`."""
    builder = stop.builder
    cells: dict[Any, tuple[Value, Any]] = {}

    def so_far() -> State:
        return {name: like.with_ir(builder.load(cell)) for name, (like, cell) in cells.items()}

    def iteration(carried: State) -> tuple[State, Value]:
        part = produce(position := carried[loop])
        for name, value in part.items():
            cells[name] = value, _allocate(builder, value.ir.type)
        joined = branch(position == start, lambda: part, lambda: combine(so_far(), part))
        for name, (_, cell) in cells.items():
            builder.store(joined[name].ir, cell)
        return {loop: position + step}, position + step < stop

    do_while(builder, {loop: start}, iteration)
    return so_far()


def branch(condition: Value, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """Run one of two bodies, which return values of the same names and types."""
    builder = condition.builder
    outcomes = []
    with builder.if_else(condition.ir) as arms:
        for arm, body in zip(arms, (if_true, if_false), strict=True):
            with arm:
                outcomes.append((body(), builder.block))
    joined = {}
    for name, value in outcomes[0][0].items():
        joined[name] = value.with_ir(builder.phi(value.ir.type))
        for state, block in outcomes:
            joined[name].ir.add_incoming(state[name].ir, block)
    return joined


def if_then(condition: Value, body: Callable[[], Any]) -> None:
    with condition.builder.if_then(condition.ir):
        body()


# Addresses are 64-bit integers that count bytes, and need no alignment.


def _pointer(address: Value, pointee: Any) -> Any:
    builder = address.builder
    return builder.inttoptr(address.ir, pointee.as_pointer())


def load(address: Value, dtype: DType, lanes: int = 1, mask: Value | None = None) -> Value:
    """Read consecutive elements. Lanes outside `mask` touch no memory and give 0."""
    builder = address.builder
    kind = _llvm_type(dtype, lanes)
    blank = Value(builder, ir.Constant(kind, None), dtype, lanes)
    if mask is None:
        return blank.with_ir(builder.load(_pointer(address, kind), align=1))
    name = f"llvm.masked.load.{_suffix(blank)}.p0"
    pointer = _pointer(address, kind)
    return blank.with_ir(_call(builder, name, kind, pointer, _INT32(1), mask.ir, blank.ir))


def store(address: Value, value: Value, mask: Value | None = None) -> None:
    builder = address.builder
    pointer = _pointer(address, value.ir.type)
    if mask is None:
        builder.store(value.ir, pointer, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(value)}.p0"
        _call(builder, name, ir.VoidType(), value.ir, pointer, _INT32(1), mask.ir)


def prefetch(address: Value, size: int, level: int = 1) -> None:
    """Ask for `size` bytes to be brought into a level of the cache. A bad address does no harm."""
    for offset in range(0, size, CACHE_LINE):
        arguments = (_pointer(address + offset, _BYTE), _INT32(0), _INT32(4 - level), _INT32(1))
        _call(address.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


def _allocate(builder: Any, kind: Any, count: int | None = None) -> Any:
    """At the top of the function, so that a loop does not grow the stack."""
    with builder.goto_block(builder.function.entry_basic_block):
        return builder.alloca(kind, count)


def stack_space(builder: Any, size: int) -> Value:
    """The address of `size` bytes on the stack, aligned to a cache line."""
    space = _allocate(builder, _BYTE, size)
    space.align = CACHE_LINE
    with builder.goto_block(builder.function.entry_basic_block):
        return Value(builder, builder.ptrtoint(space, _ADDRESS), INT64)


def atomic(operation: str, address: Value, operand: ValueLike) -> Value:
    """Apply the operation "add" or "xchg" to the integer at an address, and give its old value."""
    value = promote(operand, address)[0]
    pointer = _pointer(address, _ADDRESS)
    return value.with_ir(address.builder.atomic_rmw(operation, pointer, value.ir, "acq_rel"))


# Functions take and return 64-bit integers.


def new_module() -> Any:
    return ir.Module()


def define(module: Any, name: str, arity: int, body: Callable[..., Value | None]) -> Any:
    """Define a function whose code `body` records. One without a name is private to its module."""
    signature = ir.FunctionType(_ADDRESS, [_ADDRESS] * arity)
    function = ir.Function(module, signature, name or module.get_unique_name("private"))
    function.linkage = "" if name else "internal"
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block("stack"))
    start = function.append_basic_block("start")
    builder.branch(start)
    builder.position_at_end(start)
    result = body(*(Value(builder, argument, INT64) for argument in function.args))
    builder.ret(_ADDRESS(0) if result is None else result.astype(INT64).ir)
    return function


def call_c(name: str, argument: Value) -> Value:
    """Call one of the C functions that `compiler.py` makes known to the linker."""
    return argument.with_ir(_call(argument.builder, name, _ADDRESS, argument.ir))


def address_of(function: Any, builder: Any) -> Value:
    return Value(builder, builder.ptrtoint(function, _ADDRESS), INT64)


def call(address: Value, *arguments: ValueLike) -> Value:
    """Call the function at an address. Narrower integers travel in the same registers."""
    integers = [value.ir for value in promote(address, *arguments)[1:]]
    callee = _pointer(address, ir.FunctionType(_ADDRESS, [_ADDRESS] * len(integers)))
    return address.with_ir(address.builder.call(callee, integers))

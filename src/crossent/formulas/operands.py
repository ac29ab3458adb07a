"""Operands: the named values that kernels read and write.

An `Operand` is only a declaration, used as a key. A kernel is *given* a mapping from operands to
arrays or numbers, and is asked for the operands that are *wanted*.

Whatever is given is never computed. So a backward pass is spared a sweep by giving it the
statistics of the forward pass. An option is on exactly where its operand is given.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import cache, cached_property, wraps
from typing import Any, TypeAlias, TypeVar, cast

Array: TypeAlias = Any
"""An array of any framework, or a symbolic value inside a kernel."""
Formula: TypeAlias = Callable[[Any], Array]
"""A function of a `Row`; or of an `Element`, if its result has one value for each class."""
Values: TypeAlias = "Mapping[Operand, Array]"
"""The arrays or numbers that some operands have in one call."""
Maker = TypeVar("Maker", bound=Callable[..., Any])

_declared: "dict[str, Operand]" = {}


class Kind(Enum):
    """The shape of an operand."""

    FULL = auto()
    """One value for each class of each row, with the class axis last."""
    PER_CLASS = auto()
    """One value for each class, shared by all rows, as class weights are."""
    PER_ROW = auto()
    """One value for each row, as labels are."""
    SCALAR = auto()
    """A Python number, or an array without axes.

    Under JAX's `vmap` it may have one value for each row, if no scalar result uses it.
    """
    LAYER = auto()
    """A part of a linear layer, from which `kernels.linear` makes logits."""
    PICKS = auto()
    """A few values a row, at chosen classes. They are for `kernels.picks`, and not for kernels."""
    PACKED = auto()
    """A part of a fused layer's logits in 16 bits. No formula sees it."""


class ValueType(Enum):
    """The type in which formulas see an operand, whatever it is stored in."""

    REAL = auto()
    """The type of results: float64 if a primary input has it, and otherwise float32."""
    WIDE = auto()
    """float64, where the device has it."""
    INDEX = auto()
    """An integer."""
    FLAG = auto()
    """A boolean."""


@dataclass(frozen=True, eq=False, repr=False)
class Operand:
    """A named input or result of a kernel. Operands compare by identity, and sort by name."""

    name: str
    kind: Kind
    value_type: ValueType = ValueType.REAL
    _: KW_ONLY
    masked: float = 0.0
    """What a back end reads past the end of a row. This value changes no statistic."""
    is_primary: bool = False
    """Whether it is a main input, such as the logits.

    Those decide the type of the results, and the first of them also gives their shape and device.
    """
    like: "Operand | None" = None
    """For a full result, the input whose stored type it takes."""

    def __post_init__(self) -> None:
        _declared[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __lt__(self, other: "Operand") -> bool:
        return self.name < other.name

    @cached_property
    def gradient(self) -> "Gradient":
        """The operand for the gradient with respect to this one.

        A backward pass is given `result.gradient`, the upstream gradient, and is asked for
        `input.gradient`.
        """
        like = self if self.kind is Kind.FULL else None
        return Gradient(f"{self.name}_gradient", self.kind, like=like, wrt=self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gradient(Operand):
    """The gradient with respect to `wrt`.

    Kernels give that of a per-class operand row by row, and `kernels/derivatives.py` adds the rows
    up.
    """

    wrt: Operand


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measure(Operand):
    """An operand that a formula computes from others, such as an entropy or a loss."""

    value: Formula
    derivatives: Mapping[Operand, Formula] = field(default_factory=dict)
    """Its derivative with respect to each operand that it is made of.

    For a full measure that would be a Jacobian, so its formula gives the product with its upstream
    gradient instead.
    """
    gradient_bound: Formula | None = None
    """A bound on the size of its derivative with respect to any one transformed logit.

    A float16 layer scales its gradient by this. Only measures made directly of the logits need one.
    """
    shift_derivative: Formula | None = None
    """Its derivative with respect to a number added to all the transformed logits, or None if that
    is 0. The gradient of a learned temperature uses it.
    """


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Total(Operand):
    """The sum over all rows of the per-row operand `of`. Make one with `total`."""

    of: Operand


def declared_once(make: Maker) -> Maker:
    """Cache a function that declares an operand, so that one name always stands for one object.

    Unlike `functools.cache`, it treats positional, keyword and default arguments alike.
    """
    parameters = inspect.signature(make)
    made = dict[Any, Operand]()

    @wraps(make)
    def remembered(*arguments: Any, **options: Any) -> Operand:
        call = parameters.bind(*arguments, **options)
        call.apply_defaults()
        key = tuple(call.arguments.values())
        return made.get(key) or made.setdefault(key, make(*arguments, **options))

    return cast(Maker, cache(remembered))


@cache
def total(of: Operand) -> Total:
    """The sum of a per-row operand over all rows."""
    return Total(f"total_{of.name}", Kind.SCALAR, ValueType.WIDE, of=of)


def named(name: str) -> Operand:
    """Look an operand up by its name, as PyTorch's custom operators can pass only strings."""
    return _declared[name]


LOGITS = Operand("logits", Kind.FULL, masked=-math.inf, is_primary=True)
Q_LOGITS = Operand("q_logits", Kind.FULL, masked=-math.inf, is_primary=True)
TARGETS = Operand("targets", Kind.FULL)
"""Soft targets: a distribution for each row."""
LABELS = Operand("labels", Kind.PER_ROW, ValueType.INDEX)
"""Hard targets: a class index for each row."""
IGNORE_INDEX = Operand("ignore_index", Kind.SCALAR, ValueType.INDEX)
FIRST_CLASS = Operand("first_class", Kind.SCALAR, ValueType.INDEX)
"""The index of the first class, where a kernel is given only a range of each row's logits."""
MASK = Operand("mask", Kind.PER_ROW, ValueType.FLAG)
"""False for a row that is left out."""
WEIGHTS = Operand("weights", Kind.PER_ROW)
CLASS_WEIGHTS = Operand("class_weights", Kind.PER_CLASS)
SMOOTHING = Operand("smoothing", Kind.SCALAR)
Z_LOSS = Operand("z_loss", Kind.SCALAR)
NORMALIZER = Operand("normalizer", Kind.SCALAR, ValueType.WIDE)
UNIT = Operand("unit", Kind.SCALAR)
"""One nat in the unit of the results: `1 / log(base)`."""

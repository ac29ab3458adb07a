"""What kernels read and write.

A kernel is asked for some operands and is given others. Whatever is given is never computed, so
a backward pass is spared a sweep by giving it the statistics of the forward pass. An option is on
where its operand is given.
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
"""A function of a `Row`, or of an `At` where it has one value a class."""
Values: TypeAlias = "Mapping[Operand, Array]"
Maker = TypeVar("Maker", bound=Callable[..., Any])

_declared: "dict[str, Operand]" = {}


class Kind(Enum):
    FULL = auto()
    """One value for each class of each row, with the class axis last."""
    PER_CLASS = auto()
    PER_ROW = auto()
    SCALAR = auto()
    """A Python number, or an array without axes. Where no scalar result uses it, one a row."""
    LAYER = auto()
    """A part of a linear layer, from which `kernels.linear` makes logits."""
    PICKS = auto()
    """A few values a row, at chosen classes. They are for `kernels.picks`, and not for kernels."""
    PACKED = auto()
    """A part of a fused layer's logits in 16 bits. No formula sees it."""


class Holds(Enum):
    """The type in which formulas see an operand, whatever it is stored in."""

    REAL = auto()
    WIDE = auto()
    """float64, where the device has it."""
    INDEX = auto()
    FLAG = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Operand:
    name: str
    kind: Kind
    holds: Holds = Holds.REAL
    _: KW_ONLY
    masked: float = 0.0
    """Its value at a class that does not exist, which changes no statistic."""
    leads: bool = False
    """Whether its type has a say in that of the results: float64 if one such has it."""
    like: "Operand | None" = None
    """For a full result, the input whose type it has."""

    def __post_init__(self) -> None:
        _declared[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __lt__(self, other: "Operand") -> bool:
        return self.name < other.name

    @cached_property
    def gradient(self) -> "Gradient":
        """The gradient by this operand. That by a measure is the upstream gradient."""
        like = self if self.kind is Kind.FULL else None
        return Gradient(f"{self.name}_gradient", self.kind, like=like, by=self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gradient(Operand):
    """Kernels give one by a per-class operand row by row; `derivatives` adds those up."""

    by: Operand


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measure(Operand):
    value: Formula
    slopes: Mapping[Operand, Formula] = field(default_factory=dict)
    """Its derivative by each operand that it is made of. A full measure has no one such number,
    so its formula gives the product with its own gradient."""
    steepest: Formula | None = None
    """A bound on its slope by any one transformed logit, where its parts give none."""
    drift: Formula | None = None
    """Its slope where all the transformed logits move together, unless that is 0."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Total(Operand):
    of: Operand


def declared_once(make: Maker) -> Maker:
    """`cache`, however the arguments are spelled: an operand's name must stand for one object."""
    parameters, made = inspect.signature(make), dict[Any, Operand]()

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
    return Total(f"total_{of.name}", Kind.SCALAR, Holds.WIDE, of=of)


def named(name: str) -> Operand:
    """The operand that a framework's operator was told of in a string."""
    return _declared[name]


LOGITS = Operand("logits", Kind.FULL, masked=-math.inf, leads=True)
Q_LOGITS = Operand("q_logits", Kind.FULL, masked=-math.inf, leads=True)
TARGETS = Operand("targets", Kind.FULL)
"""Soft targets."""
LABELS = Operand("labels", Kind.PER_ROW, Holds.INDEX)
IGNORE_INDEX = Operand("ignore_index", Kind.SCALAR, Holds.INDEX)
FIRST_CLASS = Operand("first_class", Kind.SCALAR, Holds.INDEX)
"""Where the logits start, if they are only some of each row's."""
MASK = Operand("mask", Kind.PER_ROW, Holds.FLAG)
"""False for a row that is left out."""
WEIGHTS = Operand("weights", Kind.PER_ROW)
CLASS_WEIGHTS = Operand("class_weights", Kind.PER_CLASS)
SMOOTHING = Operand("smoothing", Kind.SCALAR)
Z_LOSS = Operand("z_loss", Kind.SCALAR)
NORMALIZER = Operand("normalizer", Kind.SCALAR, Holds.WIDE)
UNIT = Operand("unit", Kind.SCALAR)
"""One nat in the unit of the results."""

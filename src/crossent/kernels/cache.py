"""Caches of kernels and plans, which stay bounded in a program whose shapes never repeat."""

from collections.abc import Callable, Hashable
from typing import Any

from crossent.arrays import is_number
from crossent.formulas.operands import Array, Operand, Values
from crossent.kernels.stages import Kernel

_MAX_ENTRIES = 4096

_kernels: dict[Hashable, Kernel] = {}


def remember(cache: dict[Any, Any], key: Any, entry: Any) -> None:
    """Add an entry to a cache, which is emptied first if it is full."""
    if len(cache) >= _MAX_ENTRIES:
        cache.clear()
    cache[key] = entry


def cached_kernel(
    make: Callable[[Any, tuple[Operand, ...], Values, Array], Kernel],
    place: Hashable,
    layout: Callable[[Array], Hashable],
    wanted: tuple[Operand, ...],
    inputs: Values,
    out: Array,
) -> Kernel:
    """Return `make(place, wanted, inputs, out)`, which is called once for each set of layouts.

    `place` is where the arrays are, such as their device. `layout` gives the type, shape and
    strides of an array.
    """
    layouts = [None if is_number(value) else layout(value) for value in inputs.values()]
    key = (place, wanted, None if out is None else layout(out), *inputs, *layouts)
    kernel = _kernels.get(key)
    if kernel is None:
        kernel = make(place, wanted, inputs, out)
        remember(_kernels, key, kernel)
    return kernel

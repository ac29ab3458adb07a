"""Converts lists, data frames and the like to arrays, and refuses what would lose its meaning."""

import sys
from typing import Any

import numpy as np

from crossent.arrays import Host


def leaf_types(value: Any) -> set[type]:
    """The types of what is in nested lists and tuples."""
    if not isinstance(value, list | tuple):
        return {type(value)}
    found = set(map(type, value))
    nested = {kind for kind in found if issubclass(kind, list | tuple)}
    return (found - nested).union(*map(leaf_types, value)) if nested else found


def unwrapped(value: Any) -> Any:
    """The tensor in a Keras variable, which NumPy would read without its gradient."""
    keras = sys.modules.get("keras")
    return value.value if keras and isinstance(value, keras.Variable) else value


def dtensor_type() -> type | None:
    """PyTorch's `DTensor`, or None if the program has not imported it, and so has none."""
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return None if module is None else module.DTensor


def is_dtensor(value: Any) -> bool:
    dtensor = dtensor_type()
    return dtensor is not None and isinstance(value, dtensor)


def to_numpy(value: Any) -> Host:
    """`np.asarray`, except that it refuses masked and sparse arrays, and reads nullable columns."""
    if "numpy.ma" in sys.modules and any(
        issubclass(kind, np.ma.MaskedArray) for kind in leaf_types(value)
    ):
        raise ValueError("a masked array's mask would be lost; fill it first, logits with -inf")
    if hasattr(value, "todense"):
        raise not_dense("sparse")
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "dtypes") and hasattr(value, "columns"):
        # NumPy sees a data frame of nullable numbers as objects.
        dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in value.dtypes]
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            return np.asarray(value.to_numpy(np.result_type(np.float32, *dtypes), na_value=np.nan))
    return array


def by_label(other: Any, like: Any, axis: Any) -> Any:
    """`other` with its classes in the order of `like`'s, if both are pandas objects.

    `axis` holds the classes in whichever has more axes. Rows are left as they are.
    """
    if not (hasattr(type(other), "iloc") and hasattr(type(like), "iloc")):
        return other
    rank = max(other.ndim, like.ndim)
    for place in range(rank) if axis is None else np.ravel(axis).tolist():
        if not -rank <= place < rank:
            break  # The reader reports it.
        own_place = place % rank if other.ndim == rank else 0
        own = other.axes[own_place]
        wanted = like.axes[place if like.ndim == rank else 0]
        if not own.equals(wanted):
            if not (own.is_unique and wanted.is_unique and set(own) == set(wanted)):
                raise ValueError(
                    f"two pandas objects have different classes: {_first_few(wanted)} and "
                    f"{_first_few(own)}. Use p.align(q, fill_value=0) to add the missing ones, or "
                    ".to_numpy() to pair them by position"
                )
            other = other.take(own.get_indexer(wanted), axis=own_place)
    return other


def _first_few(labels: Any) -> str:
    return str(labels[:8].tolist())[:-1] + (", ...]" if len(labels) > 8 else "]")


def not_dense(kind: str) -> ValueError:
    remedy = "convert it to a dense one"
    if kind != "sparse":
        remedy = "pad it, and give the padding weight 0; or pass its rows as one flat array"
    return ValueError(f"crossent takes dense arrays, but one is {kind}: {remedy}")

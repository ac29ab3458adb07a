"""Integer arithmetic on sizes and strides, which every back end needs."""

from collections.abc import Sequence


def ceil_div(total: int, step: int) -> int:
    """`total / step`, rounded up."""
    return -(-total // step)


def round_up(total: int, step: int) -> int:
    """The smallest multiple of `step` that is at least `total`."""
    return total + -total % step


def slices(total: int, step: int) -> list[slice]:
    """Cut `range(total)` into slices of length `step`, of which the last may be shorter."""
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def dense_strides(shape: Sequence[int], like: Sequence[int] = ()) -> tuple[int, ...]:
    """The strides, in elements, of an array that has no gaps.

    Its axes lie in memory in the same order as those with the strides `like`. It is row-major if
    those are not given, or are broadcast.
    """
    order = list(range(len(shape)))
    if like and all(stride or size == 1 for stride, size in zip(like, shape, strict=True)):
        long = [axis for axis in order if shape[axis] != 1]
        ranked = iter(sorted(long, key=lambda axis: -abs(like[axis])))
        order = [next(ranked) if axis in long else axis for axis in order]
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def joined_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[tuple[int, list[int]]]:
    """The axes of some arrays, with neighbours joined where every array's strides allow it.

    Each is a size, and each array's stride on it. Axes of size 1 are left out.
    """
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        on_axis = [own[axis] for own in strides]
        if axes and axes[-1][1] == [stride * size for stride in on_axis]:
            outer_size, _ = axes.pop()
            size *= outer_size
        axes.append((size, on_axis))
    return axes

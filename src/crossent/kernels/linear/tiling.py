"""How a linear layer's logits are cut into tiles that fit the workspace."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

_GRAIN = 16


class Costs(NamedTuple):
    """Bytes of workspace."""

    logit: int
    row: int
    """For each row of a tile: its hidden states, their gradients and its statistics."""
    block_class: int = 0
    """For each class of a block: its weights, converted."""
    tile_class: int = 0
    """For each class of a tile: the sum of a weight gradient that is stored in a narrower type."""

    def block(self, classes: int, workspace: int) -> int:
        """A small part of the workspace, so that a block stays in cache between its two uses."""
        return even(classes, workspace // 24 // self.block_class if self.block_class else classes)

    def whole_rows(self, classes: int, workspace: int, extra: int) -> int:
        """How many whole rows fit, if each takes `extra` bytes more."""
        spare = workspace - self.block(classes, workspace) * self.block_class
        return spare // (classes * self.logit + self.row + extra)


class Tiling(NamedTuple):
    """The largest tile, and the most classes that one matrix product takes of it."""

    rows: int
    classes: int
    block: int

    def aligned_down(self, alignment: int) -> "Tiling":
        return Tiling(self.rows, *(aligned_down(width, alignment) for width in self[1:]))


def plan_whole_columns(
    rows: int, classes: int, costs: Costs, workspace: int, fewest: int
) -> Tiling | None:
    """Tiles of all rows, each of which finishes its block of the weight gradient.

    None if they would have under `fewest` classes: each reads the hidden states and their gradient.
    """
    fit = (workspace - rows * costs.row) // max(rows * costs.logit, 1)
    if fit < min(classes, fewest):
        return None
    return Tiling(max(rows, 1), width := even(classes, fit), width)


def plan_tiles(rows: int, classes: int, costs: Costs, workspace: int) -> Tiling:
    """Tiles about as tall as they are wide, for which matrix products read the least."""
    least = costs.logit + costs.row + costs.block_class + costs.tile_class
    if workspace < least:
        raise ValueError(f"workspace is {workspace} bytes, but these sizes need at least {least}")
    spare = workspace - least
    height = even(
        rows,
        1 + min(int((spare / 2 / costs.logit) ** 0.5), spare // 4 // (costs.row + costs.logit)),
    )
    per_class = height * costs.logit + costs.block_class + costs.tile_class
    width = even(classes, (workspace - height * costs.row) // per_class)
    return Tiling(height, width, width)


def even(total: int, most: int) -> int:
    """The size of nearly equal pieces, none over `most`: a short one would cost like a full one."""
    # Matrix products are up to a tenth slower on sizes that end in a partial vector.
    grain = _GRAIN if most >= 2 * _GRAIN and total > most else 1
    pieces = max(-(-total // max(most - most % grain, 1)), 1)
    return max(-(-total // (pieces * grain)) * grain, 1)


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def round_up(total: int, step: int) -> int:
    return total + -total % step


def aligned_down(total: int, alignment: int) -> int:
    """Unless nothing would be left."""
    return total - total % alignment or total


def aligned_spans(total: int, step: int, alignment: int) -> list[slice]:
    """What is left after the last aligned place, such as 17 of 50,257, is a span of its own."""
    aligned = aligned_down(total, alignment)
    return spans(aligned, step) + [slice(aligned, total)] * (aligned < total)


def blocks_of(matrix: Any, elements: int) -> Iterator[tuple[slice, slice]]:
    """Of at most so many elements, and about square where the matrix is large both ways."""
    rows, columns = matrix.shape
    height = max(elements // max(columns, 1), min(rows, math.isqrt(elements)), 1)
    return product(spans(rows, height), spans(columns, max(elements // height, 1)))

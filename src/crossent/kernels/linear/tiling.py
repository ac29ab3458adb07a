"""How a linear layer's logits are cut into tiles that fit the workspace."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from crossent.kernels.sizes import ceil_div, slices

_GRAIN = 16
"""Pieces are multiples of this, as products are up to a tenth slower with a partial vector."""


class TileCosts(NamedTuple):
    """The bytes of workspace that a tile takes.

    A tile may be multiplied in narrower *blocks* of classes, so that only a block of the weights
    needs converting at a time.
    """

    logit: int
    """For each logit of a tile: itself, and its gradient unless that overwrites it."""
    row: int
    """For each row of a tile: its hidden states, their gradients and its statistics."""
    block_class: int = 0
    """For each class of a block: its weights, converted."""
    tile_class: int = 0
    """For each class of a tile: the sum of a weight gradient that is stored in a narrower type."""

    def block(self, classes: int, workspace: int) -> int:
        """The classes in a block.

        Its weights take a 24th of the workspace, and so stay in cache.
        """
        return even_piece_size(
            classes, workspace // 24 // self.block_class if self.block_class else classes
        )

    def full_width_rows(self, classes: int, workspace: int, extra: int) -> int:
        """How many whole rows fit, if each takes `extra` bytes more."""
        spare = workspace - self.block(classes, workspace) * self.block_class
        return spare // (classes * self.logit + self.row + extra)


class Tiling(NamedTuple):
    """The rows and the classes of the largest tile, and the classes of a block within it."""

    rows: int
    classes: int
    block: int

    def aligned_down(self, alignment: int) -> "Tiling":
        return Tiling(self.rows, *(aligned_down(width, alignment) for width in self[1:]))


def plan_full_height_tiles(
    rows: int, classes: int, costs: TileCosts, workspace: int, fewest: int
) -> Tiling | None:
    """Tiles of all the rows, each of which finishes its classes of the weight's gradient.

    It gives None if they would have under `fewest` classes. Each tile reads all the hidden states
    and rewrites their gradient, so narrow ones do not pay.
    """
    fit = (workspace - rows * costs.row) // max(rows * costs.logit, 1)
    if fit < min(classes, fewest):
        return None
    return Tiling(max(rows, 1), width := even_piece_size(classes, fit), width)


def plan_tiles(rows: int, classes: int, costs: TileCosts, workspace: int) -> Tiling:
    """Tiles about as tall as they are wide, for which matrix products read the least."""
    smallest = costs.logit + costs.row + costs.block_class + costs.tile_class
    if workspace < smallest:
        raise ValueError(
            f"workspace is {workspace} bytes, but these sizes need at least {smallest}"
        )
    spare = workspace - smallest
    # The height is that of a square of logits in half the room, if its rows take at most a quarter.
    square = int((spare / 2 / costs.logit) ** 0.5)
    height = even_piece_size(rows, 1 + min(square, spare // 4 // (costs.row + costs.logit)))
    per_class = height * costs.logit + costs.block_class + costs.tile_class
    width = even_piece_size(classes, (workspace - height * costs.row) // per_class)
    return Tiling(height, width, width)


def even_piece_size(total: int, most: int) -> int:
    """The smallest size that cuts `total` into the fewest pieces of at most `most`.

    That evens them out, as a short last piece would cost nearly as much as a full one. Large pieces
    are a multiple of `_GRAIN`, so the last of very many may still be short.
    """
    grain = _GRAIN if most >= 2 * _GRAIN and total > most else 1
    pieces = max(ceil_div(total, max(most - most % grain, 1)), 1)
    return max(ceil_div(total, pieces * grain) * grain, 1)


def aligned_down(total: int, alignment: int) -> int:
    """Round down to a multiple of `alignment`, unless that would give 0."""
    return total - total % alignment or total


def aligned_slices(total: int, step: int, alignment: int) -> list[slice]:
    """`slices`, with what is left after the last aligned place, such as 17 of 50,257, apart."""
    aligned = aligned_down(total, alignment)
    left_over = [slice(aligned, total)] if aligned < total else []
    return slices(aligned, step) + left_over


def matrix_blocks(matrix: Any, elements: int) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into blocks of at most `elements`, about square if it is large both ways."""
    rows, columns = matrix.shape
    height = max(elements // max(columns, 1), min(rows, math.isqrt(elements)), 1)
    return product(slices(rows, height), slices(columns, max(elements // height, 1)))

"""The plan of one pass over a layer: all that is decided before the number of rows is known.

`planning.py` makes it once, for all the calls that differ only in their rows and values. A call
then only compares its number of rows with the limits here, in `routes.py`:

    up to `rows.one_tile`    all the logits at once, in `one_tile.py`
    beyond that              a tile at a time, in `tiled.py`

A pass that needs its logits twice, for statistics and then for a gradient, takes *full-width* tiles
if they fit. Those have all the classes of some rows. Each then gives its statistics and its
gradient at once. But each also adds to the whole of the weight's gradient, and for 16-bit weights
that takes a *float32 sum* as large as the weight.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from crossent.formulas.layers import Layer
from crossent.formulas.operands import Operand
from crossent.kernels.linear.device import Device, Peers
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.linear.tiling import TileCosts


class RowLimits(NamedTuple):
    """The numbers of rows at which a pass changes how it works. `limits.py` works them out."""

    unfiltered: int = 0
    """Up to this, ignored rows are not filtered out: finding them takes longer than it saves."""
    one_tile: int = 0
    """Up to this, all the logits are made at once. It is 0 if they never may be."""
    full_width: int = 0
    """The most rows in a full-width tile of the tiled route."""
    full_width_without_sum: int = 0
    """The same where a 16-bit weight's gradient is added up in its own type, with no float32 copy.

    The tile may then be as large as that copy. For wider weights it equals `full_width`.
    """


_NO_COSTS, _NO_LIMITS = TileCosts(0, 0), RowLimits()


@dataclass(frozen=True)
class LinearPlan:
    """How to run one pass. A forward and a backward pass each have a plan of their own."""

    # What the pass must do

    device: Device
    settings: LinearSettings
    peers: Peers | None
    """The other processes, if the vocabulary is split."""
    wanted: tuple[Operand, ...]
    layers: list[Layer]
    """There are two for a divergence, and otherwise one."""
    wrt: tuple[Operand, ...]
    """The parts of the layers whose gradients are wanted: hidden states, weights or biases."""
    workspace: int
    """The bytes for its tiles. Its results, and float32 sums of their size, come on top.

    `limits.py` has the one case in which tiles may be larger.
    """
    classes: int
    """The class count to plan with: the largest shard's, rounded up to the device's alignment."""
    hidden_size: int
    """The larger one, if there are two layers."""

    # How it multiplies

    factor_type: Any
    """The type of the two matrices that go into a product, such as bfloat16."""
    logit_type: Any
    """The type that a product gives: `factor_type` if the device rounds it, or else `sum_type`."""
    sum_type: Any
    """The type in which products are added up over tiles: float32, or float64 for such inputs."""
    is_fused: bool
    """Whether the kernel does the first product itself, as in `fused.py`."""
    may_copy_weights: bool
    """False if the caller's workspace is too small for a float32 array of the weights' size."""
    casts_weights_once: bool
    """Whether each weight is copied whole to a narrower `factor_type`, as under autocast."""
    casts_weights_by_block: bool
    """Whether a weight that no product can take as it is gets converted a block at a time."""
    scales_gradient: bool
    """Whether the logits' gradient is scaled to the range of float16, by `scaling.py`."""
    overwrites_tiles: bool
    """Whether a tile's gradient is written over its logits."""
    max_tiles_without_sum: int
    """Over up to this many tiles of rows, products add to the weight's gradient in its own type.

    Over more tiles it is added up in `sum_type`, as 16 bits would round too often. For a wider
    weight the two types are the same.
    """

    # What fits the workspace. These depend on the fields above, and are filled in after them.

    costs: TileCosts = _NO_COSTS
    """The memory that a tile of this pass takes."""
    forward_costs: TileCosts = _NO_COSTS
    """The memory of a tile that gives only statistics, and no gradient."""
    rows: RowLimits = _NO_LIMITS
    saves_logits: bool = False
    """Whether this is a forward pass that leaves its logits to the backward pass."""
    is_given_logits: bool = False
    """Whether this is the backward pass that gets them, and so skips the first product."""

    @property
    def has_rounded_products(self) -> bool:
        """Whether this pass multiplies in 16 bits, on a device that rounds such products."""
        return bool(self.logit_type != self.sum_type)

    def has_full_width_tiles(self, rows: int) -> bool:
        """Whether full-width tiles would be tall enough to pay, for this many rows.

        Each reads all the weights and rewrites their gradient, however few rows it has.
        """
        return self.rows.full_width >= max(min(rows, self.device.min_rows), 1)

"""How much memory a layer's tiles take, and so how many rows fit the workspace.

These functions are given a plan that has its types, and work out its remaining fields.
"""

from crossent.formulas.layers import BLOCK, LAYER
from crossent.formulas.operands import Values
from crossent.kernels.linear.plan import LinearPlan, RowLimits
from crossent.kernels.linear.tiling import TileCosts
from crossent.kernels.sizes import round_up

_ROW_BYTES = 256
"""What is allowed for a row's statistics and their temporaries."""
_BLOCK_BYTES = 32
"""A fused kernel writes up to eight float32 statistics for each `BLOCK` of a row's classes."""
_FUSED_WORK_FACTOR = 8
"""A fused layer must be this many times as large as others before counting its rows pays."""


def tile_costs(plan: LinearPlan, inputs: Values) -> tuple[TileCosts, TileCosts]:
    """The memory of a tile that gives only statistics, and of one that gives gradients too."""
    factor_size, sum_size = plan.factor_type.itemsize, plan.sum_type.itemsize

    # A weight's gradient is added up in `sum_type`, which takes extra memory unless it is its own.
    weights = [inputs[layer.weight] for layer in plan.layers if layer.weight in plan.wrt]
    weight_sums = sum(w.shape[1] * sum_size for w in weights if w.dtype != plan.sum_type)

    if plan.is_fused:
        # The logits stay in registers. One byte for each bounds the statistics of their blocks.
        return (
            TileCosts(logit=1, row=_ROW_BYTES),
            TileCosts(logit=factor_size, row=_ROW_BYTES, tile_class=weight_sums),
        )

    # A tile's hidden states are gathered into a copy, and then converted into another.
    state_size = 0
    for layer in plan.layers:
        stored_size = inputs[layer.hidden].itemsize
        state_size += stored_size if stored_size == factor_size else stored_size + factor_size
    forward = TileCosts(
        logit=len(plan.layers) * (plan.logit_type.itemsize + plan.device.temporaries * sum_size),
        row=plan.hidden_size * state_size + _ROW_BYTES,
        block_class=plan.hidden_size * factor_size if plan.casts_weights_by_block else 0,
    )

    # The hidden states' gradient is a sum, to which a rounded product is added from its own array.
    state_gradient_size = sum_size + factor_size if plan.has_rounded_products else sum_size
    backward = forward._replace(
        logit=forward.logit if plan.overwrites_tiles else forward.logit + factor_size,
        row=forward.row + plan.hidden_size * state_gradient_size,
        tile_class=weight_sums,
    )
    return forward, backward


def row_limits(plan: LinearPlan, inputs: Values) -> RowLimits:
    """All the limits, for a plan that has its costs."""
    unfiltered = _max_unfiltered_rows(plan, inputs)
    return RowLimits(unfiltered, _max_one_tile_rows(plan, inputs, unfiltered), *_tile_heights(plan))


def _max_unfiltered_rows(plan: LinearPlan, inputs: Values) -> int:
    """Turn the device's limit on rows x hidden x classes into one on rows."""
    device = plan.device
    hidden_size = max(inputs[LAYER.weight].shape[1], device.min_effective_hidden)
    work = device.max_unfiltered_work * (_FUSED_WORK_FACTOR if plan.is_fused else 1)
    return int(work // (plan.settings.shard.all_classes * hidden_size))


def _max_one_tile_rows(plan: LinearPlan, inputs: Values, unfiltered: int) -> int:
    """The most rows for which `one_tile.py` stays within the workspace; 0 if it cannot be used."""
    device, settings, classes = plan.device, plan.settings, plan.settings.shard.all_classes
    if plan.is_fused:
        # Packed logits take 2 bytes each. If they must be left intact, so does their gradient.
        copies = 2 if settings.saves and not settings.may_overwrite else 1
        return plan.workspace // (copies * 2 * round_up(classes, BLOCK))

    # Only the tiled route has the code for these.
    if (
        settings.shard.group
        or plan.factor_type == device.arrays.xp.float16
        or device.temporaries
        or any(inputs[layer.weight].shape[1] == 0 for layer in plan.layers)
    ):
        return 0

    if not device.is_host:
        # On a GPU one tile is only for layers that are too small to wait for a count of the rows.
        # The workspace must hold four arrays of their logits' size.
        return min(unfiltered, plan.workspace // (4 * classes * int(plan.sum_type.itemsize)))

    spare = plan.workspace
    if plan.casts_weights_by_block:  # This route casts each weight whole, and its gradient too.
        copies = len(plan.layers) + sum(layer.weight in plan.wrt for layer in plan.layers)
        spare -= copies * classes * plan.hidden_size * plan.factor_type.itemsize
    # Each row has its logits; and its hidden states twice, the second for their gradient.
    row_bytes = plan.forward_costs.logit * classes + 2 * plan.forward_costs.row
    if len(plan.layers) > 1:  # The gradients cannot overwrite the logits.
        gradients = sum(any(part in plan.wrt for part in layer.parts) for layer in plan.layers)
        row_bytes += gradients * classes * plan.logit_type.itemsize
    return max(spare, 0) // row_bytes


def _tile_heights(plan: LinearPlan) -> tuple[int, int]:
    """The most rows in a full-width tile: where there is a float32 sum, and where there is none.

    That sum is not taken out of the workspace: a pass holds both. So a caller's workspace that is
    smaller than the sum rules these tiles out.
    """
    sum_bytes = plan.classes * plan.costs.tile_class
    if sum_bytes and plan.factor_type != plan.sum_type and not plan.may_copy_weights:
        return 0, 0

    with_sum = without_sum = plan.workspace
    if plan.device.is_host and plan.has_rounded_products and plan.settings.workspace is None:
        # A CPU's 16-bit products are slow on short tiles. So by default a tile may take memory
        # that the call needs in any case, but not yet: that of the 16-bit gradient, which is made
        # from the sum only after the last tile. Where no sum is made, it may take the sum's.
        rounded_gradient_bytes = sum_bytes // 2
        with_sum = max(plan.workspace, rounded_gradient_bytes)
        without_sum = max(plan.workspace, sum_bytes)
    statistics = _BLOCK_BYTES * plan.classes // BLOCK if plan.is_fused else 0
    return (
        plan.costs.full_width_rows(plan.classes, with_sum, statistics),
        plan.costs.full_width_rows(plan.classes, without_sum, statistics),
    )

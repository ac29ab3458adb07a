"""All that is decided about one pass over a layer, before the number of its rows is known."""

from dataclasses import dataclass, replace
from typing import Any

from crossent.arrays import leaders
from crossent.formulas.layers import BLOCK, LAYER, Q_LAYER, Layer, layers_in
from crossent.formulas.operands import CLASS_WEIGHTS, Gradient, Kind, Operand, Values
from crossent.formulas.picks import IDS
from crossent.formulas.sides import P
from crossent.kernels.linear.device import Device, Peers
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.linear.tiling import Costs, round_up

_ROW_OVERHEAD = 256  # Bytes of statistics and their temporaries.
_FUSED_WORK = 8
"""A fused layer may be so many times as large as a small one, and still not pay for a wait."""
_PACKED_SCALES = 2.0**-8, 2.0**8
"""Between these, float16 has the range for every distance whose exponential is not 0 or 1."""
# A cap would make a far class matter, and an array of temperatures has no known range.
_UNFUSED = frozenset((Q_LAYER.hidden, IDS, P.squeeze, P.row_scale))
_UNPLANNED = Costs(0, 0)
TMA_ELEMENTS = 8
"""Hopper's tensor memory accelerator (TMA) moves rows of whole 16-byte vectors."""


@dataclass(frozen=True)
class LinearPlan:
    device: Device
    settings: LinearSettings
    peers: Peers | None
    wanted: tuple[Operand, ...]
    layers: list[Layer]
    by: tuple[Operand, ...]
    """The parts of the layers whose gradients are wanted."""
    workspace: int
    classes: int
    """Those of the largest shard, aligned."""
    widest: int
    """The largest hidden size."""

    # How it multiplies

    factor_type: Any
    logit_type: Any
    sum_type: Any
    fuses: bool
    """Whether the kernels make the logits themselves."""
    may_copy_weights: bool
    """A small workspace asks that no array as large as a weight be made."""
    narrows_weights: bool
    """Whether a weight is copied once to the factors' type, as under autocast."""
    converts_weights: bool
    """Whether weights are converted a block at a time, for each product."""
    scales_gradient: bool
    """Whether the logits' gradient is scaled to the range of float16."""
    overwrites_tiles: bool
    """Whether a tile's gradient takes the place of its logits."""
    unsummed_tiles: int
    """Over so many tiles of rows, products give a weight's gradient with no float32 sum."""

    # What follows from that for memory

    costs: Costs = _UNPLANNED
    forward_costs: Costs = _UNPLANNED
    """Those of a tile that gives no gradient."""
    small_rows: int = 0
    """Up to so many rows, counting those that are ignored would take longer than it saves."""
    one_tile_rows: int = 0
    """Up to so many rows, all the logits are made at once."""
    tile_rows: int = 0
    """The most whole rows in one of several tiles."""
    tall_rows: int = 0
    """The same, where that spares a float32 sum."""
    saves_logits: bool = False
    is_given_logits: bool = False

    def has_whole_row_tiles(self, rows: int) -> bool:
        """Each tile reads all the weights and their gradient, so short ones do not pay."""
        return self.tile_rows >= max(min(rows, self.device.fewest_rows), 1)


def can_pack(scale: Any) -> bool:
    return bool(_PACKED_SCALES[0] <= scale <= _PACKED_SCALES[1])


def plan_layer(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None = None,
) -> LinearPlan:
    """It reads only types, strides and hidden sizes."""
    plan = _plan_products(device, wanted, inputs, settings, peers)
    plan = _with_tile_heights(_with_costs(plan, inputs))

    depth = max(inputs[LAYER.weight].shape[1], device.small_depth)
    small_work = device.small_work * (_FUSED_WORK if plan.fuses else 1)
    plan = replace(plan, small_rows=small_work // (settings.shard.all_classes * depth))
    one_tile_rows = _one_tile_rows(plan, inputs)

    # A tracer may have promised what this device turns out not to make.
    keeps = settings.keeps == ("packed" if plan.fuses else "logits" if one_tile_rows else None)
    return replace(
        plan,
        one_tile_rows=one_tile_rows,
        saves_logits=keeps and not plan.by,
        is_given_logits=keeps and bool(plan.by),
    )


def _plan_products(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None,
) -> LinearPlan:
    layers, workspace = layers_in(inputs), settings.workspace or device.default_workspace
    by = tuple(one.by for one in wanted if isinstance(one, Gradient) and one.kind is Kind.LAYER)
    weights = [inputs[layer.weight] for layer in layers]
    widths = [weight.shape[1] for weight in weights]
    factor_type, sum_type = device.types(leaders(inputs), settings.product_type)
    logit_type = factor_type if device.rounds else sum_type
    is_float16 = factor_type == device.arrays.xp.float16

    may_copy = settings.workspace is None or 4 * settings.shard.largest * sum(widths) <= workspace
    narrows = may_copy and factor_type.itemsize < min(weight.itemsize for weight in weights)
    fuses = (
        _suits_fusion(device, wanted, inputs, settings, factor_type)
        and (weights[0].dtype == factor_type or narrows)
        and device.can_fuse()
    )
    are_operands = all(device.is_operand(weight, factor_type) for weight in weights)
    return LinearPlan(
        device=device,
        settings=settings,
        peers=peers,
        wanted=wanted,
        layers=layers,
        by=by,
        workspace=workspace,
        classes=round_up(settings.shard.largest, device.alignment),
        widest=max(widths),
        factor_type=factor_type,
        logit_type=logit_type,
        sum_type=sum_type,
        fuses=fuses,
        may_copy_weights=may_copy,
        narrows_weights=narrows,
        converts_weights=not (narrows or fuses or are_operands),
        scales_gradient=is_float16 and bool(by),
        # The logits of two layers are needed again, for the other's gradient.
        overwrites_tiles=logit_type == factor_type and len(layers) == 1,
        # A second rounded product adds to the first for less error than a float32 sum of both has.
        unsummed_tiles=0 if is_float16 else 2 if logit_type != sum_type else 1,
    )


def _with_costs(plan: LinearPlan, inputs: Values) -> LinearPlan:
    factor_size, sum_size = plan.factor_type.itemsize, plan.sum_type.itemsize
    states = [inputs[layer.hidden].itemsize for layer in plan.layers]
    # Hidden states are held as they are gathered, and as they are converted.
    state_size = sum(size + factor_size * (size != factor_size) for size in states)
    forward = Costs(
        logit=len(plan.layers) * (plan.logit_type.itemsize + sum_size * plan.device.temporaries),
        row=plan.widest * state_size + _ROW_OVERHEAD,
        block_class=plan.widest * factor_size * plan.converts_weights,
    )
    weights = [inputs[layer.weight] for layer in plan.layers if layer.weight in plan.by]
    gradient_size = sum_size + factor_size * (plan.logit_type != plan.sum_type)
    backward = forward._replace(
        logit=forward.logit + factor_size * (not plan.overwrites_tiles),
        row=forward.row + plan.widest * gradient_size,
        tile_class=sum(w.shape[1] * sum_size for w in weights if w.dtype != plan.sum_type),
    )
    if plan.fuses:  # A tile is its gradient, or else only the statistics of its blocks.
        forward = Costs(logit=1, row=_ROW_OVERHEAD)
        backward = backward._replace(logit=factor_size, row=_ROW_OVERHEAD)
    return replace(plan, costs=backward if plan.by else forward, forward_costs=forward)


def _with_tile_heights(plan: LinearPlan) -> LinearPlan:
    """Tiles of whole rows add to a float32 sum of each weight's whole gradient."""
    sum_bytes = plan.classes * plan.costs.tile_class
    if sum_bytes and plan.factor_type != plan.sum_type and not plan.may_copy_weights:
        return plan
    # Short tiles are slow in 16 bits. By default they may take the room of a weight's gradient
    # until its sum is rounded, or that of the sum where two tiles need none.
    is_rounded = plan.device.is_host and plan.logit_type != plan.sum_type
    room = sum_bytes if is_rounded and plan.settings.workspace is None else 0
    # A fused kernel gives up to eight float32 statistics a block.
    statistics = 32 * plan.classes // BLOCK if plan.fuses else 0
    tile_rows, tall_rows = (
        plan.costs.whole_rows(plan.classes, max(plan.workspace, size), statistics)
        for size in (room // 2, room)
    )
    return replace(plan, tile_rows=tile_rows, tall_rows=tall_rows)


def _one_tile_rows(plan: LinearPlan, inputs: Values) -> int:
    device, settings, classes = plan.device, plan.settings, plan.settings.shard.all_classes
    weights = [inputs[layer.weight] for layer in plan.layers]
    if plan.fuses:  # Kept logits that may not be overwritten have their gradient beside them.
        copies = 2 if settings.keeps and not settings.may_overwrite else 1
        return plan.workspace // (copies * 2 * round_up(classes, BLOCK))
    # Only the route of tiles exchanges statistics, scales float16 and bounds portable temporaries.
    is_float16 = plan.factor_type == device.arrays.xp.float16
    is_empty = not all(weight.shape[1] for weight in weights)
    if settings.shard.group or is_float16 or device.temporaries or is_empty:
        return 0
    if not device.is_host:  # Counting a larger layer's rows is worth the wait.
        return min(plan.small_rows, plan.workspace // (4 * classes * int(plan.sum_type.itemsize)))

    spare, row_size = plan.workspace, plan.forward_costs.logit * classes
    if plan.converts_weights:  # Each is converted whole, and so is its gradient.
        copies = len(weights) + sum(layer.weight in plan.by for layer in plan.layers)
        spare -= copies * classes * plan.widest * plan.factor_type.itemsize
    if len(plan.layers) > 1:
        sides = sum(any(part in plan.by for part in layer.parts) for layer in plan.layers)
        row_size += sides * classes * plan.logit_type.itemsize
    return max(spare, 0) // (row_size + 2 * plan.forward_costs.row)


def _suits_fusion(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    factor_type: Any,
) -> bool:
    weight = inputs[LAYER.weight]
    return (
        not device.is_host
        and factor_type == device.arrays.xp.bfloat16
        and weight.is_contiguous()
        and weight.shape[1] % TMA_ELEMENTS == 0 < weight.shape[1]
        and settings.may_pack
        and not settings.shard.group
        and _UNFUSED.isdisjoint(inputs)
        and CLASS_WEIGHTS.gradient not in wanted
    )

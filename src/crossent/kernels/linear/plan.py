"""All that is decided about one pass over a layer, before the number of its rows is known."""

from dataclasses import dataclass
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

    factor_type: Any
    logit_type: Any
    sum_type: Any
    fuses: bool
    """Whether the kernels make the logits themselves."""
    narrows_weights: bool
    """Whether a weight is copied once to the factors' type, as under autocast."""
    converts_weights: bool
    """Whether weights are converted a block at a time, for each product."""
    scales_gradient: bool
    """Whether the logits' gradient is scaled to the range of float16."""
    overwrites_tiles: bool
    """Whether a tile's gradient takes the place of its logits."""
    saves_logits: bool
    is_given_logits: bool

    workspace: int
    classes: int
    """Those of the largest shard, aligned."""
    widest: int
    """The largest hidden size."""
    costs: Costs
    forward_costs: Costs
    """Those of a tile that gives no gradient."""
    small_rows: int
    """Up to so many rows, counting those that are ignored would take longer than it saves."""
    one_tile_rows: int
    """Up to so many rows, all the logits are made at once."""
    tile_rows: int
    """The most whole rows in one of several tiles."""
    tall_rows: int
    """The same, where that spares a float32 sum."""
    unsummed_tiles: int
    """Over so many tiles of rows, products give a weight's gradient with no float32 sum."""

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
    layers, workspace = layers_in(inputs), settings.workspace or device.default_workspace
    by = tuple(one.by for one in wanted if isinstance(one, Gradient) and one.kind is Kind.LAYER)
    weights = [inputs[layer.weight] for layer in layers]
    widths = [weight.shape[1] for weight in weights]
    classes = round_up(settings.shard.largest, device.alignment)
    factor_type, sum_type = device.types(leaders(inputs), settings.product_type)
    logit_type = factor_type if device.rounds else sum_type
    factor_size, sum_size = factor_type.itemsize, sum_type.itemsize

    # A small workspace asks that no array as large as a weight be made.
    has_room_for_weights = (
        settings.workspace is None or 4 * settings.shard.largest * sum(widths) <= workspace
    )
    narrows = has_room_for_weights and factor_size < min(w.itemsize for w in weights)
    fuses = (
        _suits_fusion(device, wanted, inputs, settings, factor_type)
        and (weights[0].dtype == factor_type or narrows)
        and device.can_fuse()
    )
    converts = not (narrows or fuses or all(device.is_operand(w, factor_type) for w in weights))

    states = [inputs[layer.hidden].itemsize for layer in layers]
    # Hidden states are held as they are gathered, and as they are converted.
    state_size = sum(size + factor_size * (size != factor_size) for size in states)
    forward_costs = Costs(
        logit=len(layers) * (logit_type.itemsize + sum_size * device.temporaries),
        row=max(widths) * state_size + _ROW_OVERHEAD,
        block_class=max(widths) * factor_size * converts,
    )
    # The logits of two layers are needed again, for the other's gradient.
    overwrites = logit_type == factor_type and len(layers) == 1
    rounded = [inputs[o.weight] for o in layers if o.weight in by]
    costs = forward_costs._replace(
        logit=forward_costs.logit + factor_size * (not overwrites),
        row=forward_costs.row + max(widths) * (sum_size + factor_size * (logit_type != sum_type)),
        tile_class=sum(w.shape[1] * sum_size for w in rounded if w.dtype != sum_type),
    )
    if fuses:  # A tile is its gradient, or else only the statistics of its blocks.
        forward_costs = Costs(logit=1, row=_ROW_OVERHEAD)
        costs = costs._replace(logit=factor_size, row=_ROW_OVERHEAD)
    costs = costs if by else forward_costs

    # Tiles of whole rows add to a float32 sum of each weight's whole gradient.
    has_sums = has_room_for_weights or factor_size == sum_size or not costs.tile_class
    # Short tiles are slow in 16 bits. By default they may take the room of a weight's gradient
    # until its sum is rounded, or that of the sum where two tiles need none.
    may_borrow = device.is_host and logit_type != sum_type and settings.workspace is None
    sum_bytes = classes * costs.tile_class * may_borrow
    statistics = 32 * classes // BLOCK * fuses  # Up to eight float32 ones a block.
    tile_rows, tall_rows = (
        costs.whole_rows(classes, max(workspace, room), statistics) * has_sums
        for room in (sum_bytes // 2, sum_bytes)
    )

    all_classes, scales = settings.shard.all_classes, factor_type == device.arrays.xp.float16
    small_work = device.small_work * (_FUSED_WORK if fuses else 1)
    small_rows = small_work // (all_classes * max(widths[0], device.small_depth))
    if fuses:
        copies = 1 if settings.may_overwrite or not settings.keeps else 2
        one_tile_rows = workspace // (copies * 2 * round_up(all_classes, BLOCK))
    elif settings.shard.group or scales or 0 in widths or device.temporaries:
        one_tile_rows = 0
    elif device.is_host:
        # It also holds each converted weight, its gradient, and a gradient for each side's logits.
        copies = 0 if narrows else sum(w.dtype != factor_type or converts for w in weights)
        spare = workspace - copies * classes * max(widths) * factor_size * (1 + bool(rounded))
        sides = sum(any(part in by for part in layer.parts) for layer in layers)
        row_size = (forward_costs.logit + logit_type.itemsize * sides * (len(layers) > 1)) * classes
        one_tile_rows = max(spare, 0) // (row_size + 2 * forward_costs.row)
    else:
        one_tile_rows = min(small_rows, workspace // (4 * all_classes * sum_size))

    # A tracer may have promised what this device turns out not to make.
    keeps = settings.keeps == ("packed" if fuses else "logits" if one_tile_rows else None)
    return LinearPlan(
        device=device,
        settings=settings,
        peers=peers,
        wanted=wanted,
        layers=layers,
        by=by,
        factor_type=factor_type,
        logit_type=logit_type,
        sum_type=sum_type,
        fuses=fuses,
        narrows_weights=narrows,
        converts_weights=converts,
        scales_gradient=scales and bool(by),
        overwrites_tiles=overwrites,
        saves_logits=keeps and not by,
        is_given_logits=keeps and bool(by),
        workspace=workspace,
        classes=classes,
        widest=max(widths),
        costs=costs,
        forward_costs=forward_costs,
        small_rows=small_rows,
        one_tile_rows=one_tile_rows,
        tile_rows=tile_rows,
        tall_rows=tall_rows,
        # A second rounded product adds to the first for less error than a float32 sum of both has.
        unsummed_tiles=0 if scales else 2 if logit_type != sum_type else 1,
    )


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

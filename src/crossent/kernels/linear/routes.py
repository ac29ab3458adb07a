"""Whether a layer is multiplied whole, or in tiles of the rows that count."""

import math
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from crossent.arrays import leaders
from crossent.formulas.layers import (
    BLOCK_PEAKS,
    ENOUGH_ROWS,
    FEWEST_ROWS,
    LAYER,
    PACKED,
    Q_LAYER,
    ROW_COUNT,
    USED_ONCE,
    WHOLE,
)
from crossent.formulas.operands import CLASS_WEIGHTS, Array, Gradient, Kind, Operand, Values, total
from crossent.formulas.rows import COUNTED
from crossent.kernels.linear import layer, whole
from crossent.kernels.linear.device import Device, Peers
from crossent.kernels.linear.packing import can_fuse, kept_shape
from crossent.kernels.linear.tiling import LinearSettings
from crossent.kernels.stages import Kernel, Results

_FUSED_WORK = 8
"""A fused layer may be so many times as large as a small one, and still not pay for a wait."""
_SHARE_COUNTED = 15 / 16
"""From this share of the rows on, leaving out the others does not pay."""


class _Route(Enum):
    WHOLE = auto()
    BY_COUNT = auto()
    TILES = auto()


class _Choice(NamedTuple):
    route: _Route
    fuses: bool
    factor_type: Any


def kernel_for(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None = None,
) -> Kernel:
    """A gradient by the class weights may come back summed over the rows."""
    route, fuses, factor_type = _choose(device, inputs, settings, wanted)
    in_tiles = partial(layer.run, device, wanted, settings=settings, peers=peers, fuses=fuses)
    if route is _Route.TILES:
        return lambda inputs, out: in_tiles(inputs)
    at_once = whole.Planned(device, wanted, factor_type, fuses=fuses)
    if route is _Route.WHOLE:
        return at_once

    fewest = _SHARE_COUNTED * math.prod(inputs[LAYER.hidden].shape[:-1])
    has_gradients = any(isinstance(result, Gradient) for result in wanted)

    def by_count(inputs: Values, out: Array) -> Results:
        found, count = Results(), inputs.get(ROW_COUNT)
        if count is None:
            facts = device.run((total(COUNTED), ENOUGH_ROWS), {**inputs, FEWEST_ROWS: fewest})
            read = device.read_later(facts[total(COUNTED)])
            if not has_gradients:  # Queued before the wait, so that the GPU is never idle.
                found = at_once({**inputs, ENOUGH_ROWS: facts[ENOUGH_ROWS]}, None)
            count = read()
        if (count := int(count)) >= fewest:
            return (found or at_once(inputs, None)) | {ROW_COUNT: count}
        found.clear()
        return in_tiles({**inputs, ROW_COUNT: count})

    return by_count


def worth_keeping(
    device: Device, inputs: Values, settings: LinearSettings, *, with_logits: bool
) -> tuple[Operand, ...]:
    """From a forward pass. With logits, three products give gradients that need no scaling."""
    route, fuses, _ = _choose(device, inputs, settings, (PACKED,) * with_logits)
    count = () if route is _Route.WHOLE else (ROW_COUNT,)
    if not with_logits or Q_LAYER.hidden in inputs:
        return count
    if not fuses:
        return count or (WHOLE,)
    fits = _packed_bytes(inputs) <= (settings.workspace or device.default_workspace)
    return (PACKED, BLOCK_PEAKS, *count) if fits else count


def _choose(
    device: Device, inputs: Values, settings: LinearSettings, wanted: tuple[Operand, ...]
) -> _Choice:
    hidden, workspace = inputs[LAYER.hidden], settings.workspace or device.default_workspace
    factor_type, sum_type = device.types(leaders(inputs), settings.product_type)
    fuses = CLASS_WEIGHTS.gradient not in wanted and can_fuse(device, inputs, settings, factor_type)
    logits = math.prod(hidden.shape[:-1]) * settings.shard.all_classes
    work = logits * max(hidden.shape[-1], device.small_depth)
    if settings.shard.group or not logits * hidden.shape[-1]:
        route = _Route.TILES
    elif fuses:
        is_kept = PACKED in wanted or PACKED in inputs
        size = _packed_bytes(inputs) * (2 if is_kept and USED_ONCE not in inputs else 1)
        route = _Route.WHOLE if work <= _FUSED_WORK * device.small_work else _Route.BY_COUNT
        route = route if size <= workspace else _Route.TILES
    else:
        parts = [value for operand, value in inputs.items() if operand.kind is Kind.LAYER]
        is_plain = factor_type == sum_type and all(part.dtype == sum_type for part in parts)
        # The gradient of float16 factors needs scaling.
        is_narrow = not device.rounds and factor_type not in (sum_type, device.arrays.xp.float16)
        is_small = work <= device.small_work and 4 * logits * sum_type.itemsize <= workspace
        route = _Route.WHOLE if is_small and (is_plain or is_narrow) else _Route.TILES
    return _Choice(route, fuses, factor_type)


def _packed_bytes(inputs: Values) -> int:
    return 2 * math.prod(kept_shape(PACKED, inputs))

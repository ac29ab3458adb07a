"""Makes a `LinearPlan`: first how to multiply, and then how many rows fit the workspace."""

from dataclasses import replace
from typing import Any

from crossent.arrays import primary_inputs
from crossent.formulas.layers import LAYER, Q_LAYER, layers_in
from crossent.formulas.operands import CLASS_WEIGHTS, Gradient, Kind, Operand, Values
from crossent.formulas.picks import IDS
from crossent.formulas.sides import P
from crossent.kernels.linear import limits
from crossent.kernels.linear.device import Device, Peers
from crossent.kernels.linear.plan import LinearPlan
from crossent.kernels.linear.settings import LinearSettings
from crossent.kernels.sizes import round_up

TMA_ELEMENTS = 8
"""Hopper's tensor memory accelerator (TMA) moves rows of whole 16-byte vectors: 8 in bfloat16."""

_NEVER_FUSED = frozenset((Q_LAYER.hidden, IDS, P.inverse_cap, P.row_scale))
"""The fused kernel has one layer and picks no ids. It keeps far logits only roughly, which will
not do under a soft cap, or under an array of temperatures, whose range is not known."""


def can_pack(scale: Any) -> bool:
    """Whether a fused kernel can keep logits with this scale as float16 gaps.

    Within these bounds, float16 has the range for every gap whose exponential is not 0 or 1.
    """
    return bool(2.0**-8 <= scale <= 2.0**8)


def plan_layer(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None = None,
) -> LinearPlan:
    """Plan the pass that gives `wanted`. It reads no values, nor the number of rows."""
    plan = _plan_products(device, wanted, inputs, settings, peers)
    forward_costs, backward_costs = limits.tile_costs(plan, inputs)
    costs = backward_costs if plan.wrt else forward_costs
    plan = replace(plan, costs=costs, forward_costs=forward_costs)
    rows = limits.row_limits(plan, inputs)

    # The settings ask for logits to be saved in some form. Under `torch.compile` they were chosen
    # before the device's kernels could be tried, so this plan may be unable to make that form.
    if plan.is_fused:
        can_save = settings.saves == "packed"
    else:
        can_save = settings.saves == "logits" and rows.one_tile > 0
    is_backward = bool(plan.wrt)
    return replace(
        plan,
        rows=rows,
        saves_logits=can_save and not is_backward,
        is_given_logits=can_save and is_backward,
    )


def _plan_products(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    peers: Peers | None,
) -> LinearPlan:
    """The plan's types and copies, without its costs and limits."""
    layers = layers_in(inputs)
    weights = [inputs[layer.weight] for layer in layers]
    hidden_sizes = [weight.shape[1] for weight in weights]
    wrt = tuple(one.wrt for one in wanted if isinstance(one, Gradient) and one.kind is Kind.LAYER)
    workspace = settings.workspace or device.default_workspace

    factor_type, sum_type = device.types(primary_inputs(inputs), settings.product_type)
    logit_type = factor_type if device.rounds_products else sum_type
    is_float16 = factor_type == device.arrays.xp.float16

    # Only a workspace that the caller has set is a strict bound on copies.
    float32_weight_bytes = 4 * settings.shard.largest * sum(hidden_sizes)
    may_copy = settings.workspace is None or float32_weight_bytes <= workspace
    casts_once = may_copy and all(factor_type.itemsize < weight.itemsize for weight in weights)
    is_fused = (
        _suits_fusion(device, wanted, inputs, settings, factor_type)
        and (weights[0].dtype == factor_type or casts_once)
        and device.can_fuse()  # This comes last, as it may compile a trial kernel.
    )
    need_no_cast = all(device.can_multiply(weight, factor_type) for weight in weights)

    if is_float16:
        max_tiles_without_sum = 0  # The gradient is scaled, and is scaled back in float32.
    elif logit_type != sum_type:
        # Products are rounded anyway. Adding a second to the first in place rounds twice in all,
        # where a float32 sum of both would round three times.
        max_tiles_without_sum = 2
    else:
        max_tiles_without_sum = 1

    return LinearPlan(
        device=device,
        settings=settings,
        peers=peers,
        wanted=wanted,
        layers=layers,
        wrt=wrt,
        workspace=workspace,
        classes=round_up(settings.shard.largest, device.alignment),
        hidden_size=max(hidden_sizes),
        factor_type=factor_type,
        logit_type=logit_type,
        sum_type=sum_type,
        is_fused=is_fused,
        may_copy_weights=may_copy,
        casts_weights_once=casts_once,
        casts_weights_by_block=not (casts_once or is_fused or need_no_cast),
        scales_gradient=is_float16 and bool(wrt),
        # With two layers, the logits of each are needed again for the other's gradient.
        overwrites_tiles=logit_type == factor_type and len(layers) == 1,
        max_tiles_without_sum=max_tiles_without_sum,
    )


def _suits_fusion(
    device: Device,
    wanted: tuple[Operand, ...],
    inputs: Values,
    settings: LinearSettings,
    factor_type: Any,
) -> bool:
    """Whether the fused kernel supports this call, if the device has that kernel."""
    weight = inputs[LAYER.weight]
    return (
        not device.is_host
        and factor_type == device.arrays.xp.bfloat16
        and weight.is_contiguous()
        and weight.shape[1] > 0
        and weight.shape[1] % TMA_ELEMENTS == 0
        and settings.may_pack
        and not settings.shard.group
        and _NEVER_FUSED.isdisjoint(inputs)
        and CLASS_WEIGHTS.gradient not in wanted
    )

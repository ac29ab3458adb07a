"""The kernels as PyTorch operators, which `torch.compile` and other tracers treat as opaque.

Inputs travel as a list of tensors, a list of numbers and a string of their operands' names.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arrays import leaders
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values, named
from crossent.formulas.picks import IDS
from crossent.formulas.scopes import BY_CLASS
from crossent.frameworks.torch import devices
from crossent.frameworks.torch.arrays import ARRAYS, allocate_like
from crossent.kernels.linear.tiling import LinearSettings, Shard
from crossent.kernels.stages import Results

_CALL = "Tensor[] tensors, Scalar[] numbers, str given, str wanted"
_library: Any = torch.library.Library("crossent", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"rows({_CALL}) -> Tensor[]")
_library.define(
    f"linear({_CALL}, SymInt[] shard, str group, SymInt? workspace, ScalarType? product_type, "
    "bool unrounded) -> Tensor[]",
    # It waits for the device, to learn which rows count.
    tags=(torch.Tag.cudagraph_unsafe,),
)


@torch.no_grad()
def run(wanted: tuple[Operand, ...], inputs: Values, out: Array = None) -> Results:
    found = torch.ops.crossent.rows(*_pack(wanted, inputs))
    return devices.written_to(out, dict(zip(wanted, found, strict=True)))


@torch.no_grad()
def run_linear(wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings) -> Results:
    (*sizes, group), *options = settings
    found = torch.ops.crossent.linear(*_pack(wanted, inputs), sizes, group, *options)
    return dict(zip(wanted, found, strict=True))


def _pack(wanted: Sequence[Operand], inputs: Values) -> tuple[list[Tensor], list[float], str, str]:
    tensors = {operand: value for operand, value in inputs.items() if isinstance(value, Tensor)}
    numbers = {operand: value for operand, value in inputs.items() if operand not in tensors}
    given, names = (" ".join(o.name for o in some) for some in ([*tensors, *numbers], wanted))
    return [*tensors.values()], [*numbers.values()], given, names


def _unpack(
    tensors: Sequence[Tensor], numbers: Sequence[float], given: str, wanted: str
) -> tuple[tuple[Operand, ...], Values]:
    inputs = dict(zip(map(named, given.split()), [*tensors, *numbers], strict=True))
    return tuple(map(named, wanted.split())), inputs


def _rows(*call: Any) -> list[Tensor]:
    wanted, inputs = _unpack(*call)
    results = devices.run(wanted, inputs)
    lead = leaders(inputs)[0]
    meta = lead.new_empty_strided(lead.shape, lead.stride(), device="meta")
    steps = allocate_like(meta, lead.dtype).stride()

    def as_promised(result: Operand, found: Tensor) -> Tensor:
        if result.kind not in BY_CLASS:
            return found.contiguous()
        return found if found.stride() == steps else allocate_like(lead, found.dtype).copy_(found)

    return [as_promised(result, results[result]) for result in wanted]


def _linear(*call: Any) -> list[Tensor]:
    (wanted, inputs), (sizes, group, *options) = _unpack(*call[:4]), call[4:]
    settings = LinearSettings(Shard(sizes[0], sizes[1], sizes[2], group), *options)
    results = devices.run_linear(wanted, inputs, settings)
    return [results[result].contiguous() for result in wanted]


def _shapes(*call: Any) -> list[Tensor]:
    wanted, inputs = _unpack(*call[:4])
    lead, is_linear = leaders(inputs)[0], len(call) > 4

    def empty(result: Operand) -> Array:
        if result.kind is Kind.KEPT:
            return devices.blank(result, inputs)
        dtype = ARRAYS.result_type(result, inputs)
        if (
            is_linear
            and isinstance(result, Gradient)
            and result.kind in (Kind.LAYER, Kind.PER_CLASS)
        ):
            is_rounded = result.kind is Kind.LAYER and not call[-1]
            dtype = inputs[result.by].dtype if is_rounded else dtype
            return lead.new_empty(inputs[result.by].shape, dtype=dtype)
        if result.kind is Kind.PICKS:
            return lead.new_empty(inputs[IDS].shape, dtype=dtype)
        if result.kind in BY_CLASS:
            return allocate_like(lead, dtype)
        return lead.new_empty(lead.shape[:-1] if result.kind is Kind.PER_ROW else (), dtype=dtype)

    return list(map(empty, wanted))


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "this graph recorded crossent's kernels without their derivatives; "
        "capture it with torch.export or torch.compile"
    )


for _name, _kernel in (("rows", _rows), ("linear", _linear)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"crossent::{_name}", _shapes, lib=_library)
    torch.library.register_autograd(f"crossent::{_name}", _refuse, lib=_library)

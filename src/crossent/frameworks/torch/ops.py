"""The kernels as PyTorch operators, which `torch.compile` and other tracers treat as opaque.

`crossent::rows` runs a kernel on logits, and `crossent::linear` one pass over a layer. An operator
cannot take a mapping. So its inputs travel as a list of tensors, a list of numbers, and a string of
their operands' names.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent.arrays import primary_inputs
from crossent.formulas.layers import LAYER
from crossent.formulas.operands import Array, Gradient, Kind, Operand, Values, named
from crossent.formulas.picks import IDS
from crossent.formulas.scopes import BY_CLASS
from crossent.frameworks.torch import devices, modes, triton_trial
from crossent.frameworks.torch.arrays import ARRAYS, allocate_like
from crossent.frameworks.torch.layouts import check_storage, describe
from crossent.kernels.cache import remember
from crossent.kernels.linear.fused import packed_shapes
from crossent.kernels.linear.saved import LinearKernel, Saved
from crossent.kernels.linear.settings import LinearSettings, Shard
from crossent.kernels.stages import Kernel, Results

_CALL = "Tensor[] tensors, Scalar[] numbers, str given, str wanted"
_library: Any = torch.library.Library("crossent", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"rows({_CALL}) -> Tensor[]")
_library.define(
    f"linear({_CALL}, Tensor?[] saved, SymInt[] shard, str group, SymInt? workspace, "
    "ScalarType? product_type, bool may_pack, bool may_overwrite, str saves, "
    "bool returns_float32_sums) "
    "-> Tensor[]",
    # It waits for the device, to learn which rows count.
    tags=(torch.Tag.cudagraph_unsafe,),
)
_NOT_COUNTED = -1

_layers: dict[Any, LinearKernel] = {}


def kernel_for(wanted: tuple[Operand, ...], inputs: Values, out: Array) -> Kernel:
    """A kernel that calls the operator `rows`."""

    @torch.no_grad()
    def run(inputs: Values, out: Array) -> Results:
        found = torch.ops.crossent.rows(*_pack(wanted, inputs))
        return devices.written_to(out, dict(zip(wanted, found, strict=True)))

    return run


def linear_kernel_for(
    wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings
) -> LinearKernel:
    """A pass over a layer that calls the operator `linear`."""
    (*sizes, group), *options = settings

    @torch.no_grad()
    def run(inputs: Values, saved: Saved) -> tuple[Results, Saved]:
        if isinstance(saved.row_count, int):  # The forward pass was not traced.
            saved = saved._replace(row_count=torch.tensor(saved.row_count, device="cpu"))
        found = torch.ops.crossent.linear(*_pack(wanted, inputs), saved, sizes, group, *options)
        saved_fields = zip(
            _saved_shapes(wanted, inputs, settings), found[len(wanted) :], strict=True
        )
        return dict(zip(wanted, found, strict=False)), Saved(**dict(saved_fields))

    return run


def _saved_shapes(
    wanted: tuple[Operand, ...], inputs: Values, settings: LinearSettings
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each field of `Saved` that `linear` returns after its results."""
    if any(isinstance(result, Gradient) for result in wanted):
        return {}
    found: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"row_count": ((), torch.int64)}
    if settings.saves == "packed":
        packed, peaks = packed_shapes(inputs)
        found |= {"logits": (packed, torch.float16), "block_peaks": (peaks, torch.float32)}
    elif settings.saves:
        shape = *inputs[LAYER.hidden].shape[:-1], inputs[LAYER.weight].shape[0]
        found["logits"] = shape, torch.float32
    return found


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
    """The operator `rows`. Its results must have the strides that `_rows_shapes` has declared."""
    wanted, inputs = _unpack(*call)
    check_storage(inputs.values())
    results = devices.run(wanted, inputs)
    primary = primary_inputs(inputs)[0]
    meta = primary.new_empty_strided(primary.shape, primary.stride(), device="meta")
    strides = allocate_like(meta, primary.dtype).stride()

    def as_declared(result: Operand, found: Tensor) -> Tensor:
        if result.kind not in BY_CLASS:
            return found.contiguous()
        return (
            found if found.stride() == strides else allocate_like(primary, found.dtype).copy_(found)
        )

    return [as_declared(result, results[result]) for result in wanted]


def _settings(sizes: Sequence[int], group: str, *options: Any) -> LinearSettings:
    return LinearSettings(Shard(sizes[0], sizes[1], sizes[2], group), *options)


def _linear(*call: Any) -> list[Tensor]:
    """The operator `linear`."""
    wanted, inputs = _unpack(*call[:4])
    saved = Saved(*call[4])
    settings = _settings(*call[5:])
    hidden, count = inputs[LAYER.hidden], saved.row_count
    check_storage(saved)
    if settings.may_overwrite and saved.logits is not None:  # The forward pass was not traced.
        saved = saved._replace(logits=saved.logits.clone())
    layouts = describe(call[0], hidden)
    key = *call[2:4], settings, modes.accumulates_in_float16(), *(layouts or ())
    if (kernel := _layers.get(key)) is None:
        kernel = devices.linear_kernel_for(wanted, inputs, settings)
    count = None if count is None or int(count) == _NOT_COUNTED else int(count)
    results, saved = kernel(inputs, saved._replace(row_count=count))
    if layouts and key not in _layers and not triton_trial.may_be_postponed(hidden.device):
        remember(_layers, key, kernel)

    count = _NOT_COUNTED if saved.row_count is None else saved.row_count
    fields = saved._replace(row_count=torch.tensor(count, device="cpu"))._asdict()
    # The saved fields were declared before the fused kernels were tried, so some may be unused.
    return [results[result].contiguous() for result in wanted] + [
        hidden.new_empty(shape, dtype=dtype) if fields[name] is None else fields[name]
        for name, (shape, dtype) in _saved_shapes(wanted, inputs, settings).items()
    ]


def _empty(result: Operand, inputs: Values) -> Array:
    """An uninitialised result, for a tracer."""
    primary = primary_inputs(inputs)[0]
    dtype = ARRAYS.result_type(result, inputs)
    if result.kind is Kind.PICKS:
        return primary.new_empty(inputs[IDS].shape, dtype=dtype)
    if result.kind in BY_CLASS:
        return allocate_like(primary, dtype)
    return primary.new_empty(primary.shape[:-1] if result.kind is Kind.PER_ROW else (), dtype=dtype)


def _rows_shapes(*call: Any) -> list[Tensor]:
    wanted, inputs = _unpack(*call)
    return [_empty(result, inputs) for result in wanted]


def _linear_shapes(*call: Any) -> list[Tensor]:
    wanted, inputs = _unpack(*call[:4])
    settings = _settings(*call[5:])
    hidden = inputs[LAYER.hidden]

    def empty(result: Operand) -> Array:
        if not isinstance(result, Gradient) or result.kind not in (Kind.LAYER, Kind.PER_CLASS):
            return _empty(result, inputs)
        like = inputs[result.wrt]
        is_rounded = result.kind is Kind.LAYER and not settings.returns_float32_sums
        dtype = like.dtype if is_rounded else ARRAYS.result_type(result, inputs)
        return hidden.new_empty(like.shape, dtype=dtype)

    return [*map(empty, wanted)] + [
        hidden.new_empty(shape, dtype=dtype, device=hidden.device if shape else "cpu")
        for shape, dtype in _saved_shapes(wanted, inputs, settings).values()
    ]


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "this graph recorded crossent's kernels without their derivatives; "
        "capture it with torch.export or torch.compile"
    )


for _name, _kernel, _shapes in (("rows", _rows, _rows_shapes), ("linear", _linear, _linear_shapes)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"crossent::{_name}", _shapes, lib=_library)
    torch.library.register_autograd(f"crossent::{_name}", _refuse, lib=_library)

"""A vocabulary split over a `torch.distributed` group."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossent.core.tile import Array, Named
from crossent.core.tiling import Shard
from crossent.frameworks.torch.views import as_tensor
from crossent.kernels.linear.device import LAYER_INPUTS


def is_dtensor(value: Any) -> bool:
    # Without this module there are none, and it is slow to import.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def unwrap_dtensors(inputs: Named, group: Any) -> Any:
    """Replace a layer's DTensors with their local parts. Returns the group that splits it."""
    from torch.distributed import tensor as dtensor

    mesh = inputs["weight"].device_mesh if is_dtensor(inputs["weight"]) else None
    for name in LAYER_INPUTS:
        if name not in inputs or (name.endswith("hidden") and not is_dtensor(inputs[name])):
            continue
        value = inputs[name]
        expected = (dtensor.Replicate() if name.endswith("hidden") else dtensor.Shard(0),)
        placements = value.placements if is_dtensor(value) else "no placement"
        if placements != expected or value.device_mesh != mesh:
            raise ValueError(
                f"{name} has {placements}, but DTensors must share one 1-D mesh, with weight and "
                "bias split by rows, Shard(0), and hidden plain or replicated; redistribute them"
            )
        inputs[name] = value.to_local()
    if group is not None or mesh is None:
        raise ValueError("a DTensor weight brings its own group; leave group= out")
    return mesh.get_group()


def wrap_like(local: Tensor, original: Any) -> Tensor:
    return type(original).from_local(  # type: ignore[no-any-return]
        local,
        original.device_mesh,
        original.placements,
        shape=original.shape,
        stride=torch.empty(original.shape, device="meta").stride(),
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def find_shard(group: Any, inputs: Named, replicated: list[Tensor]) -> Shard:
    """Exchange class counts, and make sure that every rank has the same batch.

    Ranks that kept different rows would wait for each other for ever. After this they all
    take the same steps, or all raise.
    """
    hidden = inputs["hidden"]
    own = torch.tensor([len(inputs["weight"]), hidden.numel(), 0], device=hidden.device)
    for values in replicated:
        own[2] += _checksum(values)
    counts, sizes, checksums = zip(*(part.tolist() for part in _gather(own, group)), strict=True)
    for rank in range(len(counts)):
        if (sizes[rank], checksums[rank]) != (sizes[0], checksums[0]):
            raise ValueError(
                f"ranks 0 and {rank} of the group have different batches: a split vocabulary "
                "needs the same hidden states, targets and weights on every rank"
            )
        if not counts[rank]:
            raise ValueError(f"rank {rank} of the group has no rows of weight")
    return Shard(sum(counts[: dist.get_rank(group)]), sum(counts), max(counts), group.group_name)


def _checksum(values: Tensor) -> Tensor:
    """Of values and their order. Integer arithmetic wraps alike on every device."""
    flat = values.detach().flatten()
    bits = flat.float().view(torch.int32).long() if flat.is_floating_point() else flat.long()
    return (bits * torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device)).sum()


def _gather(own: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    return parts


class GroupPeers:
    """The `Peers` of `kernels.linear`, for tensors or for NumPy views of them."""

    def __init__(self, name: str, *, on_views: bool) -> None:
        self._group = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined,arg-type,unused-ignore]
        self._on_views = on_views

    def gather(self, statistics: Named) -> list[Named]:
        own = {name: self._tensor(values) for name, values in statistics.items()}
        # One exchange for all: float64 holds each of them exactly, class indices too.
        parts = _gather(torch.stack([values.double() for values in own.values()]), self._group)
        return [
            {
                name: row.to(like.dtype).numpy() if self._on_views else row.to(like.dtype)
                for (name, like), row in zip(own.items(), part, strict=True)
            }
            for part in parts
        ]

    def add_up(self, gradient: Array) -> None:
        dist.all_reduce(self._tensor(gradient), group=self._group)

    def _tensor(self, array: Array) -> Array:
        return as_tensor(array) if self._on_views else array

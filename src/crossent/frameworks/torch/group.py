"""A vocabulary split over a `torch.distributed` group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossent.formulas.operands import Array, Values
from crossent.frameworks.conversion import is_dtensor
from crossent.frameworks.torch.arrays import ARRAYS
from crossent.kernels.linear.settings import Shard
from crossent.kernels.stages import Results


def unwrap_dtensors(layers: Sequence[Any], group: Any) -> tuple[list[Any], Any]:
    """The local parts of each layer's hidden states, weight and bias; and their process group."""
    from torch.distributed import tensor as dtensor

    first_weight = layers[1]
    local = list(layers)
    mesh = first_weight.device_mesh if is_dtensor(first_weight) else None
    for index, value in enumerate(layers):
        name = ("hidden", "weight", "bias")[index % 3]
        if value is None or (name == "hidden" and not is_dtensor(value)):
            continue
        expected = (dtensor.Replicate() if name == "hidden" else dtensor.Shard(0),)
        placements = value.placements if is_dtensor(value) else "no placement"
        if placements != expected or value.device_mesh != mesh:
            raise ValueError(
                f"{name} has {placements}, but DTensors must share one 1-D mesh, with weight and "
                "bias split by rows, Shard(0), and hidden plain or replicated; redistribute them"
            )
        local[index] = value.to_local()
    if group is not None or mesh is None:
        raise ValueError("a DTensor weight brings its own group; leave group= out")
    return local, mesh.get_group()


def wrap_like(local: Tensor, original: Any) -> Tensor:
    """A DTensor of local values, placed as `original` is."""
    return type(original).from_local(  # type: ignore[no-any-return]
        local,
        original.device_mesh,
        original.placements,
        shape=original.shape,
        stride=torch.empty(original.shape, device="meta").stride(),
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def find_shard(group: Any, layers: Sequence[Any], replicated: Sequence[Any]) -> Shard:
    """Exchange class counts with the other ranks, and make sure that all have the same batch.

    Ranks that kept different rows would wait for each other for ever. After this they all take the
    same steps, or all raise.
    """
    hidden, weight, *batch = ARRAYS.as_arrays(
        [*layers[:2], *(v for v in replicated if v is not None)]
    )
    own = torch.tensor([len(weight), hidden.numel(), 0], device=hidden.device)
    for values in batch:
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
    """A checksum of values and their order. Integer arithmetic wraps alike on every device."""
    flat = values.detach().flatten()
    bits = flat.float().view(torch.int32).long() if flat.is_floating_point() else flat.long()
    return (bits * torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device)).sum()


def _gather(own: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    return parts


class GroupPeers:
    """The other ranks of a process group, as the `Peers` of `kernels/linear/`."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def _group(self) -> Any:
        """It is looked up each time, as a plan may outlive its group, whose name a new one can
        take.
        """
        return dist.distributed_c10d._resolve_process_group(self._name)  # type: ignore[attr-defined,arg-type,unused-ignore]

    def gather(self, statistics: Values) -> list[Results]:
        # They go in one exchange, as float64 holds each of them exactly, class indices too.
        parts = _gather(torch.stack([one.double() for one in statistics.values()]), self._group)
        return [
            {s: row.to(like.dtype) for (s, like), row in zip(statistics.items(), part, strict=True)}
            for part in parts
        ]

    def add_up(self, gradient: Array) -> None:
        dist.all_reduce(gradient, group=self._group)

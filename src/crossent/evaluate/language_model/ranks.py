"""Shares the buffers among the processes, or ranks, that `torchrun` or `accelerate` starts.

Rank 0 reads the input and writes the results. It hands out buffers and takes back figures. Both are
small, so they travel over gloo whatever the devices are.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

# A rank waits while another works on a long document. One that dies is noticed at once.
_LONGEST_WAIT = timedelta(days=1)


class Ranks:
    """This process's place among the others. By default it is alone, and needs no PyTorch."""

    def __init__(self, rank: int = 0, count: int = 1, group: Any = None) -> None:
        self.rank, self.count, self._group = rank, count, group

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which reads the input and writes the results."""
        return self.rank == 0

    def map(self, work: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        """On rank 0, return `work` of each item. Each rank does one, and this one the first."""
        if self.count == 1:
            return [work(item) for item in items]
        self._scatter([[item] for item in items] + [[]] * (self.count - len(items)))
        return self._gather(work(items[0]))[: len(items)]

    def serve(self, work: Callable[[Any], Any]) -> None:
        """On the other ranks, work on what rank 0 hands out, until it calls `release`."""
        while (share := self._scatter(None)) is not None:
            self._gather(work(share[0]) if share else None)

    def release(self) -> None:
        """On rank 0, end the other ranks' `serve`."""
        if self.count > 1:
            self._scatter([None] * self.count)

    def own_device(self, name: str | None) -> str | None:
        """Return this rank's device, of the kind that `name` gives or that the machine has."""
        if self.count == 1 or (name is not None and ":" in name):
            return name
        import torch

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or name not in (None, accelerator.type):
            return name
        index = int(os.environ.get("LOCAL_RANK", self.rank)) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        return f"{accelerator.type}:{index}"

    def _scatter(self, shares: list[Any] | None) -> Any:
        from torch import distributed

        own: list[Any] = [None]
        with _reporting_lost_rank():
            distributed.scatter_object_list(own, shares, src=0, group=self._group)
        return own[0]

    def _gather(self, result: Any) -> list[Any]:
        from torch import distributed

        results: list[Any] = [None] * self.count
        with _reporting_lost_rank():
            distributed.gather_object(result, None if self.rank else results, 0, self._group)
        return results


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Join the other processes, if a launcher started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ:
        yield Ranks()
        return
    from torch import distributed

    with _reporting_lost_rank():
        distributed.init_process_group("gloo")
        group = distributed.new_group(timeout=_LONGEST_WAIT)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group()


@contextmanager
def _reporting_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            "another rank has stopped, so this one does too; "
            "what was written is kept, and the same command resumes"
        ) from error

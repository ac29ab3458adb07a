"""A container's share of processor time, from Linux's control groups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def processors_in_quota(root: Path = Path("/")) -> int | None:
    """The quota as a number of processors, rounded up; or None where there is no limit."""
    return min((math.ceil(quota) for quota in _quotas(root)), default=None)


def _quotas(root: Path) -> Iterator[float]:
    """The quotas of this process's control group, and of each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container's own group is mounted as the top, whatever its name outside.
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            with suppress(OSError, ValueError):  # No limit is written "max", or -1.
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period

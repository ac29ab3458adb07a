"""Make TRL's trainers take their per-token figures from crossent."""

from crossent.extras import needs_extra

with needs_extra("trl"):
    import torch  # noqa: F401

    import trl  # noqa: F401

from crossent.trl.places import patch, unpatch

__all__ = ["patch", "unpatch"]

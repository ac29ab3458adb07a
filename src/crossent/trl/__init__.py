"""Make TRL's trainers compute log-probabilities, entropy and divergences with crossent."""

from crossent.extras import needs_extra

with needs_extra("trl"):
    import torch  # noqa: F401

    import trl  # noqa: F401

from crossent.trl.patching import patch, unpatch

__all__ = ["patch", "unpatch"]

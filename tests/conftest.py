import sys

import pytest


@pytest.fixture(autouse=True)
def _seeded_torch():
    """Keeps a test's random tensors and layers the same, whichever tests ran before it."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(0)

import pytest

import crossent.trl


@pytest.fixture(autouse=True)
def _unpatched_and_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    yield
    crossent.trl.unpatch()

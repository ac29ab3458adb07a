import pytest
import torch


@pytest.fixture(params=["interpreter", "cuda"])
def device(request):
    """Where to put tensors so that they take the GPU's path."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield "cuda"
    else:
        pytest.importorskip("triton")
        from interpreter import as_gpu

        with as_gpu():
            yield "cpu"

import pytest

from backends import all_backends


@pytest.fixture(params=all_backends(), ids=lambda backend: backend.name)
def backend(request):
    if request.node.callspec.params.get("width", 0) > request.param.widest:
        pytest.skip("it compiles slowly, and has no layouts of its own")
    with request.param.context():
        yield request.param


@pytest.fixture
def autograd(backend):
    if not backend.has_autograd:
        pytest.skip("NumPy differentiates the loss alone, by its logits or its layer")
    return backend


@pytest.fixture
def layered(backend):
    if not backend.has_linear:
        pytest.skip("this framework has no linear functions")
    return backend

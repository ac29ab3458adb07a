import pytest

from backends import all_backends


@pytest.fixture(params=all_backends(), ids=lambda backend: backend.name)
def backend(request):
    for part, reason in request.param.skips.items():
        if part in request.node.name:
            pytest.skip(reason)
    with request.param.context():
        yield request.param

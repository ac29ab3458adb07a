import pytest

from backends import all_backends


@pytest.fixture(params=all_backends(), ids=lambda backend: backend.name)
def backend(request):
    with request.param.context():
        yield request.param

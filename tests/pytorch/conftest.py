import pytest

from backends.on_torch import PRODUCT_ROUTES, multiplying


@pytest.fixture(params=PRODUCT_ROUTES)
def route(request):
    """Each way in which a CPU multiplies a layer."""
    with multiplying(request.param):
        yield request.param

import pytest

from support.target import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param

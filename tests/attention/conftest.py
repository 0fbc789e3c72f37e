import pytest

from support import serving
from support.target import BACKENDS, DEVICE


def pytest_configure(config):
    config.addinivalue_line("markers", serving.CALLS_MARKER)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def build(request, backend):
    """Builds a case's tensors. The test is skipped if `backend` is to refuse it, and must call it if not."""

    def build(case, **usage):
        serving.skip_if_refused(backend, case, **usage)
        serving.require_kernel(request.node, backend, case)
        return case.build(DEVICE)

    return build

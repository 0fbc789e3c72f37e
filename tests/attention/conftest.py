import pytest

import attn
from support.serving import skip_if_cudnn_cannot_pack


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except attn.BackendError as error:
        skip_if_cudnn_cannot_pack(str(error))
        raise

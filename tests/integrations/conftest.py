import pytest

import attn


@pytest.fixture(autouse=True, scope="session")
def _registered():
    attn.integrations.transformers.register()

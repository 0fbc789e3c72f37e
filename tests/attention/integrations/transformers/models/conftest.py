import pytest

import attn


@pytest.fixture(autouse=True, scope="session")
def _registered():
    attn.integrations.transformers.register()


@pytest.fixture
def register():
    """For a test that gives it arguments."""
    yield attn.integrations.transformers.register
    attn.integrations.transformers.register()


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that the integration makes."""
    made = []

    def recorded(*tensors, **keywords):
        made.append(keywords)
        return attn.attention(*tensors, **keywords)

    for module in ("layer", "layout", "explicit", "paged"):
        monkeypatch.setattr(f"attn.integrations.transformers.{module}.attention", recorded)
    return made

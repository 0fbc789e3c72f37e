import pytest

from attn_qa import masking
from attn_qa.masking.known import Known


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", Known())

import pytest


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    path = tmp_path / "config" / "tuning.json"
    monkeypatch.setenv("ATTN_TUNING_FILE", str(path))
    return path

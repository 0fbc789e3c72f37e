import os
from pathlib import Path

import pytest

from attn.backends.flash import fa4_cache

ENABLED, FOLDER = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def run(quack="0.6.5", **variables):
        environment = {"XDG_CACHE_HOME": str(tmp_path), **variables}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(fa4_cache, "distribution_version", {"quack-kernels": quack}.get)
            fa4_cache.configure()
        return {name: environment[name] for name in (ENABLED, FOLDER) if name in environment}

    return run


def test_each_quack_has_its_own_folder_even_in_a_child_process(configure):
    parent = configure()
    assert parent[ENABLED] == "1"
    assert Path(parent[FOLDER]).is_dir()
    assert configure(**parent) == parent
    assert configure("0.6.4", **parent)[FOLDER] == parent[FOLDER].replace("0.6.5", "0.6.4")


def test_the_users_settings_stand(configure):
    assert configure(**{ENABLED: "0"}) == {ENABLED: "0"}
    assert configure(**{FOLDER: "mine"}) == {ENABLED: "1", FOLDER: "mine"}


def test_with_nowhere_to_write_the_cache_stays_off(configure, tmp_path):
    (tmp_path / "attn").write_text("a file, where the folder would be")
    assert configure() == {}

"""Fixtures for the tests that stage their own backends and switches, whatever the suite names."""

import pytest

from attn.selection import dispatch
from support import stand_ins


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    """Each test sets the variables that it is about."""
    for name in (
        "ATTN_BACKENDS",
        "NVTE_FLASH_ATTN",
        "NVTE_FLASH_ATTN_V2",
        "NVTE_FLASH_ATTN_V3",
        "NVTE_FLASH_ATTN_V4",
    ):
        monkeypatch.delenv(name, raising=False)
    dispatch.forget()


@pytest.fixture
def site(tmp_path):
    with stand_ins.staged(tmp_path) as staged:
        yield staged


@pytest.fixture
def cpu_site(tmp_path):
    with stand_ins.staged(tmp_path, on_cpu=True) as staged:
        yield staged

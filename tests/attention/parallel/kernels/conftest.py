import os

import pytest

from attention.parallel import precompile
from support.target import BACKENDS


@pytest.fixture(scope="session", autouse=True)
def _compiled_kernels(worlds):
    if "fa4" in BACKENDS and os.environ.get("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED") == "1":
        precompile.compile_common_cases(worlds)

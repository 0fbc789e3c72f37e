import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # For tiny_wheels.


@pytest.fixture(scope="session", autouse=True)
def outside_any_run():
    """These tests are a suite themselves, and the runs that they start must not take its settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ATTN_QA_", "GITHUB_", "NOX_")) and not name.startswith("ATTN_QA_TREE_"):
                patch.delenv(name)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield

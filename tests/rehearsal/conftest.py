import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "qa"))  # The matrix is read by attn-qa's own loader.
# FA4 reads this at import. Nothing is compiled, so nothing must reach its disk cache or come from it.
os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = "0"


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        "This was a rehearsal on a CPU: no kernel was compiled or launched, and no result was checked."
    )

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "qa"))  # This environment has torch, and no attn-qa.

"""attn-qa's witness against real torch: fake tensors, FA3's operators and torch.compile."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

PLUGIN = Path(__file__).parents[2] / "qa" / "attn_qa" / "witness"

# Registers operators as FA3's extension does, with a CPU kernel.
EXTENSION = """
import torch
library = torch.library.Library("flash_attn_3", "DEF")
for name in ("fwd", "bwd"):
    library.define(f"{name}(Tensor q) -> Tensor")
    library.impl(name, lambda q: q * 2, "CPU")
    library.impl(name, torch.empty_like, "Meta")
"""

SCRIPT = """
import os, attn_qa_plugin
attn_qa_plugin.start()
import torch, flash_attn_3._C
from torch._subclasses import FakeTensorMode
operators = torch.ops.flash_attn_3

def case(name):
    os.environ["PYTEST_CURRENT_TEST"] = f"{name} (call)"

@torch.library.custom_op("flash_attn_3::_flash_attn_forward", mutates_args=())
def forward(q: torch.Tensor) -> torch.Tensor:
    return operators.fwd(q)
forward.register_fake(lambda q: torch.empty_like(q))
q = torch.ones(2)

case("eager"); operators.fwd(q); operators.bwd(q=q)
case("overload"); operators.fwd.default(q)
case("meta"); operators.fwd(q.to("meta"))
case("empty"); operators.fwd(q[:0])
case("fake")
with FakeTensorMode():
    fake = torch.ones(2)
    operators.fwd(fake)
operators.fwd(fake)
case("compiled")
compiled = torch.compile(lambda q: forward(q) + 1, fullgraph=True, backend="aot_eager")
assert compiled(q).tolist() == compiled(q).tolist() == [3, 3]
"""


def test_only_calls_that_ran_on_real_tensors_count(tmp_path):
    shutil.copytree(PLUGIN, tmp_path / "attn_qa_plugin")
    files = {
        "flash_attn_3/_C.py": EXTENSION,
        "flash_attn_3-3.0.0.dist-info/RECORD": "flash_attn_3/_C.py,,\n",
        "run/settings.json": json.dumps({"root": str(tmp_path), "helper_folders": []}),
        "script.py": SCRIPT,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    # Under nox the suite's own copy of the plugin would start first, so name the run only once inside.
    start = "import os; os.environ['ATTN_QA_RUN'] = 'run'; import script"
    variables = {name: value for name, value in os.environ.items() if name != "ATTN_QA_RUN"}
    subprocess.run([sys.executable, "-c", start], cwd=tmp_path, env=variables, check=True)

    lines = [line for path in tmp_path.glob("run/*.jsonl") for line in path.read_text().splitlines()]
    calls = Counter((call["test"], call["direction"], call["device"]) for call in map(json.loads, lines))
    assert calls == {
        ("eager", "forward", "cpu"): 1,
        ("eager", "backward", "cpu"): 1,
        ("overload", "forward", "cpu"): 1,
        ("compiled", "forward", "cpu"): 2,
    }

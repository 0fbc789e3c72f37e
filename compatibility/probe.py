"""Import FA4 and compile its SM100 forward and backward, with no GPU. Runs inside the stack under test.

It calls FA4 directly, so the table owes nothing to attn's guard. Each line of the file named by its
argument is the outcome so far, which leaves a crash in the last stage that began.
"""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

os.environ.update(
    FLASH_ATTENTION_ARCH="sm_100",
    FLASH_ATTENTION_NUM_SMS="148",
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
    CUTE_DSL_ARCH="sm_100a",
    CUDA_VISIBLE_DEVICES="",
)


def report(failed_at: str | None, error: str | None) -> None:
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        print(json.dumps({"failed_at": failed_at, "error": error}), file=file)


def attempt(stage: str, action: Callable[[], Any]) -> Any:
    report(stage, "the process crashed")
    try:
        try:
            return action()
        except Exception as error:
            # With no driver, DSL 4.4 fails the first compile of each process in a one-time check.
            if stage != "forward" or "driver" not in str(error).lower():
                raise
            return action()
    except Exception as error:
        message = re.sub(r"\x1b\[[\d;]*m| \(/[^)]*\)", "", str(error)).strip().partition("\n")[0]
        name = type(error).__name__
        report(stage, f"{name}: {message.removeprefix(f'{name}: ')}")
        sys.exit()


def main() -> None:
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    fa4 = attempt("import", lambda: importlib.import_module("flash_attn.cute.interface"))
    with FakeTensorMode():
        q, k, v, dout = (torch.empty(2, 512, 4, 128, dtype=torch.bfloat16, device="cuda") for _ in range(4))
        out, lse, *_ = attempt("forward", lambda: fa4._flash_attn_fwd(q, k, v, causal=True, return_lse=True))
        attempt("backward", lambda: fa4._flash_attn_bwd(q, k, v, out, dout, lse, causal=True))
    for function in (fa4._flash_attn_fwd, fa4._flash_attn_bwd):
        if not getattr(function.compile_cache, "cache", function.compile_cache):
            report("forward", f"{function.__name__} compiled nothing")
            return
    report(None, None)


if __name__ == "__main__":
    main()

"""Calls whose lengths stay on the GPU, each to be run in a process of its own."""

import functools
import os

import torch

import attn
import attn.compat
from attn.backends import guards

FOLLOWED = "The good values were followed.\n"


class Calls:
    def __init__(self):
        self.keys = torch.randn(2, 32, 2, 64, dtype=torch.bfloat16, device="cuda")
        self.lengths = torch.tensor([20, 5], dtype=torch.int32, device="cuda")

    def cache(self, x, backend="triton"):
        return attn.attention(self.keys[:, :1], self.keys, self.keys, seqlens_kv=x, backend=backend)

    def cache_on_sdpa(self, x):
        return self.cache(x, "sdpa")

    def pages(self, x, backend="triton"):
        q, k = self.keys[:, :1], self.keys.view(4, 16, 2, 64)
        return attn.attention(q, k, k, block_table=x, seqlens_kv=self.lengths, backend=backend)

    def late_page(self, x):
        """The last of more pages than one program checks, in a call whose rows are cut."""
        q, k = self.keys[:, :1], self.keys.view(64, 1, 2, 64)
        table = torch.cat([x.new_zeros(2, 2999), x[:, None]], 1)
        return attn.attention(q, k, k, block_table=table, seqlens_kv=x.new_full((2,), 3000), backend="triton")

    def gathered_pages(self, x):
        return self.pages(x, "sdpa")

    def pages_for_flash(self, x):
        """The check that comes before any other kernel that reads pages in place."""
        guards.check_rows(self.lengths, 32, x, 4, 16)
        return self.lengths

    def offsets(self, x):
        q = self.keys[0, :8]
        return attn.attention(q, q, q, qkv_format="thd", cu_seqlens_q=x, max_seqlen_q=5, backend="sdpa")

    bound = offsets

    def padded(self, x):
        return attn.attention(self.keys, self.keys, self.keys, seqlens_q=x, seqlens_kv=x, backend="sdpa")

    def appending(self, x):
        k, v, new = self.keys.clone(), self.keys.clone(), self.keys[:, :1]
        return attn.compat.flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=x)


TABLES = [[0, 1], [2, 3]], [[3, 2], [1, -1]], [[0, -1], [2, 3]]
# For each call, two sets of values that suit it, and one that does not.
VALUES = {
    "cache": ([7, 9], [32, 0], [40, 0]),
    "cache_on_sdpa": ([7, 9], [32, 0], [33, 0]),
    "pages": ([[0, 1], [2, 3]], [[3, 2], [1, -1]], [[0, 4], [2, 3]]),
    "late_page": ([7, 9], [63, 0], [0, 64]),
    "gathered_pages": TABLES,
    "pages_for_flash": TABLES,
    "offsets": ([0, 3, 8], [0, 5, 8], [0, 3, 7]),
    "bound": ([0, 3, 8], [0, 5, 8], [0, 1, 8]),
    "padded": ([7, 9], [32, 0], [33, 0]),
    "appending": ([7, 9], [31, 0], [-1, 0]),
}


def run(name, how, log):
    """Writes to `log` that the good values were followed, and then whatever the bad ones lead to."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    call, (first, good, bad) = getattr(Calls(), name), VALUES[name]
    x = torch.tensor(first, dtype=torch.int32, device="cuda")
    call(x)
    step = functools.partial(torch.compile(call, fullgraph=True) if how == "compiled" else call, x)
    if how == "captured":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = call(x)

        def step():
            graph.replay()
            return out

    x.data.copy_(torch.tensor(good))
    torch.testing.assert_close(step(), call(x.clone()))
    os.write(2, FOLLOWED.encode())
    x.data.copy_(torch.tensor(bad))
    step()
    torch.cuda.synchronize()

"""The merge's checks on its GPU kernel, for TRITON_INTERPRET=1. Triton reads that once, at import."""

from unittest import mock

import torch

from attention.parallel import merging
from attn.parallel import merge, merge_kernel, scatter

if __name__ == "__main__":
    cpu = torch.device("cpu")
    with (
        mock.patch.object(merge, "fused_kernels", return_value=merge_kernel),
        mock.patch.object(scatter, "fused_kernels", return_value=merge_kernel),
    ):
        merging.check_parts_without_keys(cpu)
        # Not bfloat16, which the interpreter truncates where a GPU rounds.
        merging.check_many_parts((37, 3, 64), 2, torch.float16, cpu)
        merging.check_many_parts((2, 20, 3, 24), 2 * merge.DEPTH + 1, torch.float16, cpu)
        merging.check_many_parts((2, 20, 1, 256), merge.DEPTH + 1, torch.float32, cpu)
        merging.check_scatter(3, (24, 704), torch.float16, cpu)
    print("checked")

"""With torch 2.11 on a Hopper GPU, this ends without an error and leaves NaN in q's gradient."""

import torch
from torch.nn.functional import scaled_dot_product_attention

torch.manual_seed(0)
q, k, v = (
    (mean + 0.1 * torch.randn(1, 8, 192, 128, dtype=torch.bfloat16, device="cuda")).requires_grad_()
    for mean in (3.5, -3.5, 0.0)
)
scaled_dot_product_attention(q, k, v).backward(torch.randn_like(q))

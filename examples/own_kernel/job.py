"""attn-qa run --reader sliding:attend=readers:sliding -- python job.py"""

import sliding
import torch

q, k, v, out = torch.randn(4, 2, 8, 200, 64, dtype=torch.bfloat16)
sliding.attend(q, k, v, out)

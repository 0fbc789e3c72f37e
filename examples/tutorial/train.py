import torch
from tiny_model import SelfAttention

torch.manual_seed(0)
layer = SelfAttention()
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for length in (32, 64, 128):
    x = torch.randn(4, length, 64)
    optimizer.zero_grad()
    (layer(x) - x).square().mean().backward()
    optimizer.step()

import torch
from tiny_model import SelfAttention


def test_a_token_does_not_see_later_ones():
    layer, x = SelfAttention(), torch.randn(1, 16, 64)
    torch.testing.assert_close(layer(x)[:, :8], layer(x[:, :8]))


def test_the_weights_get_a_gradient():
    layer = SelfAttention()
    layer(torch.randn(1, 16, 64)).sum().backward()
    assert layer.project.weight.grad.abs().sum() > 0

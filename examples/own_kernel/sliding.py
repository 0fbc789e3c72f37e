"""A kernel of one's own: causal attention over the last 32 keys, written into `Out`."""

import torch


def attend(Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, Out: torch.Tensor, keys: int = 32) -> None:
    """Each tensor is (batch, heads, length, dim)."""
    behind = torch.arange(Q.shape[2])[:, None] - torch.arange(K.shape[2])
    scores = Q.float() @ K.float().mT * Q.shape[3] ** -0.5
    scores.masked_fill_((behind < 0) | (behind >= keys), -torch.inf)
    Out.copy_(scores.softmax(-1).to(V.dtype) @ V)

"""A repeated call reuses a plan, and must notice whatever has changed."""

import pytest
import torch

import attn
from attn.selection import dispatch
from support.cases import BY_NAME, Case
from support.target import DEVICE


@pytest.mark.parametrize("name", ["causal", "window"])
def test_other_values_addresses_and_strides(backend, build, name):
    problem = build(BY_NAME[name])

    def misaligned(x):
        return torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view_as(x)

    def spaced(x):
        return torch.stack((x, x), -1)[..., 0]

    with torch.no_grad():
        arguments = {**problem.arguments, "return_lse": True, "backend": backend}
        attn.attention(*map(torch.zeros_like, problem.inputs), **arguments)
        moves = (torch.clone, misaligned, spaced, spaced)
        results = [attn.attention(*map(moved, problem.inputs), **arguments) for moved in moves]
    for out, lse in results:
        problem.check((out, lse, None, None, None))
    for _ in range(2):
        problem.check(problem.run(backend=backend))


def test_another_packing_with_the_same_longest_and_total(backend, build):
    for lengths in ((5, 40, 19), (40, 19, 5)):
        problem = build(Case("repacked", lengths, layout="packed", causal=True))
        arguments = {"packing": attn.Packing(seqlens_q=lengths, device=DEVICE), "backend": backend}
        with torch.no_grad():
            out, lse = attn.attention(
                *problem.inputs, qkv_format="thd", causal=True, return_lse=True, **arguments
            )
        problem.check((out, lse, None, None, None))
        problem.check(problem.run(**arguments, seqlens_q=None, seqlens_kv=None))


def test_it_is_chosen_for_once(backend, build, monkeypatch):
    problem = build(BY_NAME["causal"])
    problem.run(backend=backend)
    monkeypatch.setattr(dispatch, "choose", None)
    problem.check(problem.run(backend=backend))

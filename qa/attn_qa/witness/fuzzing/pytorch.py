"""Write calls to PyTorch's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .case import Case
from .subject import Source, Subject, call

_IMPORTS = "from torch.nn.attention import SDPBackend, sdpa_kernel"
_DENSE = "causal mask groups unequal empty strides backward dropout deterministic"
_OF_THE_PLAN = (
    "dtype dims groups layout window mask backward dropout deterministic batch heads lengths strides"
)


def _write(backend: str, case: Case) -> Source:
    contexts = ["deterministic_algorithms()"] if case.deterministic else []
    if case.layout == "packed":
        return Source(_PACKED[backend](case), contexts=contexts)
    keywords = {
        "attn_mask": "mask" if case.mask else None,
        "dropout_p": case.dropout or None,
        "is_causal": case.right == 0 or None,
        "scale": case.scale,
        "enable_gqa": case.group > 1 or None,
    }
    arguments = "q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)"
    attend = call("torch.nn.functional.scaled_dot_product_attention", arguments, keywords)
    return Source(
        f"out = {attend}.transpose(1, 2)", contexts=[f"sdpa_kernel(SDPBackend.{backend})", *contexts]
    )


def _packed_flash(case: Case) -> str:
    """The operator beneath `torch.nn.attention.varlen`, whose own arguments change with each release."""
    keywords: dict[str, object] = {"scale": case.scale}
    if case.left is not None or case.right:
        keywords["window_size_left"] = -1 if case.left is None else case.left
        keywords["window_size_right"] = -1 if case.right is None else case.right
    arguments = (
        f"q, k, v, offsets_q, offsets_k, longest_q, longest_k, {case.dropout}, {case.right == 0}, False"
    )
    return "out, lse, *_ = " + call("torch.ops.aten._flash_attention_forward", arguments, keywords)


def _packed_efficient(case: Case) -> str:
    """As nested tensors call it."""
    arguments = "q[None], k[None], v[None], None, offsets_q, offsets_k, longest_q, longest_k, 0.0"
    arguments += f", {int(case.right == 0)}, {case.backward}"
    attend = call("torch.ops.aten._efficient_attention_forward", arguments, {"scale": case.scale})
    return f"out = {attend}[0][0]"


def _packed_cudnn(case: Case) -> str:
    """As nested tensors and `varlen_attn` call it."""
    arguments = f"q, k, v, None, offsets_q, offsets_k, longest_q, longest_k, True, 0.0, {case.right == 0}"
    return f"out = {call('torch.ops.aten._cudnn_attention_forward', arguments, {'scale': case.scale})}[0]"


_PACKED = {
    "FLASH_ATTENTION": _packed_flash,
    "EFFICIENT_ATTENTION": _packed_efficient,
    "CUDNN_ATTENTION": _packed_cudnn,
}


def subject(
    backend: str,
    dtypes: Sequence[str],
    *,
    devices: Sequence[str] = ("cuda",),
    packed: str = "",
    top_left: Sequence[str] = ("dense", "packed"),
    compile_seconds: float = 0.0,
) -> Subject:
    """`scaled_dot_product_attention`, held to one backend. It checks its arguments; the operators do less."""
    return Subject(
        imports=_IMPORTS,
        write=functools.partial(_write, backend),
        takes={"dense": _DENSE} | ({"packed": packed} if packed else {}),
        dtypes=dtypes,
        devices=devices,
        top_left=top_left,
        compiles=_OF_THE_PLAN if compile_seconds else "",
        compile_seconds=compile_seconds,
        slowest_call=10 * compile_seconds,
    )

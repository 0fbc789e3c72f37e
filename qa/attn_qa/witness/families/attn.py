"""attn's public call as a whole, and its own decoding kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..fuzzing import subject
from ..fuzzing.case import WITH_SPARE_ROWS, Case
from ..lazy import torch
from ..reading import options
from ..reading.arguments import IDENTITY, PLAN, Arguments, by_name
from ..reading.layout import integers, read_layout
from ..reading.problem import Problem, lse_as_rows
from .family import Family, Library

if TYPE_CHECKING:
    from torch import Tensor

    from ..calls import EntryPoint


def _wrap(holder: Any, name: str, point: EntryPoint) -> None:
    """torch.compile must still trace the public call."""
    setattr(holder, name, point.wrap(getattr(holder, name), traceable=True))


def _gather(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = by_name(function, args, kwargs)
    if name == "attention":
        device = given["q"].device.type
        casts = torch.is_autocast_enabled(device) and given["q"].dtype != torch.float64
        return options.gather(given) | {"autocast": torch.get_autocast_dtype(device) if casts else None}
    launch = given.pop("self")
    call, lengths, table, mask = (
        launch.call,
        given.pop("used_kv"),
        given.pop("block_table"),
        given.pop("attn_mask"),
    )
    optional = {"seqused_k": lengths, "page_table": table, "bias": mask}
    numbers = {"scale": call.scale, "softcap": call.softcap}
    window = {"window_size_left": call.left, "window_size_right": call.right}
    hidden = {PLAN: (call, launch.strides, launch.pages), IDENTITY: (call.extent.max_kv, call.needs_lse)}
    return given | optional | numbers | window | hidden


def _read(name: str, call: Arguments) -> Problem:
    return _read_public(call) if name == "attention" else _read_launch(call)


def _read_public(call: Arguments) -> Problem:
    def answers(result: Any) -> dict[str, Tensor]:
        return {"out": result} if isinstance(result, torch.Tensor) else {"out": result[0], "lse": result[1]}

    if dtype := call["autocast"]:
        call = Arguments(call.given() | {name: call[name].to(dtype) for name in "qkv"}, {})
    return options.read(call, answers)


def _read_launch(call: Arguments) -> Problem:
    """The kernel takes its tensors' memory, and the strides that the launch was prepared with."""
    planned, strides, pages = call[PLAN]
    batch, queries, longest = planned.extent.batch, planned.extent.max_q, planned.extent.max_kv
    rows = (pages, planned.page_size) if planned.page_size else (batch, longest)
    q = call["q"].as_strided((batch, queries, planned.heads_q, planned.dim_qk), (*strides[:3], 1))
    k = call["k"].as_strided((*rows, planned.heads_kv, planned.dim_qk), (*strides[3:6], 1))
    v = call["v"].as_strided((*rows, planned.heads_kv, planned.dim_v), (*strides[6:], 1))

    def unpack(result: Any) -> dict[str, Tensor]:
        return {"out": result[0]} | ({"lse": lse_as_rows(result[1])} if planned.needs_lse else {})

    lengths = integers([longest] * batch) if call["seqused_k"] is None else call["seqused_k"]
    keys = read_layout("k", k, used=lengths, pages=call["page_table"])
    problem = Problem(q, k, v, read_layout("q", q), keys, unpack, scale=planned.scale)
    problem = replace(problem, left=planned.left, right=planned.right, softcap=planned.softcap)
    return problem if call["bias"] is None else options.with_mask(problem, call["bias"])


def _write(case: Case) -> subject.Source:
    keywords = {
        "qkv_format": '"thd"' if case.packs_queries else None,
        "causal": case.right == 0 or None,
        "window_size": (case.left, case.right) if case.left is not None or case.right else None,
        "softmax_scale": case.scale,
        "softcap": case.softcap or None,
        "dropout_p": case.dropout or None,
        "cu_seqlens_q": "offsets_q" if case.packs_queries else None,
        "cu_seqlens_kv": "offsets_k" if case.layout == "packed" else None,
        "seqlens_q": "used_q" if case.layout == "padded" else None,
        "seqlens_kv": "used_k" if case.layout in WITH_SPARE_ROWS else None,
        "block_table": "page_table" if case.page_size else None,
        "sinks": "sinks" if case.sinks else None,
        "alibi_slopes": "slopes" if case.alibi else None,
        "attn_mask": "mask" if case.mask else None,
        "num_splits": case.num_splits,
        "deterministic": case.deterministic or None,
        "return_lse": case.lse or None,
        "lse_grad": case.lse_grad or None,
        "backend": repr(case.settings["backend"]) if "backend" in case.settings else None,
    }
    if case.layout == "packed" and case.settings.get("bounds"):
        keywords |= {"max_seqlen_q": "longest_q", "max_seqlen_kv": "longest_k"}
    results = "out, lse" if case.lse else "out"
    return subject.Source(f"{results} = " + subject.call("attn.attention", "q, k, v", keywords))


_FEATURES = "causal window softcap alibi sinks groups unequal empty strides lse num_splits"
_TRAINING = "backward dropout deterministic lse_grad"
_SUBJECT = subject.Subject(
    imports="import attn.api",
    write=_write,
    takes={
        "dense": f"{_FEATURES} {_TRAINING} mask",
        "packed": f"{_FEATURES} {_TRAINING}",
        "padded": f"{_FEATURES} {_TRAINING} mask",
        "cache": f"{_FEATURES} mask",
        "paged": f"{_FEATURES} ragged_queries",
    },
    dtypes=(*subject.FLOATS, "float64"),
    devices=("cuda", "cpu"),
    settings={"backend": ("fa2", "fa3", "fa4", "cudnn", "triton", "sdpa", "math"), "bounds": (True,)},
    adds_a_backward_for_dlse=True,
    hides_from_lowest_half=True,
    compiles=subject.KIND,
    compile_seconds=0.5,
    slowest_call=140,
    declines_with="BackendError",
)

FAMILY = Family(
    libraries=[
        Library(
            "attn's decoding kernel",
            "decoding",
            forward=("attn.backends.decoding.launch:Launch.run",),
            distributions=("attn",),
            verified="All that it takes.",
            tried="Itself",
        ),
        Library(
            "`attn.attention` as a whole, only when it is named",
            "attn",
            forward=("attn.api:attention",),
            distributions=("attn",),
            only_if_named=True,
            verified="Its output and LSE, in eager calls without context parallelism.",
            tried="Itself, on a CPU",
        ),
    ],
    wrap=_wrap,
    gather=_gather,
    read=_read,
    declined=lambda result: result is None,
    subjects={"attn": _SUBJECT},
)

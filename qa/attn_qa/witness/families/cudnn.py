"""Graphs of the cuDNN frontend. The entry points give one its attention node. The call is its `execute`."""

from __future__ import annotations

import functools
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..lazy import torch
from ..reading import alibi
from ..reading.arguments import IDENTITY, LEAVE_THE_ANSWER_ALONE, PLAN, Arguments
from ..reading.errors import BadOffsets, Unverifiable
from ..reading.layout import Layout, Source, integers, last_offset, read_layout
from ..reading.problem import Problem
from .family import Family, Library, entries

if TYPE_CHECKING:
    from torch import Tensor

    from ..calls import EntryPoint

_GRAPH = "cudnn:pygraph."
_SPELLINGS = {
    "o": "out",
    "dO": "dout",
    "stats": "lse",
    "attn_scale": "scale",
    "seq_len_q": "seqused_q",
    "seq_len_kv": "seqused_k",
    "cu_seq_len_q": "cu_seqlens_q",
    "cu_seq_len_kv": "cu_seqlens_k",
    "paged_attention_k_table": "page_table",
    "paged_attention_v_table": "page_table_v",
    "sink_token": "sinks",
    "dSink_token": "dsinks",
    "use_alibi_mask": "usual_alibi",
    "use_causal_mask": "causal",
    "use_causal_mask_bottom_right": "causal",
    "diagonal_band_left_bound": "window_size_left",
    "sliding_window_length": "window_size_left",
    "diagonal_band_right_bound": "window_size_right",
    "dropout": "dropout_p",
    "use_deterministic_algorithm": "deterministic",
}
_WITHOUT_EFFECT = """
    name compute_data_type generate_stats is_inference implementation unfuse_fma use_padding_mask rng_dump
    max_total_seq_len_q max_total_seq_len_kv paged_attention_max_seq_len_kv score_max score_sum_exp dBias
    diagonal_alignment
"""
_KNOWN = LEAVE_THE_ANSWER_ALONE.union(
    _SPELLINGS.values(), ("q", "k", "v", "dq", "dk", "dv", "bias", "ragged")
)
_GRADIENTS = ("dq", "dk", "dv")
_KEY_SIDE = ("k", "v", "dk", "dv")


class _Node(NamedTuple):
    point: EntryPoint
    arguments: dict[Any, Any]  # with its outputs


class _Plan(NamedTuple):
    tensors: dict[str, Any]  # The graph's description of each operand. Of a buffer, only the address counts.
    offsets: dict[str, Tensor]  # of the ragged ones, in elements
    bottom_right: bool


_nodes: weakref.WeakKeyDictionary[Any, list[_Node]] = weakref.WeakKeyDictionary()


def _wrap(graph_class: Any, name: str, point: EntryPoint) -> None:
    """A graph is attention only if it was given an attention node."""
    add_node = getattr(graph_class, name)
    is_backward = point.direction == "backward"
    inputs = ("q", "k", "v", "o", "dO", "stats") if is_backward else ("q", "k", "v")

    @functools.wraps(add_node)
    def noted(graph: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = add_node(graph, *args, **kwargs)
        arguments = {
            inputs[index] if index < len(inputs) else index: x for index, x in enumerate(args)
        } | kwargs
        arguments.update(zip(_GRADIENTS if is_backward else ("o", "stats"), outputs or (), strict=False))
        _nodes.setdefault(graph, []).append(_Node(point, arguments))
        return outputs

    setattr(graph_class, name, noted)
    for method in ("execute", "execute_plan_at_index"):
        execute = getattr(graph_class, method, None)
        if execute and not hasattr(execute, "is_witnessed"):
            setattr(graph_class, method, _executing(execute))


def _executing(execute: Any) -> Any:
    @functools.wraps(execute)
    def witnessed(graph: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = _nodes.get(graph)
        return (
            nodes[-1].point.call(execute, (graph, *args), kwargs)
            if nodes
            else execute(graph, *args, **kwargs)
        )

    witnessed.is_witnessed = True  # type: ignore[attr-defined]
    return witnessed


def _gather(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    graph, *rest = args
    node, *others = _nodes[graph]
    if others or kwargs.get("override_uids") is not None or len(rest) > 4:
        raise Unverifiable("a cuDNN frontend graph with several attention nodes, or with shapes overridden")
    pack = next(x for x in (*rest, *kwargs.values()) if isinstance(x, dict))
    buffers = {key.get_uid() if hasattr(key, "get_uid") else key: x for key, x in pack.items()}

    def buffer(tensor: Any) -> Tensor:
        found = buffers.get(tensor.get_uid(), buffers.get(tensor.get_name()))
        if not isinstance(found, torch.Tensor):
            raise Unverifiable(
                "a cuDNN frontend graph with raw pointers, or with other nodes around attention"
            )
        return found

    given = {key: x for key, x in node.arguments.items() if x is not None and x is not False}
    alignment = getattr(given.get("diagonal_alignment"), "name", "")
    plan = _Plan({}, {}, alignment == "BOTTOM_RIGHT" or "use_causal_mask_bottom_right" in given)
    call: dict[str, Any] = {PLAN: plan, IDENTITY: str(id(graph))}
    for key, value in given.items():
        name = _SPELLINGS.get(key, str(key))
        if key in _WITHOUT_EFFECT.split() or (name == "lse" and value.get_is_virtual()):
            continue
        if name == "dropout_p" and isinstance(value, tuple) and isinstance(value[0], int | float):
            value = value[0]  # A seed and an offset follow it. The other form gives a mask.
        if hasattr(value, "get_uid"):
            if "use_padding_mask" in given and not hasattr(value, "ragged_offset"):
                raise Unverifiable("a cuDNN frontend graph whose release hides its ragged offsets")
            plan.tensors[name] = value
            if (offsets := getattr(value, "ragged_offset", None)) is not None:
                plan.offsets[name], call["ragged"] = buffer(offsets), True
            value = buffer(value)
        call[name] = value
    return call


def _read(function: str, call: Arguments) -> Problem:
    call.require_known(_KNOWN)
    call.require_one_page_table()
    plan: _Plan = call[PLAN]
    queries, keys = _sequences(call, "q"), _sequences(call, "k")
    names = (name for name in ("q", "k", "v", "out", "lse", "dout", *_GRADIENTS) if name in plan.tensors)
    views = {name: _rows(call, name, keys if name in _KEY_SIDE else queries) for name in names}
    answers = {
        name: views[name] for name in (_GRADIENTS if "dout" in views else ("out", "lse")) if name in views
    }
    if call["dsinks"] is not None:
        answers["dsinks"] = _dense(call, "dsinks").flatten()
    q, k, left = views["q"], views["k"], call["window_size_left"]
    count, heads = len(queries.lengths), q.shape[2]
    problem = Problem(
        q,
        k,
        views["v"],
        queries,
        keys,
        lambda result: answers,
        scale=1.0 if call["scale"] is None else float(call["scale"]),
        left=None if left is None else left - 1,  # The left bound counts the diagonal.
        right=0 if call["causal"] else call["window_size_right"],
        bottom_right=plan.bottom_right,
        alibi_slopes=alibi.usual_slopes(count, heads) if call["usual_alibi"] else None,
        alibi_origin="query",
        sinks=None if call["sinks"] is None else _dense(call, "sinks").flatten(),
        empty_lse_is_infinite=False,
        dkv_roundings=min(heads // k.shape[2], 2),
    )
    if call["bias"] is not None:
        problem = replace(
            problem, bias=_dense(call, "bias").expand(count, heads, plan.tensors["q"].get_dim()[2], -1)
        )
    if "dout" not in views:
        return problem
    return replace(problem, dout=views["dout"], out=views["out"], lse=views["lse"])


def _dense(call: Arguments, name: str) -> Tensor:
    described = call[PLAN].tensors[name]
    return _view(call[name], name, described.get_dim(), described.get_stride())


def _view(buffer: Tensor, name: str, sizes: list[int], strides: list[int]) -> Tensor:
    try:
        return buffer.as_strided(sizes, strides)
    except RuntimeError:
        raise BadOffsets(
            f"the graph gives {name} sizes {sizes} and strides {strides}, past its memory"
        ) from None


def _sequences(call: Arguments, name: str) -> Layout:
    plan: _Plan = call[PLAN]
    rows = plan.tensors[name].get_dim()[2]
    lengths, source = None, Source()
    if call[f"seqused_{name}"] is not None:
        given = _dense(call, f"seqused_{name}").flatten()
        lengths, source = integers(given), Source(lengths=given)
    elif call[f"cu_seqlens_{name}"] is not None:
        given = _dense(call, f"cu_seqlens_{name}").flatten()
        lengths, source = integers(given).diff(), Source(sums=given)
    if name not in plan.offsets:
        is_paged = name == "k" and call["page_table"] is not None
        pages = _dense(call, "page_table").flatten(1) if is_paged else None
        layout = read_layout(name, _dense(call, name).transpose(1, 2), used=lengths, pages=pages)
        return replace(layout, source=source._replace(pages=pages))
    if lengths is None or lengths.max() > rows:
        raise BadOffsets(
            f"the graph has room for sequences of {rows} rows in {name}, and one is longer or has no length"
        )
    starts, described = _starts(call, name, lengths), plan.tensors[name]
    unit, rest = divmod(described.get_stride()[2], getattr(described, "ragged_offset_multiplier", 1))
    source = source._replace(starts=plan.offsets[name].as_strided((len(lengths),), (1,)), unit=unit)
    return Layout(torch.zeros_like(starts), starts, lengths, is_packed=True, source=None if rest else source)


def _starts(call: Arguments, name: str, lengths: Tensor) -> Tensor:
    """Each sequence's first token, from its offset in elements. That of an empty one may be anything."""
    described = call[PLAN].tensors[name]
    offsets = integers(call[PLAN].offsets[name].as_strided((len(lengths),), (1,))) * (lengths > 0)
    offsets *= getattr(described, "ragged_offset_multiplier", 1)
    if (offsets % described.get_stride()[2]).any():
        raise Unverifiable("a cuDNN frontend graph whose offsets fall between tokens")
    starts: Tensor = offsets // described.get_stride()[2]
    return starts


def _rows(call: Arguments, name: str, layout: Layout) -> Tensor:
    """(slots, rows, heads, dim)"""
    is_ragged = name in call[PLAN].offsets
    if not is_ragged and (name == "lse" or not layout.is_packed):
        return _dense(call, name).transpose(1, 2)
    if not (is_ragged and layout.is_packed and _starts(call, name, layout.lengths).equal(layout.starts)):
        raise Unverifiable("a cuDNN frontend graph whose tensors place their sequences differently")
    described = call[PLAN].tensors[name]
    (_, heads, _, dim), (_, by_head, by_token, by_element) = described.get_dim(), described.get_stride()
    buffer = call[name]
    room = (last_offset(buffer) - (heads - 1) * by_head - (dim - 1) * by_element) // by_token + 1
    tokens = max(room, int((layout.starts + layout.lengths).max()))
    return _view(buffer, name, [1, tokens, heads, dim], [0, by_token, by_head, by_element])


FAMILY = Family(
    libraries=[
        Library(
            "cuDNN frontend graphs",
            "cudnn",
            forward=entries(_GRAPH, "sdpa sdpa_fp8 sdpa_mxfp8 scaled_dot_product_flash_attention"),
            backward=(
                *entries(_GRAPH, "sdpa_backward sdpa_fp8_backward sdpa_mxfp8_backward"),
                f"{_GRAPH}scaled_dot_product_flash_attention_backward",
            ),
            distributions=("nvidia-cudnn-frontend",),
            verified="A graph of one attention node on torch tensors: dense, ragged or paged, with its "
            "masks, a bias, ALiBi and sinks. Not FP8 or `score_mod`.",
            tried="Frontend 1.28 on cuDNN 9.19: dense and ragged, a bias and ALiBi; not pages or sinks",
        ),
    ],
    wrap=_wrap,
    gather=_gather,
    read=_read,
    words={"usual_alibi": "ALiBi", "page_table_v": "pages", "ragged": "packed"},
)

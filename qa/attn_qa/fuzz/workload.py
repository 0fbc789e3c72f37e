"""Recorded calls as cases to search near."""

from attn_qa.model.recording import Call
from attn_qa.witness.fuzzing.case import Case


def as_case(call: Call, training: bool) -> Case:
    layout = "paged" if call.page_size else call.layout
    return Case(
        dtype=call.dtype,
        layout="packed" if training and call.layout == "cache" else layout,
        batch=call.batch,
        heads=call.heads,
        kv_heads=call.kv_heads,
        dim=call.dim,
        value_dim=call.value_dim,
        queries=call.queries,
        keys=call.keys,
        spare=max(0, call.cache_length - max(call.keys)),
        page_size=call.page_size,
        left=call.left,
        right=call.right,
        chunk=call.chunk,
        scale=call.scale,
        softcap=call.softcap,
        alibi=call.alibi,
        sinks=call.sinks,
        mask="noise" if call.bias else "",
        mask_axes=call.bias or "",
        backward=training,
        dropout=call.dropout if call.dropout < 1 else 0.0,
        deterministic=call.deterministic,
    )

"""Which calls each backend must refuse. Written apart from the backends, so that a new refusal fails."""

import torch


def expected_refusal(backend, case, capability, *, dropout_p=0.0, training=True):
    """What `case` needs that `backend` lacks, or None. `capability` is None on a CPU."""
    major = capability and capability[0]
    wide = case.dtype.itemsize > 2
    unequal = case.dims[0] != case.dims[1]
    large = max(case.dims) > 128
    narrow_on_sm10x = major == 10 and case.dims == (192, 128)
    splits = case.num_splits is not None
    biases = {"ALiBi": case.alibi, "an explicit mask": case.mask}
    lacks = {
        "math": {"num_splits": splits},
        "sdpa": {
            "num_splits": splits,
            "softcap": case.softcap,
            "float64 on a GPU": major and case.dtype == torch.float64,
            "unequal head dimensions on a CPU": not major and unequal,
            "a mask's gradient on a CPU": not major and training and case.mask == "learned",
            "dropout on a CPU": not major and dropout_p,
        },
        "fa2": {
            "32 or 64 bits": wide,
            "num_splits": splits,
            "unequal head dimensions": unequal,
            "an explicit mask": case.mask,
            "a window past the keys": _window_reaches_past_the_keys(case),
        },
        "fa3": {"32 or 64 bits": wide, "dropout": dropout_p, **biases},
        "fa4": {
            "32 or 64 bits": wide,
            "dropout": dropout_p,
            **biases,
            "several splits on this GPU": major not in (10, 11) and (case.num_splits or 1) > 1,
            "head dimensions above 128 on SM12x": major == 12 and large,
            "a deterministic backward on SM12x": major == 12 and training and case.deterministic,
            "a backward with softcap on SM12x": major == 12 and training and case.softcap,
        },
        "cudnn": {
            "32 or 64 bits": wide,
            "num_splits": splits,
            "softcap": case.softcap,
            "ALiBi": case.alibi,
            "this explicit mask": case.mask and not _is_plain_mask(case, training),
            "these head dimensions on this GPU": large and major != 9 and not narrow_on_sm10x,
            "a deterministic backward on this GPU": major not in (9, 10) and training and case.deterministic,
            "a packed graph on this GPU": major not in (9, 10, 11) and _needs_packed_graph(case, training),
        },
    }
    return next((feature for feature, needed in lacks[backend].items() if needed), None)


def a_build_may_lack(backend, case):
    """A build may have only head dimensions 64 and 128; FA2's no softcap or ALiBi, and FA3's no float16."""
    other_dims = case.dims not in ((64, 64), (128, 128))
    if backend == "fa2":
        return other_dims or bool(case.softcap or case.alibi)
    return backend == "fa3" and (other_dims or case.dtype == torch.float16)


def _is_plain_mask(case, training):
    queries, keys = map(max, case.sides)
    alone = case.mask == "bool" and case.layout == "dense" and _window(case) == (None, None)
    return alone and keys % 128 == 0 and not (training and queries == 1)


def _window(case):
    """Left and right, with None for a side that hides nothing."""
    left, right = case.window_size or (None, None)
    queries, keys = map(max, case.sides)
    return tuple(
        None if side in (None, -1) or side >= length - 1 else side
        for side, length in ((left, keys), (0 if case.causal else right, queries))
    )


def _window_reaches_past_the_keys(case):
    (left, right), (queries, keys) = _window(case), map(max, case.sides)
    reaches = left is not None if right is None else right >= keys
    return case.layout == "dense" and queries > keys + 1 and reaches


def _needs_packed_graph(case, training):
    queries, keys = map(max, case.sides)
    if case.layout != "dense" or queries == 0 or keys <= 1:
        return True
    decoding = queries == 1 if training else queries <= 16 and queries < keys and keys not in (512, 1024)
    return decoding or (queries > keys and _window(case) != (None, None))

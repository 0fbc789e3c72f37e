"""Packages with FlashAttention's recorded signatures and quirks, computed on a CPU by the reference.

They check how attn binds to each release. They never count as that generation having run.
"""

import contextlib
import importlib
import itertools
import json
import math
import sys
from pathlib import Path

import torch
from packaging.version import Version

from attn.backends import BACKENDS
from attn.selection import dispatch
from support import reference

SIGNATURES = json.loads((Path(__file__).parent / "signatures.json").read_text())
CALLS = []  # (function, arguments), oldest first
_ROOTS = ("flash_attn", "flash_attn_2_cuda", "flash_attn_3", "flash_attn_interface", "flash_attn_config")
# From this parameter on, the real functions have defaults.
_FIRST_DEFAULT = {
    "flash-attn": ("rng_state", "leftpad_k", "zero_tensors"),
    "3.0.0b1+g7ae5f8c8": ("window_size",),
    "3.0.0+g0251105a": ("k_new", "cu_seqlens_q"),
    "flash-attn-4": ("qv", "cu_seqlens_q", "softmax_scale"),
}
_WITH_KVCACHE = """
def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, block_table, softmax_scale, causal, window_size, softcap,
    alibi_slopes, return_softmax_lse,
):
    given = dict(locals(), k=k_cache, v=v_cache, seqused_k=cache_seqlens, page_table=block_table)
    result = kernel("flash-attn", "{release}", "flash_attn_with_kvcache", given)
    return result[0], result[-3]
"""


class Site:
    """A folder of staged packages at the front of sys.path."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, distribution, version, files=None):
        info = self.folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        for name, text in (files or {}).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        importlib.invalidate_caches()

    def fa2(self, release="2.8.3", version=None, files=None):
        staged = {
            "flash_attn/__init__.py": "",
            "flash_attn/flash_attn_interface.py": "import flash_attn_2_cuda\n"
            + source("flash-attn", release)
            + _WITH_KVCACHE.format(release=release),
            "flash_attn_2_cuda.py": "# no kernels\n",
        }
        self.install("flash-attn", version or release, staged | (files or {}))

    def fa3(self, release="3.0.0+g0251105a", *, nested=False, disabled=None, distribution="flash_attn_3"):
        prefix = "flash_attn_3/" if nested else ""
        files = {
            f"{prefix}flash_attn_interface.py": source("flash-attn-3", release),
            "flash_attn_3/__init__.py": "",
        }
        if disabled is not None:
            flags = {f"FLASHATTENTION_DISABLE_{flag}": True for flag in disabled} | {
                "FLASHATTENTION_DISABLE_X": False
            }
            files[f"{prefix}flash_attn_config.py"] = f"CONFIG = {{'build_flags': {flags!r}}}"
        self.install(distribution, release.partition("+")[0], files)

    def fa4(self, release="4.0.0b43", interface=None):
        dsl, quack = {"4.0.0b11": ("4.5.3", "0.5.0"), "4.0.0b24": ("4.6.2", "0.6.4")}.get(
            release, ("4.9.0", "0.6.5")
        )
        self.install("nvidia-cutlass-dsl", dsl)
        self.install("quack-kernels", quack)
        text = source("flash-attn-4", release) if interface is None else interface
        self.install(
            "flash-attn-4", release, {"flash_attn/cute/__init__.py": "", "flash_attn/cute/interface.py": text}
        )


@contextlib.contextmanager
def staged(folder, *, on_cpu=False):
    """Fresh FlashAttention backends that see `folder`. With `on_cpu`, they accept any CPU tensors."""
    originals = dict(BACKENDS)
    for name in ("fa2", "fa3", "fa4"):
        BACKENDS[name] = type(originals[name])()
        if on_cpu:
            BACKENDS[name].limits = lambda call: iter(())
    sys.path.insert(0, str(folder))
    dispatch.forget()
    CALLS.clear()
    try:
        yield Site(Path(folder))
    finally:
        sys.path.remove(str(folder))
        for module in [name for name in sys.modules if name.partition(".")[0] in _ROOTS]:
            del sys.modules[module]
        BACKENDS.update(originals)
        dispatch.forget()


def source(distribution, release, signatures=None):
    """A module whose functions have that release's parameters, in its order."""
    first_default = _FIRST_DEFAULT.get(release) or _FIRST_DEFAULT.get(distribution, ())
    lines = ["from support.stand_ins import kernel"]
    for name, parameters in (signatures or SIGNATURES[distribution][release]).items():
        required = list(itertools.takewhile(lambda parameter: parameter not in first_default, parameters))
        listed = ", ".join(required + [f"{parameter}=..." for parameter in parameters[len(required) :]])
        lines.append(
            f"def {name}({listed}):\n    return kernel({distribution!r}, {release!r}, {name!r}, locals())"
        )
    return "\n".join(lines)


def kernel(distribution, release, name, arguments):
    given = {key: value for key, value in arguments.items() if value is not ...}
    CALLS.append((name, given))
    assert given.get("qv") is None, "an argument landed in qv"
    window = given.get("window_size") or (given["window_size_left"], given["window_size_right"])
    if distribution == "flash-attn-4":
        assert -1 not in window, "FA4 before b43 takes a single -1 as a bound"
    else:
        assert None not in window, "FA2 and FA3 take integers"
    q, k, v = (given[key] for key in "qkv")
    if (table := given.get("page_table")) is not None:
        assert given.get("cu_seqlens_k") is None, "pages come without offsets"
        k, v = (x[table.clamp(min=0)].flatten(1, 2) for x in (k, v))
    spans = [_spans(given.get(key)) for key in ("cu_seqlens_q", "cu_seqlens_k")]
    if given.get("seqused_k") is not None:
        cu = given.get("cu_seqlens_k")
        starts = [start for start, _ in reference.dense_spans(k)] if cu is None else cu.tolist()
        spans[1] = list(zip(starts, given["seqused_k"].tolist(), strict=False))
    dout = given["dout"] if "dout" in given else q.new_zeros(*q.shape[:-1], v.shape[-1])
    options = {key: given[key] for key in ("softmax_scale", "softcap")}
    causal = given["is_causal"] if "is_causal" in given else given["causal"]
    if given.get("alibi_slopes") is not None:
        assert window[0] >= 0 or not (causal or window[1] == 0), "causal ALiBi has another LSE"
        options["alibi_slopes"] = given["alibi_slopes"]
    with torch.inference_mode(False), torch.enable_grad():
        exact = reference.attend(
            q, k, v, dout, torch.float64, *spans, causal=causal, window_size=window, **options
        )
    lse = exact.lse.float()
    if distribution == "flash-attn":
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    if "dout" not in given:
        return _forward_result(distribution, release, exact.out.to(q.dtype), lse, q, k, v)
    # Given the LSE of a larger attention, real kernels compute this block's share of its gradients.
    gradients = _block_gradients(given, exact, lse, spans, causal, window, options)
    if distribution == "flash-attn-4":
        return tuple(gradient.to(q.dtype) for gradient in gradients)
    for key, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        given[key].copy_(gradient)
    return torch.empty(0)


def _spans(cu):
    return None if cu is None else reference.packed_spans(cu.diff().tolist())


def _forward_result(distribution, release, out, lse, q, k, v):
    version = Version(release)
    if distribution == "flash-attn":
        rng_state = torch.zeros(2, dtype=torch.int64)
        return (
            (out, q, k, v, out, lse, None, rng_state)
            if version < Version("2.7")
            else (out, lse, None, rng_state)
        )
    if distribution == "flash-attn-3":
        return out, lse, None, None
    return (out, lse, None, None, None)[: 2 if version.pre[1] <= 11 else 4 if version.pre[1] <= 24 else 5]


def _block_gradients(given, exact, own_lse, spans, causal, window, options):
    whole_lse = given["lse"] if "lse" in given else given["softmax_lse"]
    blind = own_lse.isinf()
    assert not (whole_lse == -own_lse)[blind].any(), "a query without keys has another kernel's mark"
    share = (own_lse.double() - whole_lse).exp().masked_fill(blind, 0).mT[..., None]
    dout = given["dout"].double()
    dlse = (dout * (exact.out - given["out"].double())).sum(-1, keepdim=True) * share
    if given.get("dlse") is not None:
        dlse = dlse + given["dlse"].mT[..., None] * share
    with torch.enable_grad():
        q, k, v = (given[key].detach().double().requires_grad_() for key in "qkv")
        loss = 0 * (q.sum() + k.sum() + v.sum())
        spans_q, spans_kv = (span or reference.dense_spans(x) for span, x in zip(spans, (q, k), strict=True))
        for (start_q, length_q), (start_kv, length_kv) in zip(spans_q, spans_kv, strict=True):
            rows, keys = slice(start_q, start_q + length_q), slice(start_kv, start_kv + length_kv)
            inputs = q.flatten(0, -3)[rows], k.flatten(0, -3)[keys], v.flatten(0, -3)[keys]
            out, lse = reference.attend_one(*inputs, causal=causal, window_size=window, **options)
            loss = loss + (out * (dout * share).flatten(0, -3)[rows]).sum()
            loss = loss + (lse.T.nan_to_num(0, 0, 0) * dlse.flatten(0, -3)[rows, :, 0]).sum()
        return torch.autograd.grad(loss, (q, k, v))

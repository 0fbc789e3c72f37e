"""The calls on which every backend is judged. FA4's compile suite builds its kernels from the same table."""

import dataclasses

import torch

import attn
from attn.spec.call import Call, Extent
from support import reference


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    lengths_q: tuple = (200, 200)
    lengths_kv: tuple | None = None  # None: as the queries
    layout: str = "dense"  # or "packed", "padded" (dense with lengths), "gaps" (packed with starts)
    heads: tuple = (2, 2)
    dims: tuple = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window_size: tuple | None = None
    softcap: float | None = None
    softmax_scale: float | None = None
    deterministic: bool = False
    num_splits: int | None = None
    sinks: bool = False
    alibi: str | None = None  # the slopes' axes: "h" or "bh"
    mask: str | None = None  # "bool", "additive", "float32" or "learned"
    mask_axes: str = "bhqk"  # those that are not broadcast

    @property
    def sides(self):
        return self.lengths_q, self.lengths_q if self.lengths_kv is None else self.lengths_kv

    @property
    def meaning(self):
        """The options that change the result."""
        return {name: getattr(self, name) for name in ("causal", "window_size", "softcap", "softmax_scale")}

    def call(self, device, gpu):
        """What a backend is handed for this case."""
        lengths_q, lengths_kv = self.sides
        if self.layout == "dense":
            extent = Extent.dense(len(lengths_q), lengths_q[0], lengths_kv[0])
        else:
            extent = Extent.of_lengths(lengths_q, lengths_kv)
        left, right = (None if side == -1 else side for side in self.window_size or (None, None))
        scale = self.dims[0] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        call = Call(torch.device(device), gpu, self.dtype, extent, *self.heads, *self.dims, scale)
        call = call._replace(
            softcap=self.softcap or 0.0,
            num_splits=self.num_splits,
            deterministic=self.deterministic,
            needs_grad=True,
            optional=("alibi_slopes",) * bool(self.alibi),
        )
        return call.fit(extent, left, 0 if self.causal else right)

    def build(self, device, seed=0):
        return Problem(self, torch.device(device), seed)


class Problem:
    """A case's random tensors, with NaN in all padding."""

    def __init__(self, case, device, seed):
        self.case = case
        generator = torch.Generator().manual_seed(seed)
        (shape_q, self.spans_q), (shape_kv, self.spans_kv) = (
            _lay_out(case.layout, side) for side in case.sides
        )

        def random(shape, spans, heads, dim):
            x = torch.full((*shape, heads, dim), torch.nan)
            for start, length in spans:
                x.flatten(0, -3)[start : start + length] = torch.randn(
                    length, heads, dim, generator=generator
                )
            return x.to(device, case.dtype)

        self.q = random(shape_q, self.spans_q, case.heads[0], case.dims[0]).requires_grad_()
        self.k = random(shape_kv, self.spans_kv, case.heads[1], case.dims[0]).requires_grad_()
        self.v = random(shape_kv, self.spans_kv, case.heads[1], case.dims[1]).requires_grad_()
        self.dout = random(shape_q, self.spans_q, case.heads[0], case.dims[1])
        self.arguments = {**case.meaning, "deterministic": case.deterministic, "num_splits": case.num_splits}
        lengths = {"seqlens_q": case.sides[0], "seqlens_kv": case.sides[1]}
        if case.layout == "gaps":
            starts = {"starts_q": [s for s, _ in self.spans_q], "starts_kv": [s for s, _ in self.spans_kv]}
            self.arguments["packing"] = attn.Packing(**lengths, **starts, device=device)
        elif case.layout != "dense":
            self.arguments |= {name: torch.tensor(value, device=device) for name, value in lengths.items()}
        if case.layout in ("packed", "gaps"):
            self.arguments["qkv_format"] = "thd"
        tensors = _optional_tensors(case, shape_q[-1], shape_kv[-1], generator)
        self.optional = {name: x.detach().to(device).requires_grad_(x.requires_grad) for name, x in tensors}
        self.arguments |= self.optional

    @property
    def inputs(self):
        return self.q, self.k, self.v

    def as_cache(self):
        """Inference with only the keys padded."""
        self.q, self.dout = (
            x[:, : self.case.lengths_q[0]].detach().contiguous() for x in (self.q, self.dout)
        )
        self.k, self.v = self.k.detach(), self.v.detach()
        self.spans_q = reference.dense_spans(self.q)
        del self.arguments["seqlens_q"]
        return self.for_inference()

    def for_inference(self):
        for x in (*self.inputs, *self.optional.values()):
            x.requires_grad_(False)
        return self

    def pages(self, size, unused=torch.nan):
        """k and v as shuffled pages, and their table. Unused slots hold `unused`, and unused entries -1."""
        counts = [-(-length // size) for _, length in self.spans_kv]
        order = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(size))
        table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32)
        pools = [x.new_full((len(order) * size, *x.shape[-2:]), unused) for x in (self.k, self.v)]
        for row, ((start, length), own) in enumerate(
            zip(self.spans_kv, order[:-2].split(counts), strict=True)
        ):
            table[row, : len(own)] = own
            slots = (own[:, None] * size + torch.arange(size)).flatten()[:length].to(self.q.device)
            for pool, x in zip(pools, (self.k, self.v), strict=True):
                pool[slots] = x.detach().flatten(0, -3)[start : start + length]
        return *(pool.unflatten(0, (-1, size)) for pool in pools), table.to(self.q.device)

    def run(self, function=None, **arguments):
        function = attn.attention if function is None else function
        out, lse = function(*self.inputs, return_lse=True, **{**self.arguments, **arguments})
        return self.result(out, lse)

    def result(self, out, lse=None):
        learned = [x for x in self.optional.values() if x.requires_grad]
        results = out, lse, *torch.autograd.grad(out, (*self.inputs, *learned), self.dout)
        return results if learned else reference.Result(*results)

    def check(self, result):
        reference.assert_matches(
            result, *self.inputs, self.dout, self.spans_q, self.spans_kv, **self.case.meaning, **self.optional
        )


def _optional_tensors(case, queries, keys, generator):
    sizes = {"b": len(case.lengths_q), "h": case.heads[0], "q": queries, "k": keys}
    if case.sinks:
        yield "sinks", (2 * torch.randn(sizes["h"], generator=generator) + 2).requires_grad_()
    if case.alibi:
        yield "alibi_slopes", 0.3 * torch.rand([sizes[axis] for axis in case.alibi], generator=generator)
    if case.mask:
        shape = [size if axis in case.mask_axes else 1 for axis, size in sizes.items()]
        seen = torch.rand(shape, generator=generator) < 0.7
        seen[:, :, 3::50] = False  # these queries see nothing
        bias = torch.randn(shape, generator=generator).masked_fill(~seen, -torch.inf)
        bias = bias.to(torch.float32 if case.mask == "float32" else case.dtype)
        yield "attn_mask", seen if case.mask == "bool" else bias.requires_grad_(case.mask == "learned")


def _lay_out(layout, lengths):
    if layout == "packed":
        return (sum(lengths),), reference.packed_spans(lengths)
    if layout == "gaps":
        spans = reference.packed_spans(lengths)
        return (sum(lengths) + 3 * len(lengths) + 2,), [(s + 3 * i + 1, n) for i, (s, n) in enumerate(spans)]
    width = max(lengths) + (2 if layout == "padded" else 0)
    return (len(lengths), width), [(row * width, length) for row, length in enumerate(lengths)]


RAGGED = (200, 1, 0, 141, 7)
CASES = (
    Case("full"),
    Case("causal", causal=True),
    Case("causal-long", (1100,), causal=True),
    Case("scale", softmax_scale=0.3),
    Case("cross", lengths_kv=(333, 333)),
    Case("causal-more-keys", lengths_kv=(333, 333), causal=True),
    Case("causal-more-queries", (333, 333), (200, 200), causal=True),
    Case("decode", (1, 1), (700, 700), heads=(8, 2), dims=(128, 128), causal=True),
    Case("window", window_size=(30, 10)),
    Case("window-long", (1100,), window_size=(100, 600)),
    Case("window-diagonal", window_size=(0, 0)),
    Case("window-causal", causal=True, window_size=(64, -1)),
    Case("window-open-right", window_size=(64, -1)),
    Case("window-open-left", window_size=(None, 20)),
    Case("window-more-queries", (333, 333), (150, 150), window_size=(30, 10)),
    Case("window-past-the-keys", (333, 333), (150, 150), window_size=(30, 160)),
    Case("window-more-keys", lengths_kv=(600, 600), window_size=(30, 10)),
    Case("gqa", heads=(8, 2), dims=(128, 128), causal=True),
    Case("mqa", heads=(3, 1)),
    Case("float16", dims=(128, 128), dtype=torch.float16, causal=True),
    Case("dim-96", dims=(96, 96)),
    Case("dim-256", dims=(256, 256), causal=True),
    Case("narrow-value", dims=(192, 128), causal=True),
    Case("softcap", softcap=2.0, causal=True),
    Case("deterministic", causal=True, deterministic=True),
    Case("one-split", causal=True, num_splits=1),
    Case("two-splits", lengths_kv=(1500, 1500), num_splits=2),
    Case("packed", RAGGED, layout="packed"),
    Case("packed-causal", RAGGED, layout="packed", causal=True),
    Case("packed-cross", RAGGED, (150, 9, 4, 0, 300), "packed", causal=True),
    Case("packed-window", RAGGED, (150, 9, 4, 0, 300), "packed", window_size=(30, 10)),
    Case("packed-window-past-the-keys", (333, 5), (150, 9), "packed", window_size=(30, 160)),
    Case("packed-gqa", RAGGED, layout="packed", heads=(8, 2), dims=(128, 128), causal=True),
    Case("packed-decode", (1, 0, 1, 1), (300, 5, 140, 0), "packed", heads=(8, 2), dims=(128, 128)),
    Case("packed-softcap", RAGGED, layout="packed", softcap=2.0, causal=True),
    Case("padded", RAGGED, layout="padded", causal=True),
    Case("gaps", RAGGED, (150, 9, 4, 0, 300), "gaps", causal=True),
    Case("C1-window-is-causal", (128, 128), heads=(8, 8), dims=(128, 128), causal=True, window_size=(-1, 0)),
    Case("C1-window-alone", (128, 128), heads=(8, 8), dims=(128, 128), window_size=(-1, 0)),
    Case("C1-open-window", (128, 128), heads=(8, 8), dims=(128, 128), window_size=(-1, -1)),
    Case("C1-no-window", (128, 128), heads=(8, 8), dims=(128, 128)),
    Case("C2-dim-128", (0, 5, 3, 0), (4, 6, 3, 3), "packed", dims=(128, 128)),
    Case("C2-dim-256", (0, 5, 3, 0), (4, 6, 3, 3), "packed", dims=(256, 256)),
)
CROSS = (150, 9, 4, 0, 300)
WITH_OPTIONAL_TENSORS = (
    Case("sinks", causal=True, sinks=True),
    Case("sinks-gqa", heads=(8, 2), dims=(128, 128), causal=True, sinks=True),
    Case("sinks-more-queries", (333, 333), (200, 200), causal=True, sinks=True),
    Case("sinks-packed-window", RAGGED, CROSS, "packed", window_size=(30, 10), sinks=True),
    Case("sinks-padded", RAGGED, layout="padded", causal=True, sinks=True),
    Case("alibi", alibi="h"),
    Case("alibi-causal", lengths_kv=(333, 333), causal=True, alibi="bh"),
    Case("alibi-far-queries", (700,), (20,), heads=(4, 2), alibi="h"),
    Case("alibi-packed", RAGGED, CROSS, "packed", causal=True, alibi="bh"),
    Case("alibi-padded-sinks", RAGGED, CROSS, "padded", causal=True, alibi="bh", sinks=True),
    Case("alibi-softcap", alibi="h", softcap=2.0),
    Case("mask", mask="bool", mask_axes="bqk"),
    Case("mask-whole-tiles", (256, 256), heads=(8, 2), dims=(128, 128), mask="bool", mask_axes="bqk"),
    Case("mask-of-keys", lengths_kv=(333, 333), heads=(4, 2), mask="bool", mask_axes="bk"),
    Case("mask-of-queries", mask="bool", mask_axes="q"),
    Case("mask-decode", (1, 1), (700, 700), heads=(8, 2), dims=(128, 128), mask="bool", mask_axes="bk"),
    Case("mask-additive-causal", causal=True, mask="additive"),
    Case("mask-float32-window", (600,), window_size=(30, 10), mask="float32", mask_axes="qk"),
    Case("mask-learned", lengths_kv=(333, 333), heads=(4, 2), mask="learned", mask_axes="hqk"),
    Case("mask-learned-long", (600,), causal=True, mask="learned", mask_axes="hk", softcap=2.0),
    Case("mask-padded", RAGGED, CROSS, "padded", window_size=(30, 10), mask="bool", mask_axes="qk"),
    Case("everything", RAGGED, CROSS, "padded", causal=True, sinks=True, alibi="bh", mask="learned"),
)
BY_NAME = {case.name: case for case in (*CASES, *WITH_OPTIONAL_TENSORS)}

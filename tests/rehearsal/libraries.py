"""Each kernel library, as far as it goes with no GPU. A call that it accepts is only noted."""

import contextlib
import functools
import importlib.metadata
import os
import sys

import cudnn
import cutlass
import torch
from flash_attn.cute import interface as fa4
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from rehearsal.calls import Fa4Call, Layout, call_on, describe, fa4_kernels

CALLS = set()  # (kernel, direction)
FA4_KERNELS = {}  # Each that FA4 would have compiled, with the first call that needs it.
_PYTORCH_KERNELS = (
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_efficient_attention_forward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
)
_aten = torch.library.Library("aten", "IMPL")
# The smallest builds that our suites must pass with, as each library shows what it lacks.
_CUT_DOWN_FA2 = """
# run_mha_fwd_IN7cutlass10bfloat16_tELi64E
# run_mha_fwd_IN7cutlass6half_tELi128E run_mha_fwd_IN7cutlass10bfloat16_tELi128E
# flash_fwd_kernelITraitsLb1ELb0ELb1ELb0ELb0ELb1ELb0EEv
# flash_bwd_dq_dk_dv_loop_seqk_parallel_kernelITraitsLb1ELb0ELb1ELb0ELb0ELb1EEv
# This flash attention build does not support alibi
# This flash attention build does not support softcap
# This flash attention build does not support headdim
"""
_CUT_DOWN_FA3 = (
    *("HDIM96", "HDIM192", "HDIM256", "HDIMDIFF64", "HDIMDIFF192"),
    *("APPENDKV", "FP16", "FP8", "SM8x"),
)


def install(gpu, generation, cut_down, folder):
    _pytorch()
    _cudnn()
    if generation == "fa4":
        _fa4(gpu)
    else:
        _hide_fa4()
        _stand_in(generation, cut_down, folder)


def _without_data(function, device):
    """`function` sees meta or fake CUDA tensors, once for each distinct call."""

    @functools.cache
    def results(*arguments, **options):
        with contextlib.nullcontext() if device == "meta" else FakeTensorMode(), torch.no_grad():
            return tree_map(describe, call_on(device, function, arguments, options))

    def run(*arguments, **options):
        layouts = results(*map(describe, arguments), **tree_map(describe, options))
        return tuple(value.empty() if isinstance(value, Layout) else value for value in layouts)

    return run


def _pytorch():
    """The operators' schemas, shape functions and derivatives. Their CUDA checks are out of reach."""
    for name in _PYTORCH_KERNELS:
        _aten.impl(name, _without_data(getattr(torch.ops.aten, name).default, "meta"), "CPU")

    def gradients(dout, q, k, v, bias, *_, **__):  # torch's shape function for it does not match its schema.
        return *map(torch.empty_like, (q, k, v)), q.new_empty(0 if bias is None else bias.shape)

    _aten.impl("_efficient_attention_backward", gradients, "CPU")

    def on_cudnn(q, k, v, dropout_p=0.0):  # as the tests ask. torch itself would see that q is on a CPU.
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, dropout_p)[0]

    torch.nn.functional.scaled_dot_product_attention = on_cudnn


def _fa4(gpu):
    """The real FA4 checks the arguments, picks a configuration and constructs its kernels."""
    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(gpu.multi_processor_count)
    cutlass.base_dsl.BaseDSL._get_dsl().envar.arch = f"sm_{gpu.sm}{'a' * (gpu.sm >= 90)}"
    compiled = []

    def compile(kernel, *_, **__):
        compiled.append(kernel)
        return object()

    cutlass.cute.compile = compile
    cutlass.utils.HardwareInfo.__init__ = lambda *_: None
    cutlass.utils.HardwareInfo.get_device_multiprocessor_count = lambda _: gpu.multi_processor_count
    # The deterministic backward exports semaphores by DLPack, which would wait on the current stream.
    export = torch.Tensor.__dlpack__
    torch.Tensor.__dlpack__ = lambda x, **options: export(x, **options | {"stream": -1})

    def noted(function, direction):
        checked = _without_data(function, "cuda:0")

        @functools.wraps(function)
        def run(*arguments, **options):
            result = checked(*arguments, **options)
            CALLS.add(("fa4", direction))
            if compiled:
                compiled.clear()
                call = Fa4Call(
                    function.__name__, tuple(map(describe, arguments)), tree_map(describe, options)
                )
                for kernel in fa4_kernels(fa4):
                    FA4_KERNELS.setdefault(kernel, call)
            return result

        return run

    fa4._flash_attn_fwd = noted(fa4._flash_attn_fwd, "forward")
    fa4._flash_attn_bwd = noted(fa4._flash_attn_bwd, "backward")


def _cudnn():
    """The real frontend validates each graph for the GPU. Finding an engine for it needs a driver."""
    real = cudnn.pygraph

    class Graph:
        def __init__(self, handle=None, **options):
            self._graph, self._direction = real(**options), "forward"

        def __getattr__(self, name):
            return getattr(self._graph, name)

        def sdpa_backward(self, **options):
            self._direction = "backward"
            return self._graph.sdpa_backward(**options)

        def execute(self, *_, **__):
            CALLS.add(("cudnn", self._direction))

        def get_workspace_size(self):
            return 0

        build_operation_graph = create_execution_plans = check_support = build_plans = lambda *_: None

    cudnn.pygraph = Graph
    cudnn.create_handle = object
    cudnn.set_stream = lambda handle, stream: None


def _hide_fa4():
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]
    find = importlib.metadata.distribution

    def distribution(name):
        if name == "flash-attn-4":
            raise importlib.metadata.PackageNotFoundError(name)
        return find(name)

    importlib.metadata.distribution = distribution


def _stand_in(generation, cut_down, folder):
    """FA2 and FA3 check their arguments in CUDA extensions, so only their recorded signatures are here."""
    from support import stand_ins  # It imports attn, which must find the GPU already there.

    def kernel(distribution, release, name, arguments):
        CALLS.add((generation, "backward" if "dout" in arguments else "forward"))
        q, v = arguments["q"], arguments["v"]
        if "dout" in arguments:
            return q.new_empty(0)
        lse = q.new_zeros(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
        return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, None, q.new_zeros(2, dtype=torch.int64)

    stand_ins.kernel = kernel
    sys.path.insert(0, str(folder))
    site = stand_ins.Site(folder)
    if generation == "fa2":
        site.fa2(files={"flash_attn_2_cuda.py": _CUT_DOWN_FA2} if cut_down else None)
    elif generation == "fa3":
        site.fa3(disabled=_CUT_DOWN_FA3 if cut_down else ())

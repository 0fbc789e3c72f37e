"""Make torch report a GPU that is not there. Nothing is undone, so it takes a process of its own.

Tensors stay on the CPU, where autograd works and lengths keep their values, but say that they are on cuda:0.
"""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor

CUDA = torch.device("cuda", 0)
_HERE = Path(__file__).parent
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "arange", "eye", "randint", "rand", "randn")
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "tensor", "as_tensor")
_METHODS = ("to", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_SMALL = 4096
_READS = ("__bool__", "__int__", "__float__", "item", "tolist")


class NeedsGpu(BaseException):
    """The test has reached what only a GPU can answer. Its rehearsal ends here."""


def install(gpu):
    _device_queries(gpu)
    _tensors()
    _streams()
    _compilers()
    _products()
    for name in _READS:
        setattr(torch.Tensor, name, _not_from_tests(getattr(torch.Tensor, name)))
    torch.equal = _not_from_tests(torch.equal)
    torch.testing.assert_close = _not_from_tests(torch.testing.assert_close)


def _device_queries(gpu):
    cuda = torch.cuda
    cuda.is_available = _outside_torch(cuda.is_available, True)
    cuda.device_count = _outside_torch(cuda.device_count, 1)
    cuda.get_device_properties = lambda device=None: gpu
    cuda.current_device = torch._C._cuda_getDevice = lambda: 0
    cuda.device = contextlib.nullcontext
    cuda.set_device = cuda.synchronize = lambda device=None: None
    torch.autocast = _autocast


@contextlib.contextmanager
def _autocast(device_type, dtype=torch.float16, enabled=True):
    """torch's own turns itself off without a driver."""
    before = torch.is_autocast_enabled(device_type)
    torch.set_autocast_enabled(device_type, enabled)
    torch.set_autocast_dtype(device_type, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, before)


def _asked_by_torch():
    """torch's own Python code is told the truth, or it would reach for the driver."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")


def _outside_torch(function, answer):
    return lambda: function() if _asked_by_torch() else answer


def _tensors():
    def reporting(name, answer):
        true = getattr(torch._C.TensorBase, name).__get__
        return property(lambda x: true(x) if isinstance(x, FakeTensor) or _asked_by_torch() else answer)

    for name, answer in (("device", CUDA), ("is_cuda", True), ("is_cpu", False)):
        setattr(torch.Tensor, name, reporting(name, answer))
    # No result is judged, and drawing inputs would take most of the time.
    empty = torch.empty
    torch.randn = lambda *size, generator=None, **options: empty(*size, **options)
    for owner, names in ((torch, _FACTORIES + _LIKE), (torch.Tensor, _METHODS)):
        for name in names:
            setattr(owner, name, _on_cpu(getattr(owner, name)))


def _on_cpu(function):
    def moved(value):
        return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

    def run(*arguments, pin_memory=False, **options):
        if torch._C._len_torch_dispatch_stack() and active_fake_mode():
            return function(*arguments, **options)
        if "device" in options:
            options["device"] = moved(options["device"])
        return function(*map(moved, arguments), **options)

    return run


def _streams():
    @contextlib.contextmanager
    def capture(graph, stream=None):
        with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
            yield

    def needs_gpu(*_, **__):
        raise NeedsGpu

    cuda = torch.cuda
    cuda.graph, cuda.stream = capture, contextlib.nullcontext
    cuda.Stream = cuda.CUDAGraph = cuda.current_stream = mock.MagicMock()
    cuda.is_current_stream_capturing = lambda: False
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.accelerator.current_stream = lambda device=None: None
    torch.Stream = _not_from_tests(torch.Stream)
    cuda._sleep = torch.profiler.profile = needs_gpu


def _compilers():
    """Compiled code takes its own path to the kernels, but is not traced: the CPU suites do that."""

    def compile(function, **_):
        def run(*arguments, **options):
            with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
                return function(*arguments, **options)

        return run

    torch.compile = compile
    torch.compiler.reset = lambda: None
    torch.library.opcheck = functools.partial(torch.library.opcheck, test_utils="test_schema")
    triton.runtime.driver.set_active(mock.MagicMock())
    triton.JITFunction.run = lambda *_, **__: None


def _products():
    """A large matrix product is unfused attention at work. It is the same on every GPU, and slow here."""

    def if_small(function):
        def run(*arguments, **options):
            if any(isinstance(x, torch.Tensor) and x.numel() > _SMALL for x in arguments):
                raise NeedsGpu
            return function(*arguments, **options)

        return run

    for owner, name in ((torch.Tensor, "__matmul__"), (torch, "matmul"), (torch, "einsum")):
        setattr(owner, name, if_small(getattr(owner, name)))


def _not_from_tests(function):
    def run(*arguments, **options):
        if _is_test_code(sys._getframe(1).f_code.co_filename):
            raise NeedsGpu
        return function(*arguments, **options)

    return run


@functools.cache
def _is_test_code(file):
    return Path(file).is_relative_to(_HERE.parent) and not Path(file).is_relative_to(_HERE)

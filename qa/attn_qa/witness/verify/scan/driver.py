"""Compile and launch kernel.cu with the NVRTC and the driver that torch has loaded.

Nothing here needs a C compiler or Triton, and no memory comes from torch's allocator, so none can be part of
a CUDA graph's pool.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("kernel.cu")
KERNELS = ("attn_qa_scan", "attn_qa_arm", "attn_qa_sum")
THREADS = 512
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc
_NON_BLOCKING = 1
_compiling = threading.Lock()


def compiled_for(capability: tuple[int, int]) -> bytes:
    with _compiling:
        return _compiled_for(capability)


@functools.cache
def _compiled_for(capability: tuple[int, int]) -> bytes:
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program, size = c_void_p(), c_size_t()
    nvrtc.nvrtcCreateProgram(byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None)
    options = (c_char_p * 2)(b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17")
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    wanted = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{wanted}Size")(program, byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{wanted}")(program, output)
    nvrtc.nvrtcDestroyProgram(byref(program))
    if failed:
        raise RuntimeError(f"NVRTC could not compile the scan: {output.value.decode(errors='replace')}")
    return output.raw


@functools.lru_cache(maxsize=1024)
def _launch_configuration(blocks: int, stream: int) -> bytes:
    """A CUlaunchConfig: the grid, a block, no shared memory, the stream, and no attributes."""
    return struct.pack("7I2PI4x", blocks, 1, 1, THREADS, 1, 1, 0, stream, 0, 0)


class Driver:
    """Of one GPU."""

    def __init__(self, device: int) -> None:
        self._device, self._cuda = device, ctypes.CDLL("libcuda.so.1")
        self._launch = self._cuda.cuLaunchKernelEx
        properties = torch.cuda.get_device_properties(device)
        self.multiprocessors: int = properties.multi_processor_count
        module, self._own_stream, self._context = c_void_p(), c_void_p(), c_void_p()
        self._functions = {name: c_void_p() for name in KERNELS}
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self._current():
            self._call("cuModuleLoadData", byref(module), compiled_for((properties.major, properties.minor)))
            for name, function in self._functions.items():
                self._call("cuModuleGetFunction", byref(function), module, name.encode())
            self._call("cuStreamCreate", byref(self._own_stream), _NON_BLOCKING)

    def launch(self, kernel: str, blocks: int, argument: bytes) -> None:
        """On torch's current stream."""
        configuration = _launch_configuration(blocks, torch._C._cuda_getCurrentRawStream(self._device))
        function, arguments = self._functions[kernel], byref(c_char_p(argument))
        if torch._C._cuda_getDevice() == self._device and not self._launch(
            configuration, function, arguments, None
        ):
            return
        with self._current():  # This thread has another context, or none yet.
            self._call("cuLaunchKernelEx", configuration, function, arguments, None)

    def zeros_on_device(self, size: int) -> int:
        address = c_uint64()
        with self._current():
            self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
            self._call("cuMemsetD8Async", address, 0, c_size_t(size), self._own_stream)
            self._call("cuStreamSynchronize", self._own_stream)
        return address.value

    def zeros_on_host(self, size: int) -> int:
        """The GPU can write there, under the same address."""
        address = c_void_p()
        with self._current():
            self._call("cuMemHostAlloc", byref(address), c_size_t(size), _PORTABLE_AND_MAPPED)
        ctypes.memset(address, 0, size)
        return int(address.value or 0)

    def read(self, address: int, size: int) -> bytes:
        """It waits for none of the job's streams."""
        found = ctypes.create_string_buffer(size)
        with self._current():
            self._call("cuMemcpyDtoHAsync_v2", found, c_uint64(address), c_size_t(size), self._own_stream)
            self._call("cuStreamSynchronize", self._own_stream)
        return found.raw

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name}: {(text.value or b'').decode()}")

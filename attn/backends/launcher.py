"""Launch a Triton kernel again, without Triton's look at every argument to find its compiled form."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attn import torch_private


class Launcher:
    """A kernel that `overlaps` may begin before the last one has ended. It must `wait_for_last_launch`."""

    def __init__(self, kernel: Any, overlaps: bool = False, **options: object) -> None:
        self._kernel, self._overlaps = kernel, overlaps
        self._options = {"enable_fp_fusion": True} | options  # Triton 3.9 warns that its default will change
        self._compiled: dict[Hashable, Any] = {}

    def launch(
        self,
        grid: tuple[int, int],
        tensors: tuple[Any, ...],
        numbers: tuple[object, ...],
        variant: Hashable = None,
    ) -> None:
        """On the first tensor's GPU. `variant` must differ wherever Triton would compile anew."""
        index = tensors[0].get_device()
        compiled = self._compiled.get((index, variant))
        if compiled is None or index != torch_private.current_device():
            with torch.cuda.device(index):
                overlaps = self._overlaps and bool(tl.target_info.cuda_capability_geq(9))
                compiled = self._kernel[grid](*tensors, *numbers, launch_pdl=overlaps, **self._options)
            self._compiled[index, variant] = compiled
            return
        how = torch_private.current_stream(tensors[0].device), compiled.function, compiled.packed_metadata
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        # The three Nones stand for a profiler's hooks.
        compiled.run(*grid, 1, *how, None, None, None, *addresses, *numbers)


@triton.jit
def wait_for_last_launch():  # type: ignore[no-untyped-def]
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()

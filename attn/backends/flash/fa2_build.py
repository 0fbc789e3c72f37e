"""What a build of FlashAttention 2 holds. It keeps no record, so its extension's symbols are read."""

from __future__ import annotations

import mmap
import re
from typing import NamedTuple

import torch

_DTYPES = {b"half_t": torch.float16, b"bfloat16_t": torch.bfloat16}
_FATBIN_MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_FORWARD, _SPLIT = b"flash_fwd_kernel", b"flash_fwd_splitkv_kernel"
_BACKWARD = b"flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel"
# Each kernel's leading boolean template arguments, which are the same from 2.6.0 to 2.8.3.
_SWITCHES = {
    _FORWARD: ("dropout", "causal", "local", "alibi", "even_mn", "even_k", "softcap"),
    _SPLIT: ("causal", "local", "alibi", "even_mn", "even_k"),
    _BACKWARD: ("dropout", "causal", "local", "alibi", "even_mn", "even_k"),
}
_INSTANCE = re.compile(rb"(%b)I\w+?((?:Lb[01]E)+)E+v" % b"|".join(_SWITCHES))


class Build(NamedTuple):
    kernels: frozenset[tuple[torch.dtype, int]] = frozenset()  # empty when the symbols are hidden
    lacks: frozenset[str] = frozenset()

    @staticmethod
    def of_extension(path: str) -> Build:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            # Names and messages come before the device code, which is most of a gigabyte in a full build.
            device_code = image.find(_FATBIN_MAGIC)
            head = image[:device_code] if device_code >= 0 else image[:]
        kernels = re.findall(rb"run_mha_fwd_IN7cutlass\d+(half_t|bfloat16_t)ELi(\d+)E", head)
        refused = re.findall(rb"This flash attention build does not support (\w+)", head)
        return Build(
            frozenset((_DTYPES[dtype], int(dim)) for dtype, dim in kernels),
            frozenset(map(bytes.decode, refused)) | _never_compiled(head),
        )


def _never_compiled(head: bytes) -> set[str]:
    """If only nvcc saw a FLASHATTENTION_DISABLE macro, FA2 accepts the feature and then ignores it."""
    compiled: dict[bytes, list[set[str]]] = {kernel: [] for kernel in _SWITCHES}
    for kernel, arguments in set(_INSTANCE.findall(head)):
        values = zip(_SWITCHES[kernel], arguments[2::4].decode(), strict=False)
        compiled[kernel].append({switch for switch, value in values if value == "1"})
    if not compiled[_FORWARD]:
        return set()
    lacks = {"dropout", "local", "alibi", "softcap"}.difference(*compiled[_FORWARD])
    if not compiled[_BACKWARD]:
        lacks.add("backward")
    if not compiled[_SPLIT]:
        lacks.add("split")
    # From 2.8, ALiBi and the forward that returns probabilities have even_k off in every build.
    if all(switches & {"even_k", "alibi"} for switches in compiled[_SPLIT] + compiled[_BACKWARD]):
        lacks.add("headdim")
    return lacks

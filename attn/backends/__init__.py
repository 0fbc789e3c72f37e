"""The backends by name. Importing this package imports no kernel library."""

from attn.backends.base import Backend
from attn.backends.cudnn.backend import Cudnn
from attn.backends.decoding.backend import Triton
from attn.backends.flash.fa2 import FlashAttention2
from attn.backends.flash.fa3 import FlashAttention3
from attn.backends.flash.fa4 import FlashAttention4
from attn.backends.pytorch.sdpa import Sdpa
from attn.backends.pytorch.unfused import Unfused

TRITON = Triton()
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        *(FlashAttention2(), FlashAttention3(), FlashAttention4()),
        *(Cudnn(), Sdpa(), Unfused(), TRITON),
    )
}

"""The backends by name. Importing this package imports no kernel library."""

from attn.backends.base import Backend
from attn.backends.cudnn import Cudnn
from attn.backends.fa2 import FlashAttention2
from attn.backends.fa3 import FlashAttention3
from attn.backends.fa4 import FlashAttention4
from attn.backends.sdpa import Sdpa
from attn.backends.unfused import Unfused

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (FlashAttention2(), FlashAttention3(), FlashAttention4(), Cudnn(), Sdpa(), Unfused())
}

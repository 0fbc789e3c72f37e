"""Locking, building and auditing environments. No other code calls uv."""

from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.locks import current_lock, lock_hash, pinned_versions
from attn_qa.envs.manifest import Manifest
from attn_qa.envs.resolve import write_locks
from attn_qa.envs.settings import home
from attn_qa.envs.venvs import Venv, prepare

__all__ = [
    "BrokenEnvironment",
    "Manifest",
    "Venv",
    "current_lock",
    "home",
    "lock_hash",
    "pinned_versions",
    "prepare",
    "write_locks",
]

"""Locking, building and auditing environments. No other code calls uv."""

from attn_qa.envs.build.venvs import prepare
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.lock.locks import current_lock, lock_hash, pinned_versions
from attn_qa.envs.lock.resolve import write_locks
from attn_qa.envs.settings import home
from attn_qa.envs.venv import Venv
from attn_qa.envs.wheelhouse.manifest import Manifest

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

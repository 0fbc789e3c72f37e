"""The environment variables that steer the automatic choice: our own and TransformerEngine's."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

_NVTE_BACKENDS = {
    "NVTE_FLASH_ATTN": ("fa2", "fa3", "fa4"),
    "NVTE_FLASH_ATTN_V2": ("fa2",),
    "NVTE_FLASH_ATTN_V3": ("fa3",),
    "NVTE_FLASH_ATTN_V4": ("fa4",),
    "NVTE_FUSED_ATTN": ("cudnn",),
    "NVTE_UNFUSED_ATTN": ("math",),
}
_NAMES = ("ATTN_BACKENDS", *_NVTE_BACKENDS, "NVTE_DEBUG", "NVTE_DEBUG_LEVEL")
_KEYS = tuple(map(os.fsencode, _NAMES))
# Every call looks at these variables. os.environ.get takes a microsecond for each that is unset.
_lookup: Callable[[bytes], bytes | None] = os.environ._data.get  # type: ignore[attr-defined]

Snapshot: TypeAlias = tuple[bytes | None, ...]


def snapshot() -> Snapshot:
    return tuple(map(_lookup, _KEYS))


class Switches(NamedTuple):
    disabled: dict[str, str]  # backend -> the setting that turned it off
    log_level: int | None

    @staticmethod
    def parse(values: Snapshot, backends: Collection[str]) -> Switches:
        variables = {
            name: os.fsdecode(value).strip() for name, value in zip(_NAMES, values, strict=True) if value
        }
        level = _integer(variables, "NVTE_DEBUG", 0) and _integer(variables, "NVTE_DEBUG_LEVEL", 0)
        log_level = None if level <= 0 else logging.INFO if level == 1 else logging.DEBUG
        if listed := variables.get("ATTN_BACKENDS"):
            allowed = set(listed.lower().replace(",", " ").split())
            if unknown := allowed - set(backends):
                raise ValueError(
                    f"ATTN_BACKENDS names {', '.join(sorted(unknown))}; "
                    f"the backends are {', '.join(backends)}"
                )
            return Switches(
                {name: f"ATTN_BACKENDS={listed}" for name in backends if name not in allowed}, log_level
            )
        disabled = {
            backend: f"{name}=0"
            for name, governed in _NVTE_BACKENDS.items()
            if not _integer(variables, name, 1)
            for backend in governed
        }
        return Switches(disabled, log_level)


def _integer(variables: dict[str, str], name: str, default: int) -> int:
    try:
        return int(variables.get(name) or default)
    except ValueError:
        raise ValueError(f"{name} must be an integer such as 0 or 1, got {variables[name]!r}") from None

"""Give a call's arguments one set of names, whichever library and release it went to."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..lazy import torch
from .errors import UnknownArgument, Unverifiable
from .layout import integers

_SPELLINGS = {
    "q": "query",
    "k": "key kcache k_cache",
    "v": "value vcache v_cache",
    "dout": "grad_out",
    "dlse": "grad_logsumexp",
    "lse": "softmax_lse logsumexp",
    "scale": "softmax_scale",
    "causal": "is_causal",
    "dropout_p": "p_dropout",
    "bias": "attn_bias attn_mask",
    "sinks": "learnable_sink s_aux",
    "cu_seqlens_q": "cum_seq_q",
    "cu_seqlens_k": "cum_seq_k",
    "max_seqlen_q": "max_q",
    "max_seqlen_k": "max_k",
    "seqused_q": "sequed_q",
    "seqused_k": "sequed_k seqlens_k seqlen_k",
    "page_table": "block_table",
    "kv_batch_idx": "cache_batch_idx",
    "rotary_interleaved": "is_rotary_interleaved",
    "gen": "unused_generator_compat",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}

_PLUMBING = """
    return_lse return_softmax return_debug_mask zero_tensors deterministic gen rng_state unused philox_seed
    philox_offset num_splits pack_gqa sm_margin scheduler_metadata disable_scheduler_metadata min_seqlen_k
    seqlen_k_per_split config _arch tile_mn mma_pv_is_rs intra_wg_overlap num_threads m_block_size
    n_block_size num_stages_Q num_stages_dO SdP_swapAB dKV_swapAB dQ_swapAB AtomLayoutMSdP AtomLayoutNdKV
    AtomLayoutMdQ V_in_regs compute_log_sumexp grad_input_mask bias_requires_grad num_splits_key
    shared_storage_dqdkdv qkv_format lse_layout
"""
# What a family has gathered for its own reading, and what tells one such configuration from another.
PLAN, IDENTITY = "plan", "identity"
LEAVE_THE_ANSWER_ALONE = frozenset((*_PLUMBING.split(), PLAN, IDENTITY))
SCALARS = frozenset((type(None), bool, int, float, str))


class Arguments:
    """Values by name, defaults included. A name that the function lacks reads as None."""

    def __init__(self, values: dict[str, Any], defaults: dict[str, Any]) -> None:
        if not all(isinstance(values.get(name), torch.Tensor) for name in "qkv"):
            raise Unverifiable("a call without q, k and v")
        self._values, self._defaults = values, defaults

    def __getitem__(self, name: str) -> Any:
        value = self._values.get(name, self._defaults.get(name))
        return value.detach() if isinstance(value, torch.Tensor) else value

    def given(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        return {
            name: value
            for name, value in self._values.items()
            if value is not None and (isinstance(value, torch.Tensor) or value != self._defaults.get(name))
        }

    def names(self) -> list[str]:
        """In the order of the positional arguments, and then of the keywords."""
        return list(self._values)

    def without(self, *names: str) -> Arguments:
        return Arguments({key: x for key, x in self._values.items() if key not in names}, self._defaults)

    def require_one_page_table(self) -> None:
        keys, values = self["page_table"], self["page_table_v"]
        if values is not None and not integers(values).equal(integers(keys)):
            raise Unverifiable("values in other pages than their keys")

    def require_no_fp8(self, *, takes_fp8: bool = False) -> None:
        if self["v"].element_size() == 1 and not (takes_fp8 and self["v"].is_floating_point()):
            raise Unverifiable("FP8")

    def require_known(self, known: Collection[str], *, takes_fp8: bool = False) -> None:
        self.require_no_fp8(takes_fp8=takes_fp8)
        for name in self.given():
            if name not in known:
                raise UnknownArgument(name)

    def __str__(self) -> str:
        shown = self.without(PLAN, IDENTITY).given()
        return ", ".join(f"{name}={_describe(value)}" for name, value in shown.items())


class Signature:
    def __init__(self, function: Any, positions: Sequence[str], defaults: Mapping[str, Any]) -> None:
        """Compiled extensions do not name their parameters, so a release is known by their number.

        Each of `positions` lists them in order. `name@N` is present in the releases that have at least N.
        """
        self._by_position = () if hasattr(function, "_schema") else positions
        self._declared = _declared(function)
        self._defaults = {self._rename(name): value for name, value in self._declared.items()} | {**defaults}

    def names(self, count: int, keywords: Collection[str]) -> list[str]:
        """Of `count` positional arguments, and then of the keywords."""
        if not keywords and (names := names_by_count(self._by_position, count)):
            return names
        if count > len(self._declared):
            raise Unverifiable("an unknown signature")
        return [self._rename(name) for name in (*list(self._declared)[:count], *keywords)]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        names = self.names(len(args), kwargs)
        return Arguments(dict(zip(names, (*args, *kwargs.values()), strict=True)), self._defaults)

    def _rename(self, name: str) -> str:
        name = name.rstrip("_")
        if name in ("k", "v") and ("kcache" in self._declared or "k_cache" in self._declared):
            return f"{name}_new"
        return _NAMES.get(name, name)


def names_by_count(templates: Sequence[str], count: int) -> list[str] | None:
    for template in templates:
        parts = [word.partition("@") for word in template.split()]
        names = [name for name, _, since in parts if count >= int(since or 0)]
        if len(names) == count:
            return names
    return None


def by_name(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_defaults: bool = False
) -> dict[Any, Any]:
    """Under the function's own names. A positional argument that has none is under its index."""
    declared = _declared(function)
    names = [*_positional(function)[: len(args)], *range(len(_positional(function)), len(args))]
    return (declared if with_defaults else {}) | dict(zip(names, args, strict=True)) | kwargs


def identity(x: Any) -> object:
    """What tells one configuration's argument from another's. No tensor is read."""
    if type(x) in SCALARS:
        return x
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.is_cuda, type(x)
    if isinstance(x, (tuple, list)):
        return tuple(map(identity, x))
    if isinstance(x, (enum.Enum, torch.dtype)):
        return x
    if isinstance(x, torch.nn.Module):  # Two layers may differ in their options.
        return id(x)
    if isinstance(x, types.FunctionType):
        captured = (cell.cell_contents for cell in x.__closure__ or () if _is_filled(cell))
        return x.__code__, *(value for value in captured if type(value) in SCALARS)
    return type(x)


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:  # Its variable has not been assigned yet.
        return False
    return True


@functools.cache
def _positional(function: Any) -> list[str]:
    if hasattr(function, "_schema"):
        return list(_declared(function))
    return [each.name for each in _parameters(function) if each.kind <= each.POSITIONAL_OR_KEYWORD]


@functools.cache
def _declared(function: Any) -> dict[str, Any]:
    """Each parameter's default, or None if it has none."""
    if hasattr(function, "_schema"):
        return {argument.name: argument.default_value for argument in function._schema.arguments}
    return {
        each.name: None if each.default is each.empty else each.default
        for each in _parameters(function)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _parameters(function: Any) -> list[inspect.Parameter]:
    while hasattr(function, "arg_names"):  # A Triton kernel, perhaps inside an autotuner.
        function = function.fn
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__

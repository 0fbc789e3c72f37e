"""Choose a backend: a pure function of the call, the GPU, the installed stack and the switches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from attn.backends.base import Backend
from attn.backends.cudnn.routes import is_decode_step, may_waste_a_plan
from attn.backends.decoding.backend import MOST_QUERIES
from attn.backends.flash.cache import splits_keys
from attn.errors import BackendError
from attn.selection import rankings
from attn.spec.call import Call

# By major capability, for calls that no measurement covers.
_ORDERS: dict[int, tuple[str, ...]] = {
    9: ("fa3", "fa4", "cudnn", "fa2", "sdpa", "triton", "math"),
    10: ("fa4", "cudnn", "fa2", "sdpa", "fa3", "triton", "math"),
    11: ("fa4", "cudnn", "fa2", "sdpa", "fa3", "triton", "math"),
}
_OTHER_ORDER = ("fa2", "fa3", "cudnn", "sdpa", "fa4", "triton", "math")
_SMALL_CACHE_BYTES = 2**28
# With more pairs of a query and a head on one key head, products take longer than reading the keys, and FA3's
# are faster. Over few keys, though, the launches that guard a call of FA3 cost more than that.
_PAIRS, _FEW_KEYS = 64, 2**19


@dataclass(frozen=True)
class Explanation:
    """`backend` would run, or is None if none can. `rejected` gives the reasons against others."""

    backend: str | None
    decided_by: str
    rejected: dict[str, list[str]]

    def __str__(self) -> str:
        lines = [f"{self.backend or 'no backend'}, by {self.decided_by}"]
        lines += [f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected.items()]
        return "\n".join(lines)

    def require(self, backends: Mapping[str, Backend]) -> Backend:
        if self.backend is not None:
            return backends[self.backend]
        # Only a status that selection has already looked at: asking for another would import its library.
        statuses = (vars(backends[name]).get("status") for name in self.rejected)
        cause = next((status.cause for status in statuses if status and status.cause), None)
        raise BackendError(f"cannot run this call: {self}") from cause


def choose(
    call: Call,
    backends: Mapping[str, Backend],
    disabled: Mapping[str, str],
    forced: str | None = None,
    *,
    exhaustive: bool = False,
) -> Explanation:
    """Take the first backend with no refusal. Only `exhaustive` looks at, and so imports, later ones."""
    if forced is not None:
        reasons = backends[forced].refusals(call)
        return Explanation(
            None if reasons else forced, f"backend={forced!r}", {forced: reasons} if reasons else {}
        )

    def refusals(name: str) -> list[str]:
        return [f"turned off by {disabled[name]}"] if name in disabled else backends[name].refusals(call)

    order, decided_by = _order(call)
    chosen = None
    rejected = {}
    settings = {}
    for name in order:
        if reasons := refusals(name):
            rejected[name] = reasons
            if chosen is None and name in disabled:
                settings[disabled[name]] = True
        elif chosen is None:
            chosen = name
            if not exhaustive:
                break
    if chosen == "cudnn" and _cudnn_dropout_is_slow(call) and not refusals("fa2"):
        chosen, decided_by = (
            "fa2",
            "the rule that packed training with dropout prefers fa2 on SM100 and SM103",
        )
    return Explanation(chosen, ", after ".join([decided_by, *settings]), rejected)


def _order(call: Call) -> tuple[tuple[str, ...], str]:
    if call.gpu is None:
        return _OTHER_ORDER, f"the default order for {call.device.type}"
    default = _ORDERS.get(call.gpu.capability[0], _OTHER_ORDER)
    ranking = rankings.ranking(call)
    if is_decode_step(call) or may_waste_a_plan(call):  # cuDNN is fast only on a plan for the exact length
        default = tuple(sorted(default, key=lambda name: (name == "math", name == "cudnn")))
    source = f"the default order for SM{call.gpu.sm}"
    if ranking is not None:
        order, source = tuple(dict.fromkeys((*ranking.order, *default))), ranking.source
    elif call.gpu.sm == 90 and _is_small_cache(call):
        order, source = tuple(dict.fromkeys(("fa2", "sdpa", *default))), "the order for a small cache"
    else:
        order = default
    if first := _decoding_order(call, is_ranked=ranking is not None):
        return tuple(dict.fromkeys((*first, *order))), "the order for decoding"
    return order, source


def _decoding_order(call: Call, is_ranked: bool) -> tuple[str, ...]:
    """The backends that go first for a step of decoding, if this is one."""
    extent, is_cache = call.extent, "used_kv" in call.optional
    if extent.packed or call.needs_grad or extent.max_q > (MOST_QUERIES if is_cache else 1):
        return ()
    if "attn_mask" in call.optional:  # the others take it with several more launches, and no ranking had one
        return ("triton",)
    if is_ranked or call.gpu is None or call.gpu.sm != 90:
        return ()
    pairs = extent.max_q * call.heads_q // call.heads_kv
    keys = extent.batch * extent.max_kv * call.heads_kv
    is_short = is_cache and pairs <= 3 * _PAIRS and keys <= _FEW_KEYS
    return ("triton",) if pairs <= _PAIRS or is_short else ("fa3", "triton")


def _is_small_cache(call: Call) -> bool:
    """Reading it takes no longer than launching FA3 or FA4 does, and the FA2 kernel is quicker to launch."""
    keys = call.extent.batch * call.extent.max_kv * call.heads_kv
    size = keys * (call.dim_qk + call.dim_v) * call.dtype.itemsize
    is_cache = "used_kv" in call.optional or (is_decode_step(call) and call.dim_qk == call.dim_v)
    return is_cache and splits_keys(call) and size <= _SMALL_CACHE_BYTES


def _cudnn_dropout_is_slow(call: Call) -> bool:
    """Reported on these GPUs: 4.41 ms in cuDNN against 0.73 ms in FA2."""
    blackwell = call.gpu is not None and call.gpu.sm in (100, 103)
    return blackwell and call.extent.packed and call.needs_grad and call.dropout_p > 0

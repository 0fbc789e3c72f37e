"""One environment for a generation: its record in the matrix, and the lines of its `.in` file."""

from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from attn_qa.adopt.stack import OWN_PYTHON, Stack
from attn_qa.matrix import Generation
from attn_qa.model.kernel import GENERATIONS

# Used only for a package of which the repository names no version.
TESTED = {
    "torch": "2.11.0",
    "flash-attn": "2.8.3.post2",
    "flash-attn-3": "3.0.0",
    "flash-attn-4": "4.0.0b43",
    "nvidia-cutlass-dsl": "4.9.0",
    "quack-kernels": "0.6.5",
}
_FA4_STACK = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels")
_EXTERNALS: dict[Generation, tuple[str, list[str]]] = {
    "fa2": ("flash-attn", ["einops"]),
    "fa3": ("flash-attn-3", ["einops", "ninja"]),
}


@dataclass(frozen=True)
class Draft:
    record: dict[str, Any]
    lines: list[str]


def draft(stack: Stack, generation: Generation, *, uv_lock: bool, extras: list[str]) -> Draft:
    record: dict[str, Any] = {"generation": generation}
    if stack.python != OWN_PYTHON:
        record["python"] = stack.python
    if stack.project.installable:
        record["project"] = "editable"
    foreign = {name for name, its in GENERATIONS.items() if its != generation}
    exclude = sorted(foreign.intersection([*(item.name for item in stack.needed), *stack.locked]))
    handled = {"torch", *GENERATIONS, *(_FA4_STACK if generation == "fa4" else ())}
    lines = [*stack.index_options, *_pin(stack, "torch")]
    if generation == "fa4":
        record["groups"] = [list(_FA4_STACK)]
        lines += _fa4_pins(stack)
        if any("cutlass-dsl[cu13]" in line for line in lines) and not uv_lock:
            exclude.append("nvidia-cutlass-dsl-libs-cu12")
    elif generation in _EXTERNALS:
        name, dependencies = _EXTERNALS[generation]
        record["external"] = [_external(stack, name)]
        lines += dependencies
    lines += [str(item) for item in stack.needed if item.name not in handled]
    if all(item.name != "pytest" for item in stack.needed):
        lines.append("pytest")
    if exclude:
        record["exclude"] = exclude
    if uv_lock:
        record |= {"uv_lock": "uv.lock", **({"extras": list(extras)} if extras else {})}
    return Draft(record, list(dict.fromkeys(lines)))


def published(version: Version) -> str:
    """An image's own torch, such as 2.9.0a0+50eac81, is on no index. Its release is the nearest."""
    return version.base_version if version.local and version.is_prerelease else version.public


def _version(stack: Stack, name: str) -> str | None:
    if used := stack.version(name):
        return published(used) if name == "torch" else used.public
    return TESTED[name] if stack.allowed(name).contains(TESTED[name], prereleases=True) else None


def _pin(stack: Stack, name: str) -> list[str]:
    declared = stack.declared(name)
    own_build = any(item.url or "+" in str(item.specifier) for item in declared)
    if own_build or (version := _version(stack, name)) is None:
        return [str(item) for item in declared]
    extras = ",".join(sorted({extra for item in declared for extra in item.extras}))
    return [f"{name}[{extras}]=={version}" if extras else f"{name}=={version}"]


def _fa4_pins(stack: Stack) -> list[str]:
    """One of the three moving alone breaks the others, so the tested versions go in together or not."""
    pins = {name: _pin(stack, name) for name in _FA4_STACK}
    if all(_version(stack, name) == TESTED[name] and "@" not in pins[name][0] for name in _FA4_STACK):
        if _cuda(stack).startswith("cu13"):
            pins["nvidia-cutlass-dsl"] = [f"nvidia-cutlass-dsl[cu13]=={TESTED['nvidia-cutlass-dsl']}"]
        return [line for lines in pins.values() for line in lines]
    own = [name for name in _FA4_STACK if stack.version(name) or stack.declared(name)]
    # FA4 has only pre-releases, which a resolver takes only when a requirement names one.
    unnamed = [] if "flash-attn-4" in own else ["flash-attn-4>=4.0.0b1"]
    return [*unnamed, *(line for name in own for line in pins[name])]


def _external(stack: Stack, name: str) -> dict[str, str]:
    # An external package needs one exact version. If the project rules this one out, its first run says so.
    external = {"name": name, "version": _version(stack, name) or TESTED[name]}
    if name == "flash-attn-3":
        external["index"] = f"https://download.pytorch.org/whl/{_cuda(stack)}"
    return external


def _cuda(stack: Stack) -> str:
    """The CUDA of the torch that the lock will hold. Its default build moved to CUDA 13 with 2.11."""
    for clause in stack.allowed("torch"):
        if "+cu" in clause.version:
            return clause.version.partition("+")[2]
    return "cu130" if Version(_version(stack, "torch") or "0") >= Version("2.11") else "cu128"

"""Where torch and each FlashAttention generation are to come from: from where the project gets them."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from attn_qa.adopt.declared.project import Project
from attn_qa.adopt.declared.requirements import as_line, wheel_of
from attn_qa.adopt.proposal import FA4_STACK, PYTORCH_INDEX
from attn_qa.adopt.tree import reading
from attn_qa.envs.lock.external_pins import commit_of
from attn_qa.errors import QaError
from attn_qa.matrix import Generation

PACKAGES: dict[Generation, str] = {"fa2": "flash-attn", "fa3": "flash-attn-3", "fa4": "flash-attn-4"}
HUB_KERNEL = re.compile(r"[\w.-]+/[\w.-]*?flash-att(?:n|ention)-?(?P<number>[234])?(?:@\S+)?")
# Used only for a package of which the project names no version.
_TESTED = {"torch": "2.11.0", "flash-attn": "2.8.3.post2", "flash-attn-3": "3.0.0"}
_TESTED |= {"flash-attn-4": "4.0.0b43", "nvidia-cutlass-dsl": "4.9.0", "quack-kernels": "0.6.5"}
# Each release of these works with one torch, so the resolver must be free to choose it.
_TIED_TO_TORCH = {"torchvision", "torchaudio", "xformers", "triton", "vllm", "sglang"}
_RELEASE = re.compile(r"[@/-]v?(2\.\d+\.\d+(\.post\d+)?)(\.tar\.gz|\.zip|#|$)")


@dataclass(frozen=True)
class Supply:
    lines: list[str] = field(default_factory=list)  # For a `.in`.
    fields: dict[str, Any] = field(default_factory=dict)  # The environment's.


def torch_lines(project: Project) -> list[str]:
    own, version = project.requirement("torch") or Requirement("torch"), project.version("torch")
    series = re.search(r"torch(\d+\.\d+)", " ".join(project.wheel_urls))
    has_index = "torch" in project.uv.sources or any(line.startswith("--") for line in project.declared.lines)
    tied = has_index or any(item.name in _TIED_TO_TORCH and item.specifier for item in project.declared.base)
    version = version or (f"{series[1]}.*" if series else None if tied else _tested(project, "torch"))
    if own.url or not version:
        return [as_line(own)]
    build = re.search(r"\+(cu\d+|cpu)$", version)
    index = [f"--extra-index-url {PYTORCH_INDEX}/{build[1]}"] if build and not has_index else []
    return [f"torch=={version}", *index]


def _tested(project: Project, name: str) -> str | None:
    own = project.requirement(name) or Requirement(name)
    return _TESTED[name] if not own.url and own.specifier.contains(_TESTED[name], prereleases=True) else None


def _torch(project: Project) -> tuple[Version | None, str]:
    """Its series if that is certain, and its CUDA. The default build moved to CUDA 13 with 2.11."""
    text = " ".join([*torch_lines(project), *project.declared.lines])
    series = Version(found[1]) if (found := re.match(r"torch==(\d+\.\d+)", text)) else None
    named = re.search(r"(?:\+|/whl/)(cu\d+)", text)
    return series, named[1] if named else "cu130" if series and series >= Version("2.11") else "cu128"


def hub_generation(kernel: str) -> str:
    match = HUB_KERNEL.fullmatch(kernel)
    return f"fa{(match and match['number']) or 2}"


def supply(project: Project, generation: Generation) -> Supply:
    name = PACKAGES.get(generation, project.declared.name)
    for kernel in project.choices.hub_kernels:
        if hub_generation(kernel) == generation:
            return Supply([] if project.requirement("kernels") else ["kernels"], _from_hub(project, kernel))
    chosen = any(item.name == name for item in project.choices.packages)
    in_uv_lock = project.uses_uv_lock and not chosen and name in project.locked
    if generation == "fa4" and name != project.declared.name:
        return Supply([] if in_uv_lock else _fa4_lines(project), {"groups": [list(FA4_STACK)]})
    if name == project.declared.name or (in_uv_lock and "wheels" in project.locked[name]):
        return Supply()
    lines = [] if in_uv_lock else ["einops", "ninja"] if generation == "fa3" else ["einops"]
    return Supply(lines, {"external": [{"name": name, **_external(project, name)}]})


def _fa4_lines(project: Project) -> list[str]:
    """One of the three moving alone breaks the others, so the tested versions go in together or not."""
    if all((project.version(name) or _tested(project, name)) == _TESTED[name] for name in FA4_STACK):
        cu13 = "[cu13]" if _torch(project)[1].startswith("cu13") else ""
        return [f"{name}{cu13 * name.endswith('dsl')}=={_TESTED[name]}" for name in FA4_STACK]
    named = filter(None, map(project.requirement, FA4_STACK))
    lines = [as_line(each) for each in named if each.url or each.specifier]
    lines += [f"{name}=={version}" for name in FA4_STACK if (version := project.version(name))]
    # FA4 has only pre-releases, which a resolver takes only when a requirement names one.
    return lines if any("flash-attn-4" in line for line in lines) else ["flash-attn-4>=4.0.0b1", *lines]


def _external(project: Project, name: str) -> dict[str, str]:
    own = project.requirement(name)
    # A version alone says what the project's own commit builds.
    named = [own, *(item for item in project.declared.base if item.name == name and "git+" in str(item.url))]
    place = next((item.url for item in named if item and item.url), None)
    if place and (wheel := wheel_of(place)):
        return {"version": wheel.version, "wheel": place}
    release = _RELEASE.search(place or "") if name == "flash-attn" else None
    version = release[1] if release else project.version(name) or _tested(project, name)
    if not version:
        raise QaError(f"you require {own}. Name its wheel, or one version, with --package")
    if place:
        return {"version": version, "sdist": place}
    indexes = [each.index.url for each in project.uv.sources.get(name, ()) if each.index]
    index = project.declared.indexes.get(name) or next(iter(indexes), None)
    if not index and name == "flash-attn-3":
        series, cuda = _torch(project)
        if not series or series < Version("2.9"):  # It is built on the stable ABI of that release.
            raise QaError(
                f"PyTorch's wheel of {name} needs torch 2.9 or later. Name your own with --package URL, "
                "or such a torch with --package torch==VERSION"
            )
        index = f"{PYTORCH_INDEX}/{cuda}"
    return {"version": version, **({"index": index} if index else {})}


def _from_hub(project: Project, kernel: str) -> dict[str, Any]:
    repository, _, revision = kernel.partition("@")
    with reading("kernels.lock"):
        entries = json.loads(project.tree.text("kernels.lock") or "[]")
        revision = revision or next(
            (each["sha"] for each in entries if each["repo_id"] == repository), "main"
        )
    if not re.fullmatch(r"[0-9a-f]{40}", revision):
        if not project.choices.network or os.environ.get("HF_HUB_OFFLINE"):
            raise QaError(f"`{revision}` can move. Name its commit with --hub-kernel {repository}@COMMIT")
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        revision = commit_of(f"{hub}/{repository}", revision)
    return {"hub_kernel": {"repository": repository, "revision": revision}}

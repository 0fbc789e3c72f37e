"""The lines that pin torch and FA4's packages, on which everything else depends."""

import re

from packaging.version import Version

from attn_qa.adopt.project import Project
from attn_qa.adopt.requirement_files import as_line, bracketed
from attn_qa.adopt.stack import INSTALLED, TESTED, Found

FA4_STACK = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels")
PYTORCH_INDEX = "https://download.pytorch.org/whl"
# Each release of these works with one torch, so a cap on one of them chooses torch too.
_TIED_TO_TORCH = {"torchvision", "torchaudio", "xformers", "triton", "vllm", "sglang"}


def origin(found: object) -> str:
    """Of a version that was found, or else of whatever requirements there are."""
    if isinstance(found, Found):
        return f"as in {found.source}" if found.source else origin(None)
    return "as your requirements allow" if found else "by default, as you name no version"


def tested(project: Project, name: str) -> str | None:
    return TESTED[name] if project.stack.allowed(name).contains(TESTED[name], prereleases=True) else None


def torch_version(project: Project) -> Found | None:
    """None where the resolver should choose."""
    found, series = project.stack.version("torch"), _series_of_the_wheel(project)
    if series:
        return found if found and f"{found.version}.".replace("+", ".").startswith(f"{series}.") else None
    if found and found.source != INSTALLED:
        return found
    capped = any(
        item.name in _TIED_TO_TORCH and re.search("==|<|~=", str(item.specifier))
        for item in project.declared.base
    )
    if (
        capped
        or project.declared.index_of("torch")
        or any("/whl/" in line for line in project.declared.listed.lines)
    ):
        return None
    return found or (Found(Version(TESTED["torch"]), "") if tested(project, "torch") else None)


def _series_of_the_wheel(project: Project) -> str | None:
    """A FlashAttention wheel works with the one torch in its name."""
    urls = (item.url for item in map(project.stack.direct, ("flash-attn", "flash-attn-3")) if item)
    return next(iter(re.findall(r"torch(\d+\.\d+)", " ".join(map(str, urls)))), None)


def torch_is_before(project: Project, series: str) -> bool:
    """Whether the lock is bound to hold an older torch."""
    found = torch_version(project)
    if known := found.version.base_version if found else _series_of_the_wheel(project):
        return Version(known) < Version(series)
    caps = [each for each in project.stack.allowed("torch") if each.operator in ("<", "<=", "==", "~=")]
    return any(
        not cap.contains(series) and Version(cap.version.removesuffix(".*")) <= Version(series)
        for cap in caps
    )


def torch_lines(project: Project) -> list[str]:
    stack, declared, found = project.stack, project.declared, torch_version(project)
    if direct := stack.direct("torch"):
        named = [item for item in declared.base if item.name == "torch"]
        return list(map(as_line, named if direct in named else [direct]))
    if not found:
        series = [f"torch=={series}.*"] if (series := _series_of_the_wheel(project)) else []
        return [*series, *map(str, stack.requirements("torch"))] or ["torch"]
    version = found.version
    if found.source == INSTALLED:
        # An image's own torch, such as 2.9.0a0+50eac81, is on no index. Its release is the nearest.
        return [
            f"torch=={version.base_version if version.local and version.is_prerelease else version.public}"
        ]
    has_index = declared.index_of("torch") or any(line.startswith("--") for line in declared.listed.lines)
    from_pytorch = re.fullmatch(r"cu\d+|cpu", version.local or "") and not has_index
    return [
        f"torch=={version}",
        *([f"--extra-index-url {PYTORCH_INDEX}/{version.local}"] if from_pytorch else []),
    ]


def cuda(project: Project) -> str:
    """The CUDA of the torch that the lock will hold. Its default build moved to CUDA 13 with 2.11."""
    places = [*torch_lines(project), *project.declared.listed.lines, project.declared.index_of("torch") or ""]
    if named := re.search(r"(?:\+|/whl/)(cu\d+)", " ".join(places)):
        return named[1]
    found = torch_version(project)
    return "cu130" if found and found.version >= Version("2.11") else "cu128"


def fa4_lines(project: Project) -> list[str]:
    """One of the three moving alone breaks the others, so the tested versions go in together or not."""
    if all(_is_as_tested(project, name) for name in FA4_STACK):
        extras = {name: _extras(project, name) for name in FA4_STACK}
        if cuda(project).startswith("cu13"):
            extras["nvidia-cutlass-dsl"].add("cu13")
        return [f"{name}{bracketed(extras[name])}=={TESTED[name]}" for name in FA4_STACK]
    own = {name: line for name in FA4_STACK if (line := _own_line(project, name))}
    # FA4 has only pre-releases, which a resolver takes only when a requirement names one.
    return list(({"flash-attn-4": "flash-attn-4>=4.0.0b1"} | own).values())


def _is_as_tested(project: Project, name: str) -> bool:
    found = project.stack.version(name)
    return (
        not project.stack.direct(name)
        and (str(found.version) if found else tested(project, name)) == TESTED[name]
    )


def _extras(project: Project, name: str) -> set[str]:
    named = [*project.stack.requirements(name), *(item for item, _ in project.stack.in_recipes(name))]
    return {extra for item in named for extra in item.extras}


def _own_line(project: Project, name: str) -> str | None:
    stack = project.stack
    if direct := stack.direct(name):
        return as_line(direct)
    if found := stack.version(name):
        return f"{name}{bracketed(_extras(project, name))}=={found.version.public}"
    return next(map(str, stack.requirements(name)), None)

"""Where each FlashAttention generation is to come from: from where the project gets it, or not at all."""

import contextlib
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from attn_qa.adopt import pins
from attn_qa.adopt.modules import hub_generation
from attn_qa.adopt.notes import listed
from attn_qa.adopt.project import Project
from attn_qa.adopt.requirement_files import wheel_of
from attn_qa.adopt.tree import reading
from attn_qa.errors import QaError
from attn_qa.matrix import Generation

PACKAGES: dict[Generation, str] = {"fa2": "flash-attn", "fa3": "flash-attn-3", "fa4": "flash-attn-4"}
_DEPENDENCIES: dict[Generation, list[str]] = {"fa2": ["einops"], "fa3": ["einops", "ninja"]}
_LAST_OF_EACH_FA2_SERIES = ("2.3.6", "2.4.3.post1", "2.5.9.post1", "2.6.3", "2.7.4.post1", "2.8.3")
_OLDEST_TORCH_OF_FA3 = "2.9"  # Its wheel is built on the stable ABI of that release.
_COMMIT = re.compile(r"[0-9a-f]{40}")
_RELEASE = re.compile(r"[@/-]v?(2\.\d+\.\d+(\.post\d+)?)(\.tar\.gz|\.zip|#|$)")


class Unavailable(QaError):
    """Installing this generation would take a guess. The message names the flag that settles it."""


@dataclass(frozen=True)
class Supply:
    reason: str
    lines: list[str] = field(default_factory=list)  # For a `.in`.
    external: dict[str, str] | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # Others of the environment's.
    prebuilt: bool = True


def supply(project: Project, generation: Generation) -> Supply:
    name, stack = PACKAGES[generation], project.stack
    if project.declared.name == name:
        return Supply("it is the project itself")
    if from_hub := _from_hub(project, generation):
        return from_hub
    chosen = any(item.name == name for item in project.choices.packages)
    locked = stack.locked.get(name, []) if project.uses_uv_lock and not chosen else []
    fields = {"groups": [list(pins.FA4_STACK)]} if generation == "fa4" else {}
    if locked and (generation == "fa4" or all("wheels" in each for each in locked)):
        return Supply(f"{locked[0].get('version', name)}, as in uv.lock", fields=fields)
    if generation != "fa4":
        return _external(project, generation)
    lines = pins.fa4_lines(project)
    return Supply(
        f"{lines[0]}, {pins.origin(stack.version(name) or stack.requirements(name))}", lines, fields=fields
    )


def _external(project: Project, generation: Generation) -> Supply:
    name, stack, lines = PACKAGES[generation], project.stack, _DEPENDENCIES[generation]
    found, direct = stack.version(name), stack.direct(name)
    place = direct and direct.url
    if place and (wheel := wheel_of(place)):
        return Supply(
            f"your wheel {place}", lines, {"name": name, "version": str(wheel.version), "wheel": place}
        )
    if direct and place:
        release = _RELEASE.search(place) if generation == "fa2" else None
        if not (version := release[1] if release else found and str(found.version)):
            raise Unavailable(
                f"you build {name} from {place}, and only building it would tell its version. "
                f"Give that with --package {name}==VERSION"
            )
        external = {"name": name, "version": version, "sdist": str(stack.at_locked_commit(direct).url)}
        return Supply(f"{version}, built from {place}", lines, external, prebuilt=False)
    version = found.version.public if found else pins.tested(project, name) or _within_range(project, name)
    external = {"name": name, "version": version}
    in_recipes = (each.indexes[name] for each in stack.installs if name in each.indexes)
    if index := project.declared.index_of(name) or next(in_recipes, None):
        external["index"] = index
    elif generation == "fa3":
        if pins.torch_is_before(project, _OLDEST_TORCH_OF_FA3):
            raise Unavailable(
                f"PyTorch's wheel of {name} needs torch {_OLDEST_TORCH_OF_FA3}, and yours is older. "
                "Name your own wheel with --package URL, or a newer torch with --package torch==VERSION"
            )
        external["index"] = f"{pins.PYTORCH_INDEX}/{pins.cuda(project)}"
    how = f"from {external['index']}" if "index" in external else "compiled once on each runner"
    reason = f"{version}, {pins.origin(found or stack.allowed(name))}; {how}. --package URL names a wheel"
    return Supply(reason, lines, external, prebuilt="index" in external)


def _within_range(project: Project, name: str) -> str:
    """An external package needs one exact version. The newest that is known to exist and to fit."""
    allowed = project.stack.allowed(name)
    ends = [each.version for each in allowed if each.operator in ("<=", ">=", "~=")]
    if fitting := list(
        filter(allowed.contains, [*ends, *(_LAST_OF_EACH_FA2_SERIES if name == "flash-attn" else ())])
    ):
        return max(fitting, key=Version)
    raise Unavailable(f"you require {name}{allowed}. Choose one version with --package {name}==VERSION")


def _from_hub(project: Project, generation: Generation) -> Supply | None:
    in_code = project.sources.hub_kernels
    chosen = dict(each.partition("@")[::2] for each in project.choices.hub_kernels)
    repositories = [name for name in chosen if hub_generation(name) == generation]
    if not repositories and not project.stack.requirements(PACKAGES[generation]):
        repositories = [name for name in in_code if hub_generation(name) == generation]
    if not repositories:
        return None
    if len(repositories) > 1:
        raise Unavailable(
            f"your code loads it from the Hub, as {listed(repositories)}. Name the one that your GPU gets, "
            "with --hub-kernel REPOSITORY[@COMMIT]"
        )
    (repository,) = repositories
    with reading("kernels.lock"):
        locked = {
            each["repo_id"]: each["sha"] for each in json.loads(project.tree.text("kernels.lock") or "[]")
        }
    revision = chosen.get(repository) or in_code.get(repository) or locked.get(repository, "main")
    commit = revision if _COMMIT.fullmatch(revision) else _commit_on_hub(project, repository, revision)
    lines = [] if project.stack.requirements("kernels") else ["kernels"]
    fields = {"hub_kernel": {"repository": repository, "revision": commit}}
    return Supply(f"{repository} at {commit[:12]}, from the Hub", lines, fields=fields)


def _commit_on_hub(project: Project, repository: str, revision: str) -> str:
    url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co')}/{repository}"
    if project.choices.network and not os.environ.get("HF_HUB_OFFLINE"):
        command = ["git", "ls-remote", "--", url, revision, f"{revision}^{{}}"]
        variables = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=30, env=variables, check=False
            )
            if commits := _COMMIT.findall(done.stdout):
                return str(commits[-1])
    raise Unavailable(
        f"your code loads {repository} from the Hub at `{revision}`, which can move. Name its commit with "
        f"--hub-kernel {repository}@COMMIT (`git ls-remote {url} {revision}` prints it)"
    )

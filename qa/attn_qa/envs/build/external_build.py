"""Building an external package from its sdist, against the venv's own torch."""

import os
import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from attn_qa.envs.audit.installed import by_name
from attn_qa.envs.build.buildtools import SDIST_BUILD_REQUIRES, build_tools, own_build_folder
from attn_qa.envs.build.spec import Spec
from attn_qa.envs.lock import external_pins
from attn_qa.envs.lock.lockfile import Lock
from attn_qa.envs.uv_settings import LEAVES_OUT
from attn_qa.envs.wheelhouse import manifest
from attn_qa.envs.wheelhouse.manifest import Wheel
from attn_qa.matrix import External
from attn_qa.process import say

ARCHITECTURES = "FLASH_ATTN_CUDA_ARCHS"
# These change how fast a build goes, and not what it makes.
PACE = ("MAX_JOBS", "NVCC_THREADS")
# FA2's setup.py has no switch for its features: they go by macros, as in NVCC_APPEND_FLAGS.
DEFINES = re.compile(r"-D\s*(\w+)")


def build(spec: Spec, external: External, folder: Path) -> Wheel:
    """Into an empty folder. The wheel's manifest is not yet written."""
    installer = spec.installer
    # Unless forced, FA2's setup.py fetches a ready-made wheel, which nobody locked.
    variables = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
    if spec.capability:
        variables[ARCHITECTURES] = f"{spec.capability[0]}0"
    variables |= build_variables(external, spec.lock)
    # FA2 refuses a missing feature in host code. With a macro that only nvcc sees, it ignores the feature.
    if macros := [f"-D{macro}" for flags in variables.values() for macro in _macros(flags)]:
        variables["CPPFLAGS"] = " ".join([(os.environ | variables).get("CPPFLAGS", ""), *macros])
    torch = by_name(spec.site_packages).get("torch")
    say(f"Building {external.name} {external.version} from source, once. FlashAttention 2 can take hours.")
    with build_tools(spec, map(Requirement, SDIST_BUILD_REQUIRES)) as tools, installer.scratch() as scratch:
        installer.pip(
            *("wheel", "--verbose", "--no-deps", "--no-build-isolation", "--no-binary=:all:"),
            *(f"--wheel-dir={folder}", *installer.pip_sources),
            external_pins.pip_argument(spec.lock, external, scratch),
            title=f"Building {external.name} {external.version}",
            python=spec.python,
            variables=tools | variables | own_build_folder(scratch),
        )
    (path,) = folder.glob("*.whl")
    lacks = left_out(variables)
    described = manifest.describe(
        path,
        origin=origin(spec.lock, external),
        torch=f"=={Version(torch.version).public}" if torch else "",
        cut_down=bool(lacks),
        architectures=architectures(variables),
        lacks=lacks,
    )
    return Wheel(path, described)


def origin(lock: Lock, external: External) -> str:
    """What a build's manifest says of its sources. It changes when they do."""
    source = external_pins.public(external_pins.pinned_sdist(lock, external) or "its published sdist")
    hashes = [each for each in external_pins.digests(lock, external) if each.startswith("sha256:")]
    return f"built from {source}" + (f" ({hashes[0]})" if hashes and external.sdist else "")


def is_origin(text: str) -> bool:
    """Whether `origin` wrote it, and no operator, whose words may be `built from our fork`."""
    return bool(re.fullmatch(r"built from (its published sdist|\S*[/.]\S*( \(sha256:\w+\))?)", text))


def architectures(variables: dict[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", variables.get(ARCHITECTURES, ""))))


def left_out(variables: dict[str, str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(feature for each in variables.items() for feature in _left_out(*each)))


def build_variables(external: External, lock: Lock) -> dict[str, str]:
    """The caller's own switches reach the build too, so they must count in its cache key and manifest."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == ARCHITECTURES or LEAVES_OUT.fullmatch(name) or _left_out(name, value)
    }
    declared = lock.uv_settings.build_variables(external.name)
    return {} if external.index or external.wheel else declared | inherited | external.build_variables


def _left_out(name: str, value: str) -> list[str]:
    """The features that one variable takes out of a build, as a switch or through compiler flags."""
    switches = [name] if value.upper() in ("TRUE", "1") else _macros(value)
    return [found[1].lower() for found in map(LEAVES_OUT.fullmatch, switches) if found]


def _macros(flags: str) -> list[str]:
    return list(filter(LEAVES_OUT.fullmatch, DEFINES.findall(flags)))

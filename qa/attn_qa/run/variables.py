"""The variables that a suite's tests see."""

import fnmatch
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from attn_qa.matrix import Matrix

_ALLOWED = [
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "XDG_*"),
    *("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "TRITON_*_PATH"),
    *("LANG", "LANGUAGE", "LC_*", "TZ", "TERM", "COLUMNS", "NO_COLOR", "FORCE_COLOR", "CI"),
    *("CUDA_*", "NVIDIA_*", "NCCL_*", "GLOO_*", "OMP_NUM_THREADS"),
    *("*_PROXY", "*_proxy", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    # By these, GitHub's, Jenkins's and Azure's runners find the processes of a cancelled job.
    *("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "JENKINS_SERVER_COOKIE", "VSTS_PROCESS_LOOKUP_ID"),
]
# These choose kernels or tests. The matrix can pass one on, but only by its full name.
_NEVER_BY_PREFIX = ("PYTHON", "PYTEST_", "ATTN_", "NVTE_", "FLASH_ATTENTION_", "CUTE_DSL_")
_FA4_COMPILER = ("flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels")


def inherited(matrix: Matrix) -> dict[str, str]:
    patterns = [*_ALLOWED, *matrix.pass_variables]
    return {
        name: value
        for name, value in os.environ.items()
        if name in matrix.pass_variables or _matches(name, patterns)
    }


def is_always_passed(name: str) -> bool:
    return _matches(name, _ALLOWED)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not name.startswith(_NEVER_BY_PREFIX) and any(fnmatch.fnmatchcase(name, each) for each in patterns)


def existing(python: Path) -> dict[str, str]:
    """The machine's own Python keeps its user site, and what its activation has set."""
    path = os.environ.get("PATH", os.defpath)
    if shutil.which(python.name) != str(python):
        path = os.pathsep.join([str(python.parent), path])
    activation = {name: os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ}
    return {**activation, "PATH": path, "PYTHONUNBUFFERED": "1"}


def activated(venv: Path) -> dict[str, str]:
    return {
        "VIRTUAL_ENV": str(venv),
        "PATH": os.pathsep.join([str(venv / "bin"), os.environ.get("PATH", os.defpath)]),
        "PYTHONNOUSERSITE": "1",
        "PYTHONUNBUFFERED": "1",  # Output must not be lost in a crash.
    }


def fa4_kernel_cache(home: Path, versions: Mapping[str, str]) -> dict[str, str]:
    """FA4 leaves quack out of its own cache key, so an upgrade would go on running the old kernels."""
    key = "_".join(versions.get(package, "absent") for package in _FA4_COMPILER)
    return {
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(home / "fa4-kernels" / key),
    }

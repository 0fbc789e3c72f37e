"""Whether the NVIDIA driver is new enough for the CUDA in a suite's locks, before any download."""

import contextlib
import glob
import os
import re
import subprocess
from collections.abc import Iterator, Mapping

from attn_qa import envs
from attn_qa.envs.settings import torch_from_image
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix, Suite

# By CUDA's major version. Any of its minor versions runs on that driver.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}


def too_old(matrix: Matrix, suite: Suite, driver: str | None) -> str | None:
    """What the suite needs, if `driver` is not that."""
    if not driver or torch_from_image():  # The image's torch has a CUDA of its own.
        return None
    for name in suite.environment:
        with contextlib.suppress(QaError):  # Building the environment will say what is wrong with its lock.
            cuda = _cuda(envs.pinned_versions(matrix, name))
            needed = _OLDEST_DRIVER.get(cuda, 0)
            if _major(driver) < needed and needed > max(_libraries(matrix, suite, name), default=0):
                return (
                    f"driver {needed} or newer for CUDA {cuda} in the lock of {name}, and this is "
                    f"{driver}. Upgrade it, lock a torch for an older CUDA, or put "
                    f"NVIDIA's cuda-compat-{cuda} package on LD_LIBRARY_PATH"
                )
    return None


def _major(version: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", version)) else 0


def _cuda(pins: Mapping[str, str]) -> int:
    if built_for := re.search(r"\+cu(\d\d)", pins.get("torch", "")):
        return int(built_for[1])
    runtimes = (version for name, version in pins.items() if name.startswith("nvidia-cuda-runtime"))
    return max(map(_major, runtimes), default=0)


def _libraries(matrix: Matrix, suite: Suite, environment: str) -> Iterator[int]:
    """The versions of libcuda that the tests could load. A compatibility package brings a newer one."""
    variables = os.environ | matrix.environments[environment].variables | suite.variables
    folders = variables.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    with contextlib.suppress(OSError):
        cache = subprocess.run(
            ["/sbin/ldconfig", "-p"], capture_output=True, text=True, errors="replace"
        ).stdout
        folders += re.findall(r"=> (.*)/libcuda\.so", cache)
    for folder in filter(None, folders):
        for file in glob.glob(f"{glob.escape(folder)}/libcuda.so*"):
            yield _major(os.path.realpath(file).rpartition(".so.")[2])

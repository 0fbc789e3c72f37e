"""Which of a run's variables may shape its tests, and which of their values a report can hold.

A secret can have any name. So a value is shown only if it is a switch, a kernel library's setting, or a word
that the project's own code has anyway.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from attn_qa import masking
from attn_qa.run.variables import is_always_passed

_OF_A_LIBRARY = re.compile(
    r"(ATTN|CUBLAS|CUDNN|CUTE_DSL|FLASHINFER|FLASH_ATTENTION|NVTE|PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR"
    r"|TRITON)_\w+|PYTEST_(ADDOPTS|PLUGINS|DISABLE_PLUGIN_AUTOLOAD)|PYTHON(PATH|SAFEPATH|HASHSEED|WARNINGS)"
    r"|(HF_\w+|TRANSFORMERS)_OFFLINE|HF_HOME"
)
# A shell, a CI runner, an image or a launcher sets these anew for each job.
_OF_THE_JOB = re.compile(
    r"(ATTN_QA|GITHUB|RUNNER|ACTIONS|CONDA|SLURM|MASTER)_\w+|\w+_(VERSION|BUILD_NUMBER|VISIBLE_DEVICES)"
    r"|(LOCAL_)?RANK|\w*WORLD_SIZE"
    r"|VIRTUAL_ENV|(OLD)?PWD|SHLVL|HOSTNAME"
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{2,}")  # Any code holds shorter words by chance.
_SWITCH = re.compile(r"(?i)-?\d{0,3}|true|false|yes|no|on|off")


def of_the_tests(
    variables: Mapping[str, str], sources: Iterable[Path], repository: Path
) -> tuple[dict[str, str], list[str]]:
    """Those with their values, and the names of the others. `sources` are the project's files that ran."""
    texts = [path.read_text(errors="replace") for path in sources]
    quoted = {word for text in texts for word in re.findall(r"""(?<=["'])[\w.:+-]+(?=["'])""", text)}
    named = quoted | {name for text in texts for name in re.findall(r"\$\{?(\w+)", text)}
    shown, withheld = {}, []
    for name, value in sorted(variables.items()):
        of_a_library = _OF_A_LIBRARY.fullmatch(name)
        if not _NAME.fullmatch(name) or _OF_THE_JOB.fullmatch(name):
            continue
        if name.startswith(("CUDA_", "NCCL_")) and _SWITCH.fullmatch(value):
            shown[name] = value
        if is_always_passed(name) or not (of_a_library or name in named):
            continue
        places = _in_the_repository(value, repository)
        is_setting = of_a_library and ("/" not in value or name == "PYTEST_ADDOPTS")
        is_public = is_setting or value in quoted or _SWITCH.fullmatch(value)
        if masking.mask(value) == value and (places or is_public):
            shown[name] = places or value
        else:
            withheld.append(name)
    return shown, withheld


def _in_the_repository(value: str, repository: Path) -> str | None:
    """The same places from the working folder, if it lists only places in the repository."""
    paths = [Path(part).resolve() for part in value.split(os.pathsep) if part]
    if paths and all(os.path.exists(path) and path.is_relative_to(repository) for path in paths):
        return os.pathsep.join(map(os.path.relpath, paths))
    return None

"""Which of a run's variables may shape its tests, and which of their values a report can hold.

A secret can have any name. So a value is shown only if it is a switch, a kernel library's setting, or a word
that the project's own code has anyway.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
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
_SHORT_WORD = re.compile(r"[a-z]{,7}")  # It names a backend, say, and other texts hold it by chance.
# A long run of letters and digits, or the password of user:password@host.
_CREDENTIAL = re.compile(r"(?ai)(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16,}|(?<=\w:)[^\s:/@]+(?=@\w)")


def hide_credentials(variables: Mapping[str, str]) -> None:
    """From now on, mask what looks like one in any variable, since a command's words may hold its value."""
    values = (value for name, value in variables.items() if not _OF_THE_JOB.fullmatch(name))
    masking.learn(each for value in values if not _is_a_place(value) for each in _CREDENTIAL.findall(value))


def hide_withheld(values: Iterable[str], known: Iterable[str]) -> None:
    """A test may quote one in its id, a skip or a failure. What the `known` texts show anyway is left."""
    text = "\n".join(known)
    unknown = (value for value in values if value not in text and not _is_a_place(value))
    masking.learn(value for value in unknown if not _SHORT_WORD.fullmatch(value))


def without_credentials(url: str) -> str:
    """A private index may take its token as a folder, or as a parameter of any name."""
    url = re.sub(r"(?<=\?)[^#]+", masking.MASK, url)
    return re.sub(r"(?<=/)[\w-]+(?=/)", _masked_folder, url) if url.startswith("http") else url


def _masked_folder(folder: re.Match[str]) -> str:
    is_hash = re.fullmatch(r"[0-9a-f]{40,}", folder[0])
    return masking.MASK if _CREDENTIAL.search(folder[0]) and not is_hash else folder[0]


def _is_a_place(value: str) -> bool:
    return value.startswith(("/", "./", "../", "~/"))


def of_the_tests(
    variables: Mapping[str, str], texts: Sequence[str], repository: Path
) -> tuple[dict[str, str], list[str]]:
    """Those with their values, and the names of the others. `texts` are the project's files that ran."""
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

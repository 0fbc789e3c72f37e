"""Which package provides a module."""

import re
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.model.kernel import GENERATIONS

# A module's name is no proof of its package's: an index may hold a stranger's. These are known to agree.
_NAMED_ALIKE = """accelerate boto3 datasets einops expecttest hypothesis jax matplotlib ninja numpy omegaconf
    packaging pandas parameterized peft psutil pyarrow pydantic pytest regex requests rich safetensors scipy
    sentencepiece setuptools tabulate tiktoken tokenizers torch torchaudio torchvision tqdm transformers
    wandb"""
WELL_KNOWN = {name: name for name in _NAMED_ALIKE.split()} | {
    "PIL": "pillow",
    "huggingface_hub": "huggingface-hub",
    "ring_flash_attn": "ring-flash-attn",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_BROUGHT = "_pytest filelock fsspec functorch jinja2 networkx sympy triton typing_extensions"
WITH_TORCH_OR_PYTEST = frozenset(_BROUGHT.split())
_PLUGINS = {"-n|--numprocesses": "pytest-xdist", "--cov": "pytest-cov", "--timeout": "pytest-timeout"}


def provides(requirements: Iterable[Requirement], module: str) -> bool:
    """A guess, and so used only to choose among what the project declares itself."""
    name, names = canonicalize_name(WELL_KNOWN.get(module, module)), {item.name for item in requirements}
    if module in WELL_KNOWN or module in GENERATIONS:
        return name in names
    return any(f"-{name}-" in f"-{each}-" or each in (f"py{name}", f"{name}python") for each in names)


def plugins(options: Iterable[str]) -> list[str]:
    """Those without which pytest refuses these options."""
    return [name for option in options for flags, name in _PLUGINS.items() if re.match(flags, option)]

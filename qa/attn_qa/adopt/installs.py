"""What a project's recipes install."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from attn_qa.adopt.recipes import Recipe
from attn_qa.adopt.requirement_files import named_requirement
from attn_qa.adopt.shell import Command

ALL_EXTRAS = "*"
_INSTALLER = re.compile(r"\b(pip[\d.]* install|uv (sync|run)|(poetry|pdm) install)\b")
_FLASH_ATTENTION = re.compile(r"https://\S+/flash-attention(\.git)?/?", re.IGNORECASE)
_EXTRA = {"--extra", "--extras", "-E"}
_INDEX = {"--index-url", "-i", "--extra-index-url"}
_TAKING_A_VALUE = {*_EXTRA, *_INDEX, "--group", "-r", "--requirement", "-c", "-f", "--find-links", "--python"}


@dataclass
class Installs:
    recipe: Recipe
    requirements: list[Requirement] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    all_members: bool = False
    files: list[str] = field(default_factory=list)
    indexes: dict[str, str] = field(default_factory=dict)  # By package.


def read_installs(recipe: Recipe) -> Installs:
    found = Installs(recipe, list(_built_from_a_clone(recipe.commands)))
    for command in recipe.commands:
        text = " ".join(command.words)
        if not (installer := _INSTALLER.search(text)):
            continue
        options = list(_options(command.words[len(text[: installer.end()].split()) :]))
        for flag, value in options:
            if flag in _EXTRA:
                found.extras += map(canonicalize_name, value.split())
            elif flag == "--all-extras":
                found.extras.append(ALL_EXTRAS)
            elif flag == "--all-packages":
                found.all_members = True
            elif flag == "--group":
                found.groups.append(canonicalize_name(value))
            elif flag in ("-r", "--requirement"):
                found.files.append(value)
            elif own := re.fullmatch(r"\./?\[(.*)\]", value):
                found.extras += (canonicalize_name(extra.strip()) for extra in own[1].split(","))
            elif (
                not flag and "pip" in installer[0] and "$" not in value and (item := named_requirement(value))
            ):
                found.requirements.append(item)
                found.indexes.update((item.name, url) for each, url in options if each in _INDEX)
    return found


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A plain argument has an empty flag."""
    waiting = iter(words)
    for word in waiting:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        yield flag, next(waiting, "") if flag in _TAKING_A_VALUE and not equals else value


def _built_from_a_clone(commands: Sequence[Command]) -> Iterator[Requirement]:
    """FA3 has no sdist, so recipes clone FlashAttention, check a commit out and build its hopper folder."""
    url = revision = None
    for command in commands:
        words = command.words
        if words[:2] == ("git", "clone"):
            url = next(filter(_FLASH_ATTENTION.fullmatch, words), None)
            revision = next(
                (words[at + 1] for at, word in enumerate(words[:-1]) if word in ("-b", "--branch")), None
            )
        elif words[:2] == ("git", "checkout"):
            revision = words[-1]
        elif url and revision and "$" not in revision and "install" in words:
            if "hopper" in f"{command.folder} {words}":
                yield Requirement(f"flash-attn-3 @ git+{url}@{revision}#subdirectory=hopper")
            elif (
                "flash-attention" in command.folder
                and "/csrc" not in command.folder
                and words[-1] in (".", "install")
            ):
                yield Requirement(f"flash-attn @ git+{url}@{revision}")

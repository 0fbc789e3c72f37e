"""Poetry's tables of dependencies, as requirements that any installer reads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from attn_qa.envs.lock.inputs import with_dot


def requirements(table: Mapping[str, Any]) -> Iterator[tuple[Requirement, Mapping[str, Any]]]:
    """Each with its own entry."""
    for name, entries in table.items():
        for entry in (entries if isinstance(entries, list) else [entries]) if name != "python" else ():
            entry = {"version": entry} if isinstance(entry, str) else entry
            requirement = Requirement(canonicalize_name(name))
            requirement.extras, requirement.url = set(entry.get("extras", ())), place(entry)
            if not requirement.url:
                requirement.specifier = specifier(entry.get("version", "*"))
            markers = [
                f"python_version {each.operator} '{each.version}'"
                for each in specifier(entry.get("python", "*"))
            ]
            markers += [f"({entry['markers']})"] if "markers" in entry else []
            markers += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
            requirement.marker = Marker(" and ".join(markers)) if markers else None
            yield requirement, entry


def place(entry: Mapping[str, Any]) -> str | None:
    subdirectory = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
    if "git" in entry:
        revision = next((f"@{entry[key]}" for key in ("rev", "tag", "branch") if key in entry), "")
        repository = re.sub(r"^(\w+@[^/:]+):", r"ssh://\1/", entry["git"])
        return f"git+{repository}{revision}{subdirectory}"
    if "url" in entry:
        return f"{entry['url']}{subdirectory}"
    return with_dot(entry["path"]) if "path" in entry else None


def specifier(text: str) -> SpecifierSet:
    text = text.rpartition("|")[2]  # No requirement can say "or". The last alternative is the newest.
    return SpecifierSet(
        ",".join(_clause(*found) for found in re.findall(r"([\^~<>=!]*)\s*(\d[\w.*+-]*)", text))
    )


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = [int(part) for part in re.findall(r"(?:^|(?<=\.))\d+", version)]
    # ^ keeps the first number that is not zero, and ~ the minor version.
    kept = next((at for at, number in enumerate(numbers) if number), 2) if operator == "^" else 1
    kept = min(kept, len(numbers) - 1)
    return f">={version},<{'.'.join(map(str, [*numbers[:kept], numbers[kept] + 1]))}"

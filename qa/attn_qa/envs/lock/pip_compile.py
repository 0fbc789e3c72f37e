"""One resolution, by `uv pip compile`."""

import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import read_text, write_toml
from attn_qa.envs.installer import Installer
from attn_qa.envs.lock import sources
from attn_qa.envs.lock.inputs import Inputs
from attn_qa.envs.lock.lockfile import Lock, Pin, parse_lock
from attn_qa.envs.pyproject import read_toml


def resolve(
    installer: Installer,
    inputs: Inputs,
    *options: str,
    title: str,
    prefer: Iterable[Pin] = (),
    exclude: Collection[str] = (),
    overrides: Collection[str] = (),
    commits: Mapping[str, str] | None = None,
) -> Lock:
    """Pin `inputs` with hashes, keeping the versions in `prefer` wherever they still fit.

    `commits` gives the URL to use in place of one that names a branch or tag.
    """
    settings, preferred = inputs.uv_settings, "".join(pin.render() for pin in prefer)
    # The project's overrides would win over what the environment itself asks for, but not over constraints.
    overridden = [item for item in inputs.requirements if item.name in settings.waived and item.specifier]
    lists: dict[str, Collection[object]] = {
        "": [*inputs.requirements, *inputs.unnamed, *sources.editable_lines(settings, inputs.requirements)],
        "--constraints=": [
            *(*inputs.constraints, *settings.constraints, *sources.place_constraints(settings)),
            *(
                f"{item.name}{item.specifier}{f' ; {item.marker}' if item.marker else ''}"
                for item in overridden
            ),
        ],
        "--excludes=": [*exclude, *sorted(settings.excludes)],
        "--overrides=": [*overrides, *settings.overrides],
    }
    needed = [(str(canonicalize_name(item.name)), str(item.marker or "")) for item in inputs.requirements]
    while True:  # Again, if an indirect dependency turns out to have an index of its own.
        for source in (source for name, _ in needed for source in settings.sources.get(name, ())):
            if source.problem:
                raise BrokenEnvironment(f"{source.problem}.")
        with installer.scratch() as scratch:
            arguments = _write_inputs(scratch, lists, commits or {})
            if not installer.wheelhouse and (project := sources.index_project(settings, needed)):
                write_toml(scratch / "pyproject.toml", project)
                arguments.append(str(scratch / "pyproject.toml"))
            files.write(scratch / "lock.txt", preferred, files.OWN)
            _compile(installer, scratch / "lock.txt", "--generate-hashes", *arguments, *options, title=title)
            lock = _with_local_names(installer, read_text(scratch / "lock.txt"), scratch, title)
        unseen = settings.sources.keys() - {name for name, _ in needed}
        if not (
            found := [(pin.name, pin.marker or "") for pin in lock.pins if pin.name in unseen and pin.version]
        ):
            return lock
        needed += found


def _write_inputs(
    folder: Path, lists: Mapping[str, Collection[object]], commits: Mapping[str, str]
) -> list[str]:
    arguments = []
    for option, lines in lists.items():
        if lines or not option:
            file = folder / f"{option.strip('-=') or 'requirements'}.in"
            texts = (" ".join(commits.get(word, word) for word in str(line).split(" ")) for line in lines)
            files.write(file, "".join(f"{text}\n" for text in texts), files.OWN)
            arguments.append(f"{option}{file}")
    return arguments


def _compile(installer: Installer, output: Path, *arguments: str, title: str) -> None:
    settings = dict(installer.uv_settings.resolving)
    if installer.wheelhouse:  # Its files have no dates.
        settings = {key: value for key, value in settings.items() if not key.startswith("exclude-newer")}
    installer.uv(
        *("pip", "compile", "--quiet", f"--python={sys.executable}", *arguments),
        *(*installer.sources, f"--output-file={output}"),
        title=title,
        settings=settings,
    )


def _with_local_names(installer: Installer, text: str, scratch: Path, title: str) -> Lock:
    """uv writes a local package as its path alone. Its other format, pylock.toml, holds the name."""
    lock, header = parse_lock(text, "uv's output", installer.root), ""
    for number, pin in enumerate(pin for pin in lock.pins if pin.name == pin.place):
        source, output = scratch / "local.in", scratch / f"pylock.local{number}.toml"
        files.write(source, pin.place, files.OWN)
        _compile(installer, output, "--no-deps", str(source), title=title)
        header += f"# local: {read_toml(output)['packages'][0]['name']} {pin.place}\n"
    return parse_lock(header + text, "uv's output", installer.root) if header else lock

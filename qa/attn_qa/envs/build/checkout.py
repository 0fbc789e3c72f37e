"""Which files of the checkout a build may have read, so that a warm venv gives what a new one would."""

import itertools
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from attn_qa.envs.audit.integrity import LARGE_FILE
from attn_qa.envs.files import file_hash, text_hash
from attn_qa.envs.pyproject import read_toml

BUILD_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", "hatch.toml", "hatch_build.py", "pdm_build.py"),
    *("CMakeLists.txt", "meson.build", "meson.options", "Makefile", "Cargo.toml", "Cargo.lock"),
)
COMPILED = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".ptx", ".s", ".S", ".f90", ".pyx", ".pxd", ".pxi", ".rs"),
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp", ".cmake", ".mk", ".proto"),
)
BACKENDS = ("setuptools", "hatch", "scikit-build", "meson-python", "maturin", "pdm", "poetry", "flit")
NOT_SOURCES = ("__pycache__", ".egg-info", "node_modules")
TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
PROSE = re.compile(r".*\.(md|rst)|(README|LICEN[CS]E|NOTICE).*")


class Checkout:
    """One look at the files. `outputs` are folders that attn-qa itself writes."""

    def __init__(self, root: Path, outputs: Iterable[Path | None]) -> None:
        self._root, self._outputs = root, {str(path) for path in outputs if path}
        self._listings: dict[Path, tuple[set[str], set[str]]] = {}
        self._digests: dict[str, object] = {}

    def of_wheel(self, folder: Path) -> str:
        """All of the package's folder, and all that its repository tracks but for the tests."""
        inside, _ = self._listing(folder)
        files, tracked = self._listing(self._repository(folder))
        outside = {path for path in tracked or files if not TEST_FILE.fullmatch(os.path.basename(path))}
        return self._digest(inside | outside | self._build_inputs(folder))

    def of_editable(self, folder: Path, python: str) -> str:
        """The extensions count too: an editable build leaves them in the checkout, which CI cleans."""
        own = f".cpython-{python.replace('.', '')}"
        inside, _ = self._listing(folder)
        built = {path for path in inside if path.endswith(".so") and (own in path or ".cpython-" not in path)}
        return self._digest(built | self._build_inputs(folder))

    def of_sdist(self, folder: Path) -> str:
        """Without what its build generates, where git can tell: that would cost a second build of hours."""
        inside, tracked = self._listing(folder)
        files = self._build_inputs(folder) | inside
        return self._digest(files & self._listing(self._repository(folder))[1] if tracked else files)

    def _build_inputs(self, folder: Path) -> set[str]:
        """Build files, compiled sources with the generators beside them, and what the build files name."""
        repository = self._repository(folder)
        files = self._listing(repository)[0] | self._listing(folder)[0]
        native = {os.path.dirname(path) for path in files if path.endswith(COMPILED)}
        native -= {os.path.dirname(path) for path in files if path.endswith("/__init__.py")}
        native -= {str(folder), str(repository)}
        text = _build_scripts(folder)
        named = set(re.findall(r"[\w.-]+", text)) - {"__init__.py"}
        named.update(
            f"{base}/{module.replace('.', '/')}{ending}"
            for module in _imported(text)
            for base in (folder, repository)
            for ending in (".py", "/__init__.py")
        )
        found = set()
        for path in files:
            parent, name = os.path.split(path)
            other = name.endswith(".so") or PROSE.fullmatch(name) or TEST_FILE.fullmatch(name)
            nearby = parent in native or name in named or path in named
            if name in BUILD_FILES or name.endswith(COMPILED) or (nearby and not other):
                found.add(path)
        return found

    def _repository(self, folder: Path) -> Path:
        """A submodule is a repository of its own. Outside git, the matrix's folder stands in."""
        fallback = self._root if folder.is_relative_to(self._root) else folder
        top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), fallback)
        # An unpacked archive may lie below an unrelated repository, such as a whole home folder.
        return top if top.is_relative_to(fallback) or self._listing(fallback)[1] else fallback

    def _listing(self, folder: Path) -> tuple[set[str], set[str]]:
        """All its files, and those that git tracks, which may be hidden or lie in a folder named build."""
        if folder not in self._listings:
            ours = tuple(f"{output}/" for output in self._outputs)
            tracked = {path for path in _tracked(folder) if not path.startswith(ours)}
            outputs = {*self._outputs, str(folder / "build"), str(folder / "dist")}
            self._listings[folder] = tracked.union(_walk(folder, outputs)), tracked
        return self._listings[folder]

    def _digest(self, paths: Collection[str]) -> str:
        for path in paths:
            if path not in self._digests:
                self._digests[path] = _content(path)
        return text_hash(ascii([(path, self._digests[path]) for path in sorted(paths)]))


def _tracked(folder: Path) -> list[str]:
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return []
    command = ["git", "-C", str(folder), "ls-files", "-z", "--recurse-submodules"]
    listed = subprocess.run(command, capture_output=True, check=False).stdout
    return [f"{folder}/{os.fsdecode(name)}" for name in listed.split(b"\0") if name]


def _build_scripts(folder: Path) -> str:
    """Their text. Of pyproject.toml only the backends' tables count, since linters name files too."""
    pyproject, *scripts = (folder / name for name in BUILD_FILES)
    tools = read_toml(pyproject).get("tool", {}) if pyproject.is_file() else {}
    tables = [repr(table) for name, table in tools.items() if name in BACKENDS]
    return "\n".join([*tables, *(path.read_text(errors="replace") for path in scripts if path.is_file())])


def _content(path: str) -> object:
    if not os.path.isfile(path):
        return os.path.realpath(path)  # Deleted, or a link to a folder.
    stat = os.stat(path)
    return stat.st_mtime_ns if stat.st_size > LARGE_FILE or not os.access(path, os.R_OK) else file_hash(path)


def _imported(script: str) -> Iterator[str]:
    for package, names in re.findall(r"^\s*(?:from ([\w.]+) )?import ([\w., ]+)", script, re.MULTILINE):
        yield package
        yield from (f"{package}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", names))
    yield from re.findall(r"^\s*from ([\w.]+) import \(", script, re.MULTILINE)


def _walk(root: Path, outputs: Collection[str]) -> Iterator[str]:
    followed = {os.path.realpath(root)}
    for folder, children, files in os.walk(root, followlinks=True):
        linked, real = os.path.islink(folder) and folder != str(root), os.path.realpath(folder)
        repeated = linked and (real in followed or Path(folder).parent.resolve().is_relative_to(real))
        built = os.path.basename(folder) in ("build", "dist") and os.path.isfile(f"{folder}/../setup.py")
        if (
            "pyvenv.cfg" in files
            or folder in outputs
            or built
            or repeated
            or (linked and not _has_code(folder))
        ):
            children.clear()
            continue
        if linked:
            followed.add(real)
        children[:] = sorted(name for name in children if name[0] != "." and not name.endswith(NOT_SOURCES))
        yield from filter(os.path.isfile, (f"{folder}/{name}" for name in files if not name.startswith(".")))


def _has_code(folder: str) -> bool:
    """A link may as well lead to a data set of millions of files."""
    names = (name for _, _, files in os.walk(folder) for name in files)
    return any(name.endswith((".py", *COMPILED)) for name in itertools.islice(names, 1000))

"""Calls to uv, and to pip for what uv cannot do: saving a wheel, and building a published sdist."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from uv import find_uv_bin

from attn_qa import process
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import write_toml
from attn_qa.envs.uv_settings import Index, UvSettings
from attn_qa.files import folders

# Settings that say how to reach packages. All others could change what is chosen, and are dropped.
TRANSPORT = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_NO_INDEX", "UV_OFFLINE"),
    *("UV_HTTP_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST", "UV_KEYRING_PROVIDER"),
    *("UV_CACHE_DIR", "UV_CONCURRENT_", "UV_LOCK_TIMEOUT", "UV_PYTHON_INSTALL_DIR", "UV_CREDENTIALS_DIR"),
    *("PIP_CERT", "PIP_CLIENT_CERT", "PIP_PROXY", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT", "PIP_RETRIES"),
)
SHAPING = ("UV_", "PIP_", "PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX")
FURTHER_INDEXES = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
MIRRORS = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")


@dataclass(frozen=True)
class Installer:
    root: Path
    home: Path
    log: Path
    wheelhouse: Path | None = None
    index_options: tuple[str, ...] = ()
    uv_settings: UvSettings = field(default_factory=UvSettings)
    own_index: bool = False
    """Whether the further indexes in the caller's variables are ignored."""

    @property
    def sources(self) -> list[str]:
        """uv's options for where packages come from."""
        if self.wheelhouse:
            return ["--offline", "--no-index", f"--find-links={self.wheelhouse}"]
        return [option for option in self.index_options if option not in self._folders]

    @property
    def pip_sources(self) -> list[str]:
        """The same places, in pip's words."""
        if self.wheelhouse:
            return ["--no-index", f"--find-links={self.wheelhouse}"]
        names = {"--default-index": "--index-url", "--index": "--extra-index-url"}
        variables = self._variables()
        options = [f"--index-url={mirror}"] if (mirror := variables.get("UV_DEFAULT_INDEX")) else []
        for variable in ("UV_INDEX", "UV_EXTRA_INDEX_URL"):
            options += [
                f"--extra-index-url={url.split('=')[-1]}" for url in variables.get(variable, "").split()
            ]
        options += [f"--find-links={link}" for link in variables.get("UV_FIND_LINKS", "").split(",") if link]
        options += ["--no-index"] if os.getenv("UV_NO_INDEX") else []
        for index in (index for index in self.uv_settings.indexes if not index.explicit):
            if index.format == "flat":
                options += [f"--find-links={index.url}", *(["--no-index"] if index.default else [])]
            else:
                options.append(f"--{'index-url' if index.default else 'extra-index-url'}={index.url}")
        for flag, equals, value in (option.partition("=") for option in self.index_options):
            options.append(f"{names.get(flag, flag)}{equals}{value}")
        return options

    def held_to(self, indexes: Sequence[Index], *, hashed: bool) -> "Installer":
        """For the packages that belong to `indexes`.

        Behind a hash the default index can stay, for an sdist's build tools: no other file would be taken.
        """
        if not indexes or self.wheelhouse:
            return self
        own = [index.model_copy(update={"explicit": False, "default": False}) for index in indexes]
        defaults = [index for index in self.uv_settings.indexes if index.default and index not in indexes]
        last = defaults if hashed else [own.pop().model_copy(update={"default": True})]
        strategy = {"index-strategy": "first-index" if len(indexes) == 1 else "unsafe-first-match"}
        settings = replace(
            self.uv_settings, indexes=(*own, *last), building={**self.uv_settings.building, **strategy}
        )
        options = tuple(each for each in self.index_options if hashed and each.startswith("--default-index"))
        return replace(self, index_options=options, uv_settings=settings, own_index=True)

    def uv(
        self,
        *arguments: str | Path,
        title: str,
        variables: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> str:
        """Run uv on a uv.toml of our own, so that it reads none of the machine's. `settings` go in too."""
        own = {"UV_LINK_MODE": "hardlink", "UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        with tempfile.NamedTemporaryFile(prefix="attn-qa-", suffix=".toml") as file:
            write_toml(Path(file.name), self._configuration() | dict(settings or {}))
            own |= {"UV_CONFIG_FILE": file.name, **(variables or {})}
            return self._run([find_uv_bin(), *arguments], title, self._variables() | own)

    def pip(
        self,
        *arguments: str | Path,
        title: str,
        python: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> str:
        """Run our own pip in `python`, which need not have one."""
        package = importlib.util.find_spec("pip")
        assert package is not None
        runner = Path(str(package.origin)).with_name("__pip-runner__.py")
        settings = self._variables() | {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INPUT": "1"}
        settings |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
        return self._run(
            [python or sys.executable, runner, *arguments], title, settings | dict(variables or {})
        )

    def evict(self, names: Iterable[str]) -> None:
        # Without --force this would wait for ever on a `uvx nox` that started us, which holds the cache.
        self.uv(
            "cache", "clean", "--force", *sorted(names), title="Clearing damaged packages from uv's cache"
        )

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """A temporary folder on the venvs' own disk."""
        return folders.scratch(self.home)

    def _run(self, command: Sequence[str | Path], title: str, variables: Mapping[str, str]) -> str:
        try:
            # Cancelled compilers are killed outright, and would leave hundreds of megabytes behind.
            with tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True) as folder:
                variables = {**variables, "TMPDIR": folder}
                return process.run(command, title=title, log=self.log, env=variables, cwd=self.root).output
        except process.CommandFailed as error:
            raise BrokenEnvironment(str(error)) from error

    def _variables(self) -> dict[str, str]:
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(TRANSPORT) or not name.startswith(SHAPING)
        }
        dropped = (*MIRRORS, *(FURTHER_INDEXES if self.own_index or self.wheelhouse else ()))
        variables = {name: value for name, value in variables.items() if name not in dropped}
        # A mirror stands in for the public index, and not for one that the project has made its default.
        replaced = self.wheelhouse or any(index.default for index in self.uv_settings.indexes)
        if not replaced and (mirror := next(filter(None, map(os.getenv, MIRRORS)), None)):
            variables["UV_DEFAULT_INDEX"] = mirror
        variables.setdefault("UV_CACHE_DIR", str(self._cache()))
        return variables

    @property
    def _folders(self) -> list[str]:
        """These go in as indexes. As links they would lose to a stranger's higher version of a package."""
        links = [option for option in self.index_options if option.startswith("--find-links=")]
        return [] if "--no-index" in self.index_options else links

    def _configuration(self) -> dict[str, object]:
        building = self.uv_settings.building
        if self.wheelhouse:
            return dict(building)
        folders = [Index(url=option.partition("=")[2], format="flat") for option in self._folders]
        indexes = [*folders, *self.uv_settings.indexes]
        if building.get("no-index"):
            return {**building, "find-links": [index.url for index in indexes if index.format == "flat"]}
        searched = [index for index in indexes if not (index.explicit or index.default)]
        # pip's options expect a later index to serve the versions that an earlier one lacks. uv's do not.
        like_pip = (self.index_options or searched) and all(index.format == "flat" for index in searched)
        return {
            "index": [index.model_dump(exclude_unset=True, exclude_none=True) for index in indexes],
            "index-strategy": "unsafe-first-match" if like_pip else "first-index",
            **building,
        }

    def _cache(self) -> Path:
        """uv's usual cache, unless hard links cannot reach from there: each venv would be a whole copy."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uv"
        nearest = [next(filter(os.path.exists, (path, *path.parents))) for path in (usual, self.home)]
        linkable = nearest[0].stat().st_dev == nearest[1].stat().st_dev and os.access(nearest[0], os.W_OK)
        return usual if linkable else self.home / "uv-cache"

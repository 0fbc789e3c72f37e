"""Calls to uv, and to pip for what uv cannot do: saving a wheel, and building a published sdist."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from attn_qa import process
from attn_qa.envs.errors import BrokenEnvironment

# Settings that say how to reach packages. All others could change what is chosen, and are dropped.
TRANSPORT = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_NO_INDEX", "UV_OFFLINE"),
    *("UV_HTTP_", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST", "UV_KEYRING_PROVIDER"),
    *("UV_CACHE_DIR", "UV_CONCURRENT_", "UV_LOCK_TIMEOUT", "UV_PYTHON_INSTALL_DIR", "UV_CREDENTIALS_DIR"),
    *("PIP_CERT", "PIP_CLIENT_CERT", "PIP_PROXY", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT", "PIP_RETRIES"),
)
SHAPING = ("UV_", "PIP_", "PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX")
INDEX_CHOICE = ("UV_INDEX", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


@dataclass(frozen=True)
class Installer:
    root: Path
    home: Path
    log: Path
    wheelhouse: Path | None = None
    index_options: tuple[str, ...] = ()

    @property
    def sources(self) -> list[str]:
        """uv's options for where packages come from."""
        if self.wheelhouse:
            return ["--offline", "--no-index", f"--find-links={self.wheelhouse}"]
        return [*self.index_options, "--index-strategy=unsafe-best-match"] if self.index_options else []

    @property
    def pip_sources(self) -> list[str]:
        """The same places, in pip's words."""
        if self.wheelhouse:
            return ["--no-index", f"--find-links={self.wheelhouse}"]
        names = {"--default-index": "--index-url", "--index": "--extra-index-url"}
        options = [f"--index-url={mirror}"] if (mirror := _mirror()) else []
        for variable in ("UV_INDEX", "UV_EXTRA_INDEX_URL"):
            options += [f"--extra-index-url={url.split('=')[-1]}" for url in os.getenv(variable, "").split()]
        options += [f"--find-links={link}" for link in os.getenv("UV_FIND_LINKS", "").split(",") if link]
        options += ["--no-index"] if os.getenv("UV_NO_INDEX") else []
        for flag, _, value in (option.partition("=") for option in self.index_options):
            options.append(f"{names.get(flag, flag)}={value}")
        return options

    def uv(
        self,
        *arguments: str | Path,
        title: str,
        variables: Mapping[str, str] | None = None,
        own_index: bool = False,
    ) -> str:
        """Run uv. With `own_index`, the caller's choice of index does not reach it."""
        settings = self._variables(own_index) | {"UV_NO_CONFIG": "1", "UV_LINK_MODE": "hardlink"}
        settings |= {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        return self._run([find_uv_bin(), *arguments], title, settings | dict(variables or {}))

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
        settings = self._variables(own_index=False) | {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INPUT": "1"}
        settings |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
        return self._run(
            [python or sys.executable, runner, *arguments], title, settings | dict(variables or {})
        )

    def evict(self, names: Iterable[str]) -> None:
        # Without --force this would wait for ever on a `uvx nox` that started us, which holds the cache.
        self.uv(
            "cache", "clean", "--force", *sorted(names), title="Clearing damaged packages from uv's cache"
        )

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the venvs' own disk."""
        self.home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.home, prefix="scratch-") as folder:
            yield Path(folder)

    def _run(self, command: Sequence[str | Path], title: str, variables: Mapping[str, str]) -> str:
        try:
            # Cancelled compilers are killed outright, and would leave hundreds of megabytes behind.
            with tempfile.TemporaryDirectory(prefix="attn-qa-", ignore_cleanup_errors=True) as folder:
                variables = {**variables, "TMPDIR": folder}
                return process.run(command, title=title, log=self.log, env=variables, cwd=self.root).output
        except process.CommandFailed as error:
            raise BrokenEnvironment(str(error)) from error

    def _variables(self, own_index: bool) -> dict[str, str]:
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(TRANSPORT) or not name.startswith(SHAPING)
        }
        if own_index or self.wheelhouse:
            variables = {name: value for name, value in variables.items() if name not in INDEX_CHOICE}
        elif mirror := _mirror():
            variables["UV_DEFAULT_INDEX"] = mirror
        variables.setdefault("UV_CACHE_DIR", str(self._cache()))
        return variables

    def _cache(self) -> Path:
        """uv's usual cache, unless hard links cannot reach from there: each venv would be a whole copy."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uv"
        nearest = [next(filter(os.path.exists, (path, *path.parents))) for path in (usual, self.home)]
        linkable = nearest[0].stat().st_dev == nearest[1].stat().st_dev and os.access(nearest[0], os.W_OK)
        return usual if linkable else self.home / "uv-cache"


def _mirror() -> str | None:
    return os.getenv("UV_DEFAULT_INDEX") or os.getenv("UV_INDEX_URL") or os.getenv("PIP_INDEX_URL")

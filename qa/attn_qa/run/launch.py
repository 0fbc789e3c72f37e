"""Start one pytest run in a venv, with the plugin, and bring back its evidence."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from attn_qa import envs, process, witness
from attn_qa.matrix import Matrix, Step, Suite
from attn_qa.run import variables
from attn_qa.run.evidence import Evidence
from attn_qa.run.hardware import Placement
from attn_qa.witness.events import RUN_VARIABLE, SETTINGS_FILE

PLUGIN = "attn_qa_plugin"
_START_PLUGIN = f"import os; {RUN_VARIABLE!r} in os.environ and __import__({PLUGIN!r}).start()\n"


def install_plugin(site_packages: Path) -> None:
    files = {f"{PLUGIN}/{path.name}": path.read_bytes() for path in Path(witness.__path__[0]).glob("*.py")}
    (site_packages / PLUGIN).mkdir(exist_ok=True)
    for name, content in {**files, f"{PLUGIN}.pth": _START_PLUGIN.encode()}.items():
        target = site_packages / name
        if not target.exists() or target.read_bytes() != content:
            # Another suite may be running in this venv, so no file is ever half written.
            partial = site_packages / PLUGIN / f"{os.getpid()}.partial"
            partial.write_bytes(content)
            partial.replace(target)


@dataclass(frozen=True)
class Launcher:
    matrix: Matrix
    suite: Suite
    placement: Placement
    environment: str
    venv: envs.Venv
    log: Path
    echo: bool

    def run(self, step: Step, label: str, timeout: float) -> Evidence:
        with tempfile.TemporaryDirectory(prefix="attn-qa-") as name:
            folder = Path(name)
            (folder / SETTINGS_FILE).write_text(json.dumps(self._settings(step)), encoding="utf-8")
            junit = folder / "junit.xml"
            finished = process.run(
                self._command(step, junit),
                title=f"{self.suite.name} {label}".strip(),
                env=self._variables(step) | {RUN_VARIABLE: name},
                cwd=self.matrix.root,
                log=self.log,
                timeout=timeout,
                echo=self.echo,
                check=False,
            )
            evidence = Evidence(
                self.environment, label, finished, junit.read_bytes() if junit.exists() else b""
            )
            evidence.read(folder)
        return evidence

    def _command(self, step: Step, junit: Path) -> list[str]:
        # -P keeps the checkout off sys.path, where its sources would hide the wheel built from them.
        safe_path = ["-P"] if self.matrix.environments[self.environment].project == "wheel" else []
        return [
            *(str(self.venv.python), *safe_path, "-m", "pytest"),
            *("-p", f"{PLUGIN}.outcomes", "-p", f"{PLUGIN}.markers"),
            *(f"--rootdir={self.matrix.root}", f"--junitxml={junit}"),
            *(["--color=yes"] if self.echo and sys.stdout.isatty() else []),
            *(step.tests or ()),
            *step.args,
        ]

    def _variables(self, step: Step) -> dict[str, str]:
        environment = self.matrix.environments[self.environment]
        # A warm cache would let a compile suite pass without compiling.
        caches = environment.generation == "fa4" and not self.suite.launches_nothing
        return {
            **variables.inherited(self.matrix),
            **variables.activated(self.venv.path),
            **(variables.fa4_kernel_cache(envs.home(self.matrix), self.venv.versions) if caches else {}),
            **self.placement.variables,
            **environment.variables,
            **step.variables,
            "ATTN_QA_SUITE": self.suite.name,
            "ATTN_QA_ENVIRONMENT": environment.name,
            "ATTN_QA_GENERATION": environment.generation,
            "ATTN_QA_GPUS": str(len(self.placement.devices)),
        }

    def _settings(self, step: Step) -> dict[str, object]:
        root = self.matrix.root
        tests = [Path(test.partition("::")[0]) for test in step.tests or ()]
        # Nearest first: the tests' own folders, then those above them.
        folders = sorted({folder for test in tests for folder in (test, *test.parents)}, reverse=True)
        return {
            "root": str(root),
            "test_paths": [str(root / test) for test in tests],
            "helper_folders": [str(root / folder) for folder in folders if (root / folder).is_dir()],
            "generation": self.matrix.generation(self.suite),
            "architectures": {name: each.capability for name, each in self.matrix.architectures.items()},
            "capability": self.placement.capability,
            "gpus": len(self.placement.devices),
        }

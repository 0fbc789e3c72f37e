"""Which of a project's extras and dependency groups an environment needs, and what it fails to declare."""

import re
from collections.abc import Collection, Sequence

from packaging.utils import canonicalize_name

from attn_qa.adopt.declared import Requirements
from attn_qa.adopt.installs import ALL_EXTRAS
from attn_qa.adopt.modules import generation_of
from attn_qa.adopt.notes import listed
from attn_qa.adopt.project import Project
from attn_qa.adopt.providers import WELL_KNOWN, WITH_TORCH_OR_PYTEST, plugins, provides
from attn_qa.adopt.testfile import TestFile
from attn_qa.errors import QaError
from attn_qa.matrix import choices
from attn_qa.model.kernel import GENERATIONS

_FOR_TESTS = ("test", "tests", "testing")


class Needs:
    """`kernels` are the FlashAttention packages that the environment holds."""

    def __init__(
        self, project: Project, environment: str, kernels: Collection[str], tests: Sequence[TestFile]
    ) -> None:
        self._project, self._declared, self._environment = project, project.declared, environment
        self.kernels = kernels
        self.groups: list[str] = []
        self.undeclared: list[str] = []  # Packages that the tests need, and the project does not name.
        self.unknown: list[str] = []  # Modules likewise, whose packages we cannot name.
        self._extras = [*self._chosen(), *project.declared.listed.own_extras]
        device = "cpu" if environment == "cpu" else "gpu"
        alike = {id(run.recipe) for run in project.runs if run.device in (device, None)}
        self._jobs = [
            job for job in project.test_installs if id(job.recipe) in alike
        ] or project.test_installs
        self.all_members = any(job.all_members for job in self._jobs)  # Of the uv workspace.
        self._add_what_the_project_tests_with()
        self._add_a_build_of_torch()
        modules = {name for test in tests for name in test.packages if not generation_of(name)}
        for module in (*kernels, *sorted(modules - WITH_TORCH_OR_PYTEST - {"pytest"}), "pytest"):
            self._add_a_provider(module)
        self.undeclared += [
            name for name in plugins(project.settings.options) if not provides(self.requirements, name)
        ]

    @property
    def extras(self) -> list[str]:
        """Not those, such as `all`, that only stand for others."""
        declared = self._declared
        return [
            name
            for name in declared.with_included(self._extras)
            if {item.name for item in declared.extras.get(name, ())} != {declared.name}
        ]

    @property
    def requirements(self) -> Requirements:
        """The project's own, with those of these extras and groups."""
        return [item for item in self._with_own_extras if item.name != self._declared.name]

    @property
    def _with_own_extras(self) -> Requirements:
        declared = self._declared
        tables = [declared.extras.get(name, []) for name in self.extras] + [
            declared.groups[name] for name in self.groups
        ]
        return [item for table in (declared.base, *tables) for item in table]

    def _chosen(self) -> list[str]:
        given = [text.rpartition("=") for text in self._project.choices.extras]
        names = [str(canonicalize_name(name)) for only, _, name in given if only in ("", self._environment)]
        for name in names:
            if name not in self._declared.extras and not self._project.choices.uv_lock:
                raise QaError(
                    f"--extra {name}: the project has no such extra; {choices(name, self._declared.extras)}"
                )
        return names

    def _add_what_the_project_tests_with(self) -> None:
        declared = self._declared
        usual = [name for name in _FOR_TESTS if name in declared.extras or name in declared.groups] or ["dev"]
        in_ci = {name for job in self._jobs for name in job.groups}
        self.groups += [name for name in declared.groups if name in usual or name in in_ci]
        self._extras += declared.own_extras(self._with_own_extras)
        self._extras += [name for name in usual if name in declared.extras and name not in self.groups]
        installed = [name for job in self._jobs for name in job.extras]
        self._extras += filter(
            self._is_plain, declared.with_included(declared.extras if ALL_EXTRAS in installed else installed)
        )

    def _is_plain(self, extra: str) -> bool:
        """Whether an extra that CI installs can be taken unasked."""
        items = self._declared.extras.get(extra, [])
        unwanted = {self._declared.name, *GENERATIONS} - {*self.kernels}
        if not items or self._rivals(extra) or any(item.name in unwanted for item in items):
            return False
        if not self._project.uses_uv_lock and any(str(item.url).startswith("git+") for item in items):
            self._project.notes.decided.append(
                f"The extra {extra} builds from git, so it is taken only where tests import it. "
                f"--extra {extra} adds it everywhere."
            )
            return False
        return True

    def _rivals(self, extra: str) -> list[str]:
        """It and the extras that uv may not install with it."""
        for conflict in self._declared.uv.get("conflicts", ()):
            if extra in (
                names := [str(canonicalize_name(each["extra"])) for each in conflict if "extra" in each]
            ):
                return names
        return []

    def _add_a_build_of_torch(self) -> None:
        """Of rival extras that each choose one, the only one that suits the device."""
        declared, name, decided = self._declared, self._environment, self._project.notes.decided
        rivals = [
            extra
            for extra, items in declared.extras.items()
            if self._rivals(extra) and provides(items, "torch")
        ]
        if not rivals or set(rivals) & set(self._extras):
            return
        suiting = {
            each
            for each in rivals
            if ("cpu" in each) == (name == "cpu") and not re.search("rocm|xpu|mps|tpu", each)
        }
        in_ci = suiting.intersection(extra for job in self._jobs for extra in job.extras)
        has_default = provides(declared.base, "torch")  # Any build runs a CPU's tests.
        flag = f"--extra {name}=NAME chooses among {listed(rivals, 8)}"
        if len(in_ci or suiting) == 1 and (in_ci or name != "cpu" or not has_default):
            self._extras += in_ci or suiting
            decided.append(
                f"The environment {name} takes torch through the extra {self._extras[-1]}. {flag}."
            )
        elif has_default:
            decided.append(f"The environment {name} takes the torch of a plain `uv sync`. {flag}.")
        else:
            raise QaError(f"torch comes only through one of several extras. {flag}")

    def _add_a_provider(self, module: str) -> None:
        project, extras = self._project, self._declared.extras
        is_own = module in project.sources.local_names and module not in WELL_KNOWN
        if is_own or provides([*self.requirements, *project.choices.packages], module):
            return
        if offers := [name for name in extras if provides(extras[name], module) and not self._rivals(name)]:
            exact = [name for name in offers if any(item.name == module for item in extras[name])]
            self._extras.append(min(exact or offers, key=lambda name: len(extras[name])))
        elif groups := [name for name, items in self._declared.groups.items() if provides(items, module)]:
            self.groups.append(groups[0])
        elif module in WELL_KNOWN:
            if (
                module == "pytest"
                or not project.uses_uv_lock
                or WELL_KNOWN[module] not in project.stack.locked
            ):
                self.undeclared.append(WELL_KNOWN[module])
        elif module not in self.kernels and not project.stack.locked:
            self.unknown.append(module)

"""What a venv holds."""

import itertools
from typing import Literal, Self

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import Field, StrictBool
from pydantic.json_schema import SkipJsonSchema

from attn_qa.model import fields as f
from attn_qa.model.record import Named, Record


class External(Record):
    """A package that goes in after the lock, from a wheelhouse, an index or its sdist."""

    name: f.Package
    version: f.PackageVersion
    index: f.Url | None = Field(
        default=None, description="The index that has its wheel. Default: build the sdist."
    )
    sdist: f.Line | None = Field(
        default=None, description="The sdist's URL or path. Default: the published one."
    )
    wheel: f.Line | None = Field(default=None, description="A prebuilt wheel's URL or path.")
    build_variables: f.Variables = Field(default={}, description="Set while the sdist builds.")
    requires: f.Distinct[f.PackageRequirement] = Field(
        default=(), description="Its dependencies, for the lock."
    )


class HubKernel(Record):
    """A build that the Hugging Face `kernels` package loads."""

    repository: f.Line = Field(description="Such as kernels-community/flash-attn3.")
    revision: f.Commit = Field(description="The commit that the tests must load.")


class Environment(Named):
    """One venv, built from envs/NAME.txt or `existing`, with at most one FlashAttention generation."""

    generation: f.Generation
    python: f.PythonVersion | None = Field(default=None, description="Default: the Python that runs nox.")
    variables: f.Variables = Field(default={}, description="Set for every suite here: the backend flags.")
    external: tuple[External, ...] = ()
    exclude: f.Distinct[f.Package] = Field(default=(), description="Dependencies to leave out of the lock.")
    borrow: f.Distinct[f.Package] = Field(
        default=(), description="More packages to take from the image, with torch."
    )
    project: Literal["editable", "wheel", "none"] = Field(
        default="none", description="How the repository's own package is installed."
    )
    project_path: f.RepositoryPath = Field(default=".", description="The folder of that package.")
    uv_lock: f.RepositoryPath | None = Field(
        default=None, description="A uv.lock to use in place of envs/NAME.in."
    )
    extras: f.Distinct[f.Line] = Field(default=(), description="The extras to take from that uv.lock.")
    groups: tuple[f.Some[f.Package], ...] = Field(
        default=(), description="Packages that the canary moves together."
    )
    hold: f.Distinct[f.Package] = Field(default=(), description="Packages whose pins the canary keeps.")
    overrides: f.Distinct[f.PackageRequirement] = Field(
        default=(),
        description="Pins that win over what packages require, such as a newer cuDNN than torch asks for.",
    )
    alongside: f.Distinct[f.Generation] = Field(
        default=(), description="Other generations that may be installed, if they share no file."
    )
    hub_kernel: HubKernel | None = Field(
        default=None, description="Where its generation comes from, if from Hugging Face `kernels`."
    )
    vary: dict[f.Package, f.Some[f.PackageVersion]] = Field(
        default={}, description="Versions of `python` or of packages. Each combination is a variant."
    )
    vary_except: tuple[dict[f.Package, f.PackageVersion], ...] = Field(
        default=(), description="Combinations to leave out. One may name only some of the axes."
    )
    dependency_groups: f.Distinct[f.Line] | None = Field(
        default=None, description="The dependency groups to take from its uv.lock. Default: the project's."
    )
    members: f.Distinct[f.Package] = Field(
        default=(), description="The workspace members to take from its uv.lock. Default: the root."
    )
    add: f.Distinct[f.PackageRequirement] = Field(
        default=(), description="What its uv.lock lacks, such as pytest. Locked in envs/NAME.txt."
    )
    existing: StrictBool = Field(
        default=False, description="Use the machine's own Python as it is: nothing is locked or installed."
    )
    executable: f.Line | None = Field(
        default=None, description="The path of that Python. Default: `python3` on PATH."
    )
    variant: SkipJsonSchema[str | None] = Field(default=None, exclude=True)

    @property
    def variants(self) -> dict[str, dict[str, str]]:
        """Each variant's versions, by a name such as torch-2.10.0_python-3.11."""
        products = itertools.product(*self.vary.values()) if self.vary else ()
        return {
            "_".join(f"{axis}-{version}" for axis, version in versions.items()): versions
            for versions in (dict(zip(self.vary, product, strict=True)) for product in products)
            if not any(left_out.items() <= versions.items() for left_out in self.vary_except)
        }

    @property
    def label(self) -> str:
        """Names its lock, its venv and its log: NAME, or NAME.VARIANT."""
        return f"{self.name}.{self.variant}" if self.variant else self.name

    @property
    def varied(self) -> dict[str, str]:
        """The version of each package that its variant sets."""
        versions = self.variants[self.variant] if self.variant else {}
        return {axis: version for axis, version in versions.items() if axis != "python"}

    def at_variant(self, requirement: Requirement) -> Requirement:
        """With its variant's version in place of its own. Extras and markers stay."""
        changed = Requirement(str(requirement))
        if (version := self.varied.get(canonicalize_name(changed.name))) and not changed.url:
            changed.specifier = SpecifierSet(f"=={version}")
        return changed

    def with_variant_applied(self) -> Self:
        """The environment as it would be written for its variant alone."""
        if not self.variant:
            return self
        return self.model_copy(
            update={
                "python": self.variants[self.variant].get("python", self.python),
                "overrides": tuple(str(self.at_variant(Requirement(text))) for text in self.overrides),
                "external": tuple(
                    each.model_copy(update={"version": self.varied.get(each.name, each.version)})
                    for each in self.external
                ),
            }
        )

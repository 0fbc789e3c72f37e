"""What a venv holds."""

import itertools
from typing import Literal

from pydantic import Field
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
    """One venv, built from envs/NAME.txt, with at most one FlashAttention generation."""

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
        description="Pins that win over what packages require, for an install that is broken on purpose.",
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

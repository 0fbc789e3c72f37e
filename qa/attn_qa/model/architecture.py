"""The machines that suites run on."""

from typing import Annotated

from packaging.specifiers import SpecifierSet
from pydantic import Field

from attn_qa.model import fields as f
from attn_qa.model.record import Named


class Architecture(Named):
    """A kind of machine. With no capability it is any machine, and needs no GPU."""

    capability: f.Capability | None = Field(
        default=None, description='Compute capabilities, such as ">=10.0".'
    )
    runner: Annotated[f.Some[f.Line], f.ONE_OR_MORE] | None = Field(
        default=None, description="The CI runner's labels, or `none` when the repository has no such runner."
    )
    container: f.Line | None = Field(default=None, description="The image that CI jobs run in.")
    container_options: f.Line | None = Field(default=None, description="Options for `docker create`.")
    setup: tuple[f.Text, ...] = Field(default=(), description="Shell steps that a CI job runs before nox.")
    variables: f.Variables = Field(
        default={}, description="Set for the whole CI job, such as ATTN_QA_WHEELHOUSE."
    )
    launcher: tuple[f.Text, ...] = Field(
        default=(), description="Arguments put before nox in CI, such as [srun, --gpus=8]."
    )

    @property
    def needs_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_runner(self) -> bool:
        return self.runner != ("none",)

    @property
    def labels(self) -> tuple[str, ...]:
        if not self.has_runner:
            return ()
        return self.runner or (("self-hosted", self.name) if self.needs_gpu else ("ubuntu-latest",))

    def is_device(self, device: str | None) -> bool:
        """`device` is a call's compute capability, "cpu", or None if it took no tensor."""
        return device is None or not self.needs_gpu or (device != "cpu" and self.accepts(device))

    def accepts(self, capability: str) -> bool:
        return SpecifierSet(self.capability or "").contains(capability)

"""The machines that suites run on."""

from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from pydantic import Field, TypeAdapter, field_validator

from attn_qa.model import fields as f
from attn_qa.model.record import Named, Record

Labels = Annotated[f.Some[f.Line], f.ONE_OR_MORE]

# The best-known GPUs of each compute capability, the oldest first.
_GPUS = {
    "7.0": ("V100",),
    "7.5": ("T4",),
    "8.0": ("A100",),
    "8.6": ("A10",),
    "8.9": ("L4", "L40S"),
    "9.0": ("H100", "H200"),
    "10.0": ("B200", "GB200"),
    "10.3": ("B300",),
    "11.0": ("Thor",),
    "12.0": ("RTX 50", "RTX PRO"),
    "12.1": ("GB10",),
}


class RunnerGroup(Record):
    """Any runner of a group."""

    group: f.Line = Field(description="The group's name.")
    labels: Labels | None = Field(default=None, description="Those that the runner must have too.")


class Architecture(Named):
    """A kind of machine. With no capability it is any machine, and needs no GPU."""

    capability: f.Capability | None = Field(
        default=None, description='Compute capabilities, such as ">=10.0".'
    )
    runner: Labels | RunnerGroup | None = Field(
        default=None, description="The CI runner's labels or group, or `none` if there is no such runner."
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

    @field_validator("runner", mode="before")
    @classmethod
    def _in_one_form(cls, value: Any) -> Any:
        """Or a mistake would be reported once for each form that the field can take."""
        form: Any = RunnerGroup if isinstance(value, dict | RunnerGroup) else Labels | None
        return TypeAdapter(form).validate_python(value)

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
        if isinstance(self.runner, RunnerGroup):
            return self.runner.labels or ()
        return self.runner or (("self-hosted", self.name) if self.needs_gpu else ("ubuntu-latest",))

    @property
    def group(self) -> str | None:
        return self.runner.group if isinstance(self.runner, RunnerGroup) else None

    @property
    def gpus_in_words(self) -> str | None:
        """Such as "B200, GB200 or B300". None if it needs no GPU, or accepts none that has a name here."""
        accepted = [capability for capability in _GPUS if self.needs_gpu and self.accepts(capability)]
        names = [name for capability in accepted for name in _GPUS[capability]]
        if not names:
            return None
        if self.accepts("99.0") and accepted == list(_GPUS)[-len(accepted) :]:
            return f"{names[0]} or newer"
        return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def is_device(self, device: str | None) -> bool:
        """`device` is a call's compute capability, "cpu", or None if it took no tensor."""
        return device is None or not self.needs_gpu or (device != "cpu" and self.accepts(device))

    def accepts(self, capability: str) -> bool:
        return SpecifierSet(self.capability or "").contains(capability)

"""What a run showed of its machine, its packages and its tests: all that `attn-qa init --from` goes by."""

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from attn_qa.model import fields as f
from attn_qa.model.kernel import KernelFamily
from attn_qa.model.result import Counts, Gpu


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Package(_Record):
    name: f.Package
    version: str
    installer: str = ""  # Such as pip, uv or conda.
    url: str | None = None  # Its wheel, its folder or git+URL@COMMIT, unless it came from an index.
    editable: bool = False
    requires: tuple[f.PackageRequirement, ...] = ()  # Those that apply in this Python.
    used: bool = False  # Whether the run imported or loaded one of its files.


class Python(_Record):
    executable: str
    version: f.PythonVersion
    on_path: bool  # Whether `python3` or `python` is this one.
    packages: tuple[Package, ...]
    hidden: tuple[str, ...] = ()  # Imported modules that have a namesake in the working folder.


class PytestRun(_Record):
    arguments: tuple[str, ...]  # As they were given.
    named: tuple[str, ...] = ()  # Those of them that name tests.
    paths: tuple[str, ...]  # Where it looked for tests, from the run's folder.
    root: str  # The folder that its tests' ids start from.


class KernelUse(_Record):
    """The calls that count, of one kernel from one place, in one direction and on one kind of device."""

    kernel: str
    direction: f.Direction
    device: str | None  # A compute capability, or "cpu".
    package: str | None
    installed: bool
    hub: tuple[str, str] | None  # The repository and revision.
    in_every_rank: bool
    tests: tuple[str, ...]  # The passing tests that made them. An empty name is the command itself.


class Asked(_Record):
    """The options of `attn-qa run`."""

    expected: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    verify: bool = False
    allowed_unverified: tuple[str, ...] = ()
    kernels: dict[str, KernelFamily] = {}  # The user's own.


class Observed(_Record):
    repository: str  # Its root on that machine. Outside git, the working folder.
    folder: str  # The working folder, from that root.
    seconds: float
    scheduled: bool  # Whether CI started it by the clock.
    asked: Asked
    pythons: tuple[Python, ...]  # Those that ran pytest or torch. If none did, all.
    variables: dict[f.VariableName, str]  # Those that may shape the tests, and whose values can be shown.
    withheld: tuple[f.VariableName, ...]  # The others, which are secret or may be, or name a place.
    gpus: tuple[Gpu, ...]  # The visible ones, if any was used.
    capabilities: tuple[str, ...]  # Of the GPUs that were used.
    ranks: NonNegativeInt  # In the largest world.
    pytest_runs: tuple[PytestRun, ...]
    counts: Counts  # As a suite would have them, where a command can be a test itself.
    skip_reasons: dict[str, int]
    gpu_tests: tuple[str, ...]  # The passing tests that used a GPU.
    kernels: tuple[KernelUse, ...]

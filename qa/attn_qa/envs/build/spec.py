"""One venv to be: everything that decides its contents."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet

from attn_qa.envs import interpreter, settings
from attn_qa.envs.build.checkout import Checkout
from attn_qa.envs.build.image import Image, find_image
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.installer import Installer
from attn_qa.envs.interpreter import Interpreter
from attn_qa.envs.lock import locks
from attn_qa.envs.lock.lockfile import Lock, Pin
from attn_qa.envs.variants import environment_of
from attn_qa.matrix import Environment, External, Matrix


@dataclass(frozen=True)
class Spec:
    environment: Environment
    lock: Lock
    lock_hash: str
    folder: Path
    installer: Installer
    interpreter: Interpreter
    image: Image | None
    capability: tuple[int, int] | None
    matrix_path: Path

    @cached_property
    def pins(self) -> dict[str, Pin]:
        return self.lock.select(self.interpreter.markers)

    @cached_property
    def local_pins(self) -> dict[str, Path]:
        """The lock says nothing of their contents, so they follow the checkout as the project does."""
        return {name: path for name, pin in self.pins.items() if (path := pin.folder(self.installer.root))}

    @property
    def externals(self) -> list[External]:
        """Those to install. The image's own stands in for one that `borrow` lists."""
        lent = self.image.distributions.keys() & self.environment.borrow if self.image else set()
        return [external for external in self.environment.external if external.name not in lent]

    def checkout(self) -> Checkout:
        installer = self.installer
        return Checkout(installer.root, [installer.home, installer.wheelhouse, settings.results()])

    @property
    def project(self) -> Path:
        return self.installer.root / self.environment.project_path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return self.folder / "lib" / f"python{self.interpreter.short_version}" / "site-packages"


def spec_for(
    matrix: Matrix, name: str, capability: tuple[int, int] | None = None, python: str | None = None
) -> Spec:
    """`python` is the version to use if the environment names none."""
    environment, lock = environment_of(matrix, name), locks.current_lock(matrix, name)
    installer = locks.installer_for(matrix, name, lock)
    if os.pathsep in str(installer.home):  # Tests would find the machine's own `python` and `torchrun`.
        raise BrokenEnvironment(
            f"{installer.home} has a colon, so a venv in it cannot be put on PATH. "
            "Set ATTN_QA_HOME to a folder with none."
        )
    python = environment.python or python
    borrows = settings.torch_from_image() and any(pin.name == "torch" for pin in lock.pins)
    image = find_image(settings.image_python(), python) if borrows else None
    found = image.interpreter if image else interpreter.find(python, installer, lock.python)
    if not SpecifierSet(lock.python).contains(found.version, prereleases=True):
        raise BrokenEnvironment(
            f"{environment.uv_lock} is for Python {lock.python}, and environment {name} has {found.version}."
        )
    return Spec(
        environment=environment,
        lock=lock,
        lock_hash=locks.lock_hash(matrix, name) if environment.uv_lock else lock.hash,
        folder=installer.home / "venvs" / environment.label,
        installer=installer,
        interpreter=found,
        image=image,
        capability=capability,
        matrix_path=matrix.path.absolute(),
    )

"""The record beside each external wheel: its hash, its origin, and what it was built for."""

import ast
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from attn_qa import files
from attn_qa.envs.errors import BrokenEnvironment
from attn_qa.envs.files import file_hash

SUFFIX = ".manifest.json"
FURTHER_BUILDS = "builds"
MANIFEST = files.Kind("a wheel's manifest", files.json_with("name", "file", "sha256"), 1 * files.MB)
WHEEL = files.Kind("a wheel", files.holding(rb"\APK"), None)


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    name: str
    version: str
    file: str
    sha256: str
    origin: str
    torch: str
    """The torch versions that it works with, as a specifier. Empty if its own metadata decides."""
    architectures: tuple[int, ...] = ()
    """What it was compiled for, such as 90. Empty if that is all that its makers support."""
    features: dict[str, bool] = {}
    """What is known to be in the build, or out of it."""
    cut_down: bool

    @field_validator("torch")
    @classmethod
    def _is_specifier(cls, text: str) -> str:
        return str(SpecifierSet(text))

    @property
    def lacks(self) -> list[str]:
        return [feature for feature, present in self.features.items() if not present]

    def runs_on(self, capability: tuple[int, int] | None) -> bool:
        if capability is None or not self.architectures:
            return True
        major, minor = capability
        return any(built // 10 == major and built % 10 <= minor for built in self.architectures)

    def stands_for(self, version: str) -> bool:
        """A build from source may call itself 3.0.0b1 or 3.0.0+ours where the release is 3.0.0."""
        own = Version(self.version)
        early = own.is_prerelease and Version(own.base_version) == Version(version)
        return early or Version(version) in (own, Version(own.public))


@dataclass(frozen=True)
class Wheel:
    path: Path
    manifest: Manifest


def wheel_files(wheelhouse: Path) -> list[Path]:
    """Builds for other GPUs or torches share a file name, so the later ones lie in folders of their own."""
    return [*sorted(wheelhouse.glob("*.whl")), *sorted(wheelhouse.glob(f"{FURTHER_BUILDS}/*/*.whl"))]


def wheels_in(wheelhouse: Path) -> list[Wheel]:
    return [
        Wheel(path, read_manifest(path)) for path in wheel_files(wheelhouse) if manifest_path(path).exists()
    ]


def describe(
    wheel: Path,
    *,
    origin: str,
    torch: str,
    cut_down: bool,
    architectures: tuple[int, ...] = (),
    lacks: tuple[str, ...] = (),
) -> Manifest:
    name, version = name_and_version(wheel)
    return Manifest(
        name=name,
        version=version,
        file=wheel.name,
        sha256=file_hash(wheel),
        origin=origin,
        torch=torch,
        architectures=architectures,
        features=declared_features(wheel) | dict.fromkeys(lacks, False),
        cut_down=cut_down,
    )


def name_and_version(wheel: Path) -> tuple[str, str]:
    try:
        name, version, _, _ = parse_wheel_filename(wheel.name)
    except InvalidWheelFilename:
        raise BrokenEnvironment(f"{wheel} is not named like a wheel: NAME-VERSION-TAGS.whl.") from None
    return name, str(version)


def declared_features(wheel: Path) -> dict[str, bool]:
    """FA3 lists its build flags in `flash_attn_config.py`, which is read here and never run."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            configs = [name for name in archive.namelist() if Path(name).name == "flash_attn_config.py"]
            statements = ast.parse(archive.read(configs[0])).body if configs else []
    except zipfile.BadZipFile:
        raise BrokenEnvironment(f"{wheel} is no zip archive. Was its copy cut short?") from None
    return {
        key.value.partition("_DISABLE_")[2].lower(): not value.value
        for statement in statements
        for table in ast.walk(statement)
        if isinstance(table, ast.Dict)
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant) and isinstance(key.value, str) and "_DISABLE_" in key.value
        if isinstance(value, ast.Constant)
    }


def manifest_path(wheel: Path) -> Path:
    return wheel.with_name(wheel.name + SUFFIX)


def write_manifest(wheel: Path, manifest: Manifest) -> None:
    files.write(manifest_path(wheel), manifest.model_dump_json(indent=2) + "\n", MANIFEST)


def read_manifest(wheel: Path) -> Manifest:
    path = manifest_path(wheel)
    try:
        document = json.loads(files.read(path, MANIFEST))
        if isinstance(document, dict) and document.get("format") != 1:
            found = document.get("format")
            raise BrokenEnvironment(f"{path} is in manifest format {found}, and this attn-qa reads format 1.")
        return Manifest.model_validate(document)
    except OSError as error:
        raise BrokenEnvironment(f"Cannot read the manifest of {wheel.name}: {error}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BrokenEnvironment(f"{path} is not valid JSON: {error}.") from None
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise BrokenEnvironment(f"{path} is no manifest. {faults}.") from None

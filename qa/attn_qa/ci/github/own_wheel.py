"""With no ci.install, jobs install a wheel of this attn-qa that is kept in the repository.

No index has attn-qa, and a fork's pull request gets neither the repository's variables nor its secrets.
"""

import base64
import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

from attn_qa import files
from attn_qa.errors import QaError
from attn_qa.matrix import Matrix

KIND = files.Kind("a wheel of attn-qa", files.holding(rb"(?s)\APK.*attn_qa/cli\.py"))
_PACKAGE = Path(__file__).parents[2]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: attn-qa\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def place() -> str:
    """From the matrix's folder."""
    return f"./envs/attn_qa-{_installed().version}-py3-none-any.whl"


def wanted(matrix: Matrix) -> dict[Path, bytes]:
    if matrix.ci.install or matrix.ci.workflow == "none":
        return {}
    return {matrix.root / place(): content()}


def content() -> bytes:
    return _packed(_members())


def is_current(path: Path) -> bool:
    """By its sources, since another zlib packs them into other bytes."""
    try:
        with zipfile.ZipFile(path) as wheel:
            held = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("attn_qa/")}
    except (OSError, zipfile.BadZipFile):
        return False
    return held == _sources()


def _installed() -> metadata.Distribution:
    try:
        return metadata.distribution("attn-qa")
    except metadata.PackageNotFoundError:
        raise QaError(
            "attn-qa runs from a checkout; set ci.install to its folder, git URL or wheel"
        ) from None


def _sources() -> dict[str, bytes]:
    paths = [path for path in sorted(_PACKAGE.rglob("[!.]*")) if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


def _members() -> dict[str, bytes]:
    installed = _installed()
    about = f"attn_qa-{installed.version}.dist-info"
    members = _sources() | {f"{about}/WHEEL": _WHEEL}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        members[f"{about}/{name}"] = (installed.read_text(name) or "").encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in members.items()]
    return members | {f"{about}/RECORD": "".join([*record, f"{about}/RECORD,,\n"]).encode()}


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _packed(members: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in members.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # With no date.
    return packed.getvalue()

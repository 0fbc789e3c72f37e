"""Real wheels, sdists and a loopback index, small enough to install in milliseconds with no network."""

import base64
import contextlib
import functools
import hashlib
import http.server
import io
import json
import tarfile
import textwrap
import threading
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INSTALLERS_FILES = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json"}
_BACKEND = """
import glob, os, zipfile

def build_wheel(folder, *_, files=None, **__):
    files = files or {path: open(path).read() for path in glob.glob(f"{MODULE}/*.py")}
    files |= {member: open(path).read() for member, path in COPIES.items()}
    info, name = f"{MODULE}-{VERSION}.dist-info", f"{MODULE}-{VERSION}-py3-none-any.whl"
    files[f"{info}/METADATA"] = METADATA
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return name

def build_editable(folder, *_, **__):
    return build_wheel(folder, files={f"{MODULE}.pth": os.getcwd()})
"""


def build_wheel(folder, name, version="1.0", files=None, *, requires=(), extras=(), tag="py3-none-any"):
    """Write a wheel into `folder` and return its path. The same arguments give the same bytes.

    `files` maps paths to text or bytes; by default the wheel holds one package with a `__version__`.
    """
    module = canonicalize_name(name).replace("-", "_")
    if files is None:
        files = {f"{module}/__init__.py": f"__version__ = {version!r}\n"}
    info = f"{module}-{version}.dist-info"
    contents = {
        **files,
        f"{info}/METADATA": _metadata(name, version, requires, extras),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tiny\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    return _write(Path(folder) / f"{module}-{version}-{tag}.whl", info, contents)


def build_sdist(folder, name, version, files, *, requires=()):
    """Write a source distribution of `files` into `folder` and return its path."""
    stem = f"{canonicalize_name(name).replace('-', '_')}-{version}"
    path = Path(folder) / f"{stem}.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for member, text in {**files, "PKG-INFO": _metadata(name, version, requires, ())}.items():
            entry = tarfile.TarInfo(f"{stem}/{member}")
            entry.size, entry.mtime = len(text.encode()), 1_700_000_000
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path


def write_package(folder, name, files=None, *, requires=(), version="1.0", settings="", copies=None):
    """A source folder whose build needs no tools. `settings` ends its pyproject.toml.

    The build packs the `.py` files below NAME/, and those in `copies`, which maps members to paths.
    """
    module = canonicalize_name(name).replace("-", "_")
    pyproject = (
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\nrequires-python = ">=3.11"\n'
        f"dependencies = {json.dumps(list(requires))}\n{textwrap.dedent(settings)}"
    )
    about = _metadata(name, version, requires, ())
    backend = f"MODULE, VERSION, METADATA, COPIES = {(module, version, about, copies or {})!r}{_BACKEND}"
    files = {f"{module}/__init__.py": "OURS = True"} if files is None else files
    for member, text in {"pyproject.toml": pyproject, "backend.py": backend, **files}.items():
        (Path(folder) / member).parent.mkdir(parents=True, exist_ok=True)
        (Path(folder) / member).write_text(text)
    return Path(folder)


def repack(folder, *names):
    """Turn distributions installed beside the running tests, and all they require, back into wheels."""
    waiting, packed = list(names), set()
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in packed:
            continue
        packed.add(name)
        distribution = metadata.distribution(name)
        _repack_one(Path(folder), distribution)
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                waiting.append(requirement.name)
    return Path(folder)


def pytest_wheelhouse(folder, *also):
    """Fill `folder` with the real pytest (and `also`, such as "pytest-xdist"), for ATTN_QA_WHEELHOUSE."""
    # A universal lock also covers Windows, where pytest asks for colorama.
    build_wheel(folder, "colorama", "0.4.6")
    return repack(folder, "pytest", *also)


@contextlib.contextmanager
def serve_index(folder):
    """Serve the files in `folder` as a simple index on loopback, and yield its address."""
    handler = functools.partial(_Index, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/simple"
        finally:
            server.shutdown()


class _Index(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/simple/"):
            super().do_GET()
            return
        prefix = self.path.split("/")[2].replace("-", "_") + "-"
        links = [
            f'<a href="/{file.name}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}">{file.name}</a>'
            for file in sorted(Path(self.directory).glob(f"{prefix}*"))
        ]
        self.send_response(200 if links else 404)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write("\n".join(links).encode())

    def end_headers(self):
        self.send_header("Cache-Control", "no-store" if self.path.startswith("/simple/") else "max-age=3600")
        super().end_headers()

    def log_message(self, *_):
        pass


def _metadata(name, version, requires, extras):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    lines += [f"Requires-Dist: {requirement}" for requirement in requires]
    return "\n".join(lines) + "\n"


def _repack_one(folder, distribution):
    contents = {
        str(file): file.read_binary()
        for file in distribution.files
        if file.parts[0] != ".."
        and file.suffix != ".pyc"
        and not (file.parts[0].endswith(".dist-info") and file.name in INSTALLERS_FILES)
    }
    info = next(file.parts[0] for file in distribution.files if file.parts[0].endswith(".dist-info"))
    tags = [line[5:] for line in distribution.read_text("WHEEL").splitlines() if line.startswith("Tag: ")]
    return _write(folder / f"{info.removesuffix('.dist-info')}-{tags[-1]}.whl", info, contents)


def _write(path, info, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    record = []
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in sorted(contents.items()):
            data = content.encode() if isinstance(content, str) else content
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{member},sha256={digest},{len(data)}\n")
            archive.writestr(zipfile.ZipInfo(member), data)
        archive.writestr(zipfile.ZipInfo(f"{info}/RECORD"), "".join(record) + f"{info}/RECORD,,\n")
    return path

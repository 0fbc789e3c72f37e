"""An environment with `existing: true`: the machine's own Python, to which nothing is written."""

import os
import shutil
import time

from attn_qa.envs import settings
from attn_qa.envs.audit import existing
from attn_qa.envs.errors import BrokenEnvironment, failed_audit
from attn_qa.envs.interpreter import probe
from attn_qa.envs.lock.locks import NO_LOCK
from attn_qa.envs.venv import Venv
from attn_qa.installed import on_path
from attn_qa.matrix import Environment, Matrix


def audited(matrix: Matrix, environment: Environment) -> Venv:
    started = time.monotonic()
    found = probe(_executable(matrix, environment), user_site=True)
    installed = on_path(found.path)
    problems = list(existing.problems(environment, installed, matrix.root))
    if not found.is_version(environment.python):
        problems.insert(0, f"it is Python {found.version}, and the matrix says {environment.python}")
    if problems:
        advice = f"That is {found.executable}. ATTN_QA_IMAGE_PYTHON names another Python."
        raise failed_audit(environment.name, problems, advice)
    prefix = found.executable.parent.parent
    return Venv(
        name=environment.name,
        path=prefix,
        python=found.executable,
        python_version=found.version,
        site_packages=next((folder for folder in found.path if folder.name.endswith("-packages")), prefix),
        versions={name: installed[name].version for name in sorted(installed)},
        lock_hash=NO_LOCK,
        manifests=(),
        borrowed={},
        concessions={},
        timings={"audit": time.monotonic() - started},
        reused=True,
    )


def _executable(matrix: Matrix, environment: Environment) -> str:
    if named := settings.image_python():
        return named
    if environment.executable:
        return os.path.abspath(matrix.root / environment.executable)
    if found := shutil.which("python3") or shutil.which("python"):
        return found
    raise BrokenEnvironment(
        f"Environment {environment.name} is `existing`, and PATH has no python3. Name it under `executable`."
    )

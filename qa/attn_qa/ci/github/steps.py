"""The steps that jobs share. Each is written once, under a YAML anchor."""

import shlex
from pathlib import PurePosixPath

from attn_qa.ci.github import own_wheel
from attn_qa.ci.github.pins import ACTIONS
from attn_qa.ci.github.syntax import Mapping, Shared, literal
from attn_qa.matrix import Matrix

UV_VERSION = "0.13.15"
CACHE_VARIABLE = "DOWNLOADS_FOR"
ALWAYS = {"if": "${{ always() }}"}
RESULTS = "${{ runner.temp }}/results"

# The checkout is cleaned before every job, and the tool cache is not. uv links files from its cache,
# and a venv points at its Python, so both lie beside the venvs. A container sees them at other paths.
_FOLDERS = """\
home="${ATTN_QA_HOME:-$RUNNER_TOOL_CACHE/attn-qa${IN_CONTAINER:+-in-container}}"
{
  echo "ATTN_QA_HOME=$home"
  echo "UV_CACHE_DIR=${UV_CACHE_DIR:-$home/uv-cache}"
  echo "UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$home/pythons}"
  echo "ATTN_QA_RESULTS=$RUNNER_TEMP/results"
} >> "$GITHUB_ENV"
"""
# The runner made its temporary folder itself, so that has the right owner.
_HAND_BACK = """\
if [ "$(id -u)" = 0 ]; then
  chown -hR "$(stat -c %u:%g "$RUNNER_TEMP")" "$GITHUB_WORKSPACE" "$RUNNER_TEMP" "$RUNNER_TOOL_CACHE"
fi
"""


def checkout(matrix: Matrix) -> Shared:
    # A pull request is checked out as a merge, whose first parent is the base.
    inputs: Mapping = {"persist-credentials": False, "fetch-depth": 2}
    if matrix.ci.submodules:
        inputs["submodules"] = "recursive"
    return _shared("check-out", "Check out", use("actions/checkout", inputs))


def tools(matrix: Matrix, folder: PurePosixPath) -> list[Shared]:
    locks = ["envs/*.txt", *sorted({each.uv_lock for each in matrix.environments.values() if each.uv_lock})]
    uv = {
        "version": UV_VERSION,
        "tool-dir": "${{ runner.temp }}/tools",
        "tool-bin-dir": "${{ runner.temp }}/bin",
        "enable-cache": "auto",  # On hosted runners. The others keep theirs on disk.
        "prune-cache": False,  # Pruning drops the downloads.
        "cache-local-path": "${{ env.UV_CACHE_DIR }}",
        "cache-suffix": f"${{{{ env.{CACHE_VARIABLE} || github.job }}}}",
        "cache-dependency-glob": literal("\n".join(str(folder / lock) for lock in locks)),
    }
    # Without --reinstall-package, uv's cache may answer with an earlier commit's build of a path.
    command = f"uv tool install --python {matrix.ci.python} --reinstall-package attn-qa"
    first, *others = matrix.ci.install or [own_wheel.place()]
    words = ["--with-executables-from", "nox", *(f"--with={other}" for other in others), "--", first]
    install = f"{command} {literal(shlex.join(words))}"
    return [
        _shared("folders", "Keep environments outside the checkout", {"run": _FOLDERS}),
        _shared("uv", "Install uv", use("astral-sh/setup-uv", uv)),
        _shared("attn-qa", "Install attn-qa and nox", {"run": install}),
    ]


def upload(artifact: str) -> Shared:
    inputs = {"name": artifact, "path": RESULTS, "if-no-files-found": "warn"}
    return _shared("upload", "Upload the result", use("actions/upload-artifact", inputs))


def hand_back() -> Shared:
    """A container runs as root, and the runner's next job could not clean what root has left."""
    return _shared("hand-back", "Give the files back to the runner", {"run": _HAND_BACK})


def _shared(anchor: str, name: str, step: Mapping) -> Shared:
    """It runs after a failure or a cancellation too: the gate must still judge, and a job tidy up."""
    return Shared(anchor, {"name": name, **ALWAYS, **step})


def use(action: str, inputs: Mapping) -> Mapping:
    return {"uses": f"{action}@{ACTIONS[action][0]}", "with": inputs}

"""The steps that jobs share: check out, and install attn-qa."""

import shlex

from attn_qa.ci.github.syntax import Mapping, literal
from attn_qa.matrix import Matrix

UV_VERSION = "0.13.15"
ACTIONS = {
    "actions/checkout": ("3d3c42e5aac5ba805825da76410c181273ba90b1", "v7.0.1"),
    "astral-sh/setup-uv": ("c771a70e6277c0a99b617c7a806ffedaca235ff9", "v9.0.0"),
    "actions/upload-artifact": ("043fb46d1a93c77aae656e7c1c64a875d1fc6a0a", "v7.0.1"),
    "actions/download-artifact": ("3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c", "v8.0.1"),
}

# The checkout is cleaned before every job, and the tool cache is not. uv links files from its cache,
# and a venv points at its Python, so both lie beside the venvs.
_FOLDERS = """\
home="${ATTN_QA_HOME:-$RUNNER_TOOL_CACHE/attn-qa}"
{
  echo "ATTN_QA_HOME=$home"
  echo "UV_CACHE_DIR=${UV_CACHE_DIR:-$home/uv-cache}"
  echo "UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$home/pythons}"
  echo "ATTN_QA_RESULTS=$RUNNER_TEMP/results"
} >> "$GITHUB_ENV"
"""


def checkout(matrix: Matrix, depth: int = 1) -> Mapping:
    inputs: Mapping = {"persist-credentials": False, "fetch-depth": depth}
    if matrix.ci.submodules:
        inputs["submodules"] = "recursive"
    return {"name": "Check out", **use("actions/checkout", inputs)}


def tools(matrix: Matrix) -> list[Mapping]:
    uv = {
        "version": UV_VERSION,
        "enable-cache": False,
        "tool-dir": "${{ runner.temp }}/tools",
        "tool-bin-dir": "${{ runner.temp }}/bin",
    }
    # Without --reinstall-package, uv's cache may answer with an earlier commit's build of a path.
    command = f"uv tool install --python {matrix.ci.python} --reinstall-package attn-qa"
    command += " --with-executables-from nox"
    install: Mapping
    if matrix.ci.install:
        first, *others = matrix.ci.install
        words = [*(f"--with={other}" for other in others), "--", first]
        install = {"run": f"{command} {literal(shlex.join(words))}"}
    else:
        advice = "set ci.install in the matrix to the git URL or wheel of attn-qa"
        install = {
            "env": {"ATTN_QA_INSTALL": "${{ vars.ATTN_QA_INSTALL }}"},
            "run": f'{command} -- "${{ATTN_QA_INSTALL:?{advice}}}"',
        }
    return [
        {"name": "Keep environments outside the checkout", "run": _FOLDERS},
        {"name": "Install uv", **use("astral-sh/setup-uv", uv)},
        {"name": "Install attn-qa and nox", **install},
    ]


def use(action: str, inputs: Mapping) -> Mapping:
    return {"uses": f"{action}@{ACTIONS[action][0]}", "with": inputs}

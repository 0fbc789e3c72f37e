"""Both distributions, from a wheel and from a git URL, outside the checkout."""

import shutil

import pytest
from ci_project import commit_all, git, write_files

from attn_qa.matrix import load
from attn_qa.results import read_result

ROUTES = pytest.mark.parametrize("route", ["wheel", "git"])
# The example's own kernel needs a GPU and the real FA4.
STAND_INS = {
    "packed_attention/kernel.py": "from flash_attn.cute import flash_attn_func as attend\n",
    "tests/test_kernel.py": "from packed_attention.kernel import attend\ndef test_it(): assert attend(1)\n",
    "bin/nvidia-smi": "#!/bin/sh\necho '0, GPU-0, Card, 9.0, 580.1'\n",
}


def files_in(package):
    return {
        path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"
    }


@ROUTES
@pytest.mark.parametrize(
    ("name", "source", "options"), [("attn", "attn", ["--no-deps"]), ("attn-qa", "qa/attn_qa", [])]
)
def test_every_file_and_the_command_are_installed(user, route, name, source, options):
    commands = user.install(name, route, *options)  # attn's dependency is torch, which these tests lack.
    package = user.repository / source
    (installed,) = commands.parent.glob(f"lib/*/site-packages/{package.name}")
    assert files_in(installed) == files_in(package)
    assert f"from {package.name}.cli import main" in (commands / name).read_text()
    assert (installed / "cli.py").is_file()


@ROUTES
def test_init_takes_a_project_that_calls_fa4_to_a_witnessed_suite(user, route, tmp_path):
    commands = user.install("attn-qa", route)
    root = shutil.copytree(user.checkout / "examples" / "direct_fa4", tmp_path / "project")
    write_files(root, STAND_INS)
    (root / "bin" / "nvidia-smi").chmod(0o755)
    user.run(commands / "attn-qa", "init", "--runner=gpu", cwd=root).succeeded("nox -s l3_fa4")
    commit_all(root)

    path = f"{root / 'bin'}:{user.variables['PATH']}"
    user.run(commands / "nox", "-s", "l3_fa4", cwd=root, PATH=path).succeeded()
    result = read_result(root / ".nox" / "results" / "l3_fa4.sm90_up.json")
    assert result.calls_by_test == {"tests/test_kernel.py::test_it": {"fa4 forward": 1}}
    assert result.environments[0].versions["torch"] == "2.11.0"
    assert "attn" not in result.environments[0].versions
    user.run(commands / "attn-qa", "gate", ".nox/results", cwd=root).succeeded("Gate passed")

    install = load(root / "matrix.yaml").ci.install
    if route == "git":
        commit = git(user.repository, "rev-parse", "HEAD")
        assert install == (f"attn-qa @ git+{user.repository.as_uri()}@{commit}#subdirectory=qa",)
    else:
        assert (install, len(list(root.glob("envs/attn_qa-*.whl")))) == ((), 1)

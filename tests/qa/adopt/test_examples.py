"""The example matrix says what its README does."""

import shutil
from pathlib import Path

from init_project import checked

from attn_qa.envs.lock.inputs import read_inputs
from attn_qa.matrix import load

EXAMPLE = Path(__file__).parents[3] / "examples" / "transformer_engine"


def test_each_of_transformer_engines_architectures_owns_one_newer_generation():
    matrix = load(EXAMPLE / "matrix.yaml")
    owners = {
        (suite.level, matrix.generation(suite), *suite.architectures, suite.context_parallel)
        for suite in matrix.suites.values()
        if not suite.verify
    }
    assert owners == {
        ("L0", "fa2", "sm80_up", False),
        ("L1", "fa2", "sm80_up", True),
        ("L3", "fa3", "sm90", False),
        ("L3", "fa3", "sm90", True),
        ("L3", "fa4", "blackwell", False),
    }


def test_both_generations_on_hopper_are_verified_beside_fused_attention():
    matrix = load(EXAMPLE / "matrix.yaml")
    verified = [suite for suite in matrix.suites.values() if suite.verify]
    assert [matrix.generation(suite) for suite in verified] == ["fa3", "fa4"]
    for suite in verified:
        assert (suite.architectures, suite.witness, suite.allowed_unverified) == (("sm90",), ("te",), ())
    assert sum(suite.min_passed for suite in verified) >= 150


def test_each_environment_holds_one_release_of_transformer_engine():
    for name, environment in load(EXAMPLE / "matrix.yaml").environments.items():
        asked = {item.name: item for item in read_inputs(EXAMPLE / "envs" / f"{name}.in").requirements}
        (binding,) = (item for item in environment.external if item.name == "transformer-engine-torch")
        assert asked["transformer-engine"].specifier == f"=={binding.version}"
        assert {"pytest", "pytest-xdist"} <= asked.keys()


def test_init_completes_the_example_and_keeps_it(init, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    tests = {test: "" for suite in load("matrix.yaml").suites.values() for test in suite.owned_tests}
    init(tests).succeeded("kept matrix.yaml", "kept envs/fa4.in", "wrote noxfile.py", "attn-qa lock")
    assert checked().hash == load(EXAMPLE / "matrix.yaml").hash

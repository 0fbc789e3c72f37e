"""Small projects, and what init makes of them."""

from attn_qa.matrix import load

FA4_TEST = {"tests/test_a.py": "from flash_attn.cute import flash_attn_func\n"}
PLAIN_TEST = "def test_it(): pass\n"


def pyproject(*dependencies, rest=""):
    table = f'[project]\nname = "mine"\nversion = "1"\ndependencies = {list(dependencies)}'
    return {"pyproject.toml": f"{table}\n{rest}"}


def checked():
    return load("matrix.yaml", check_tests=True)


def asked(root, environment):
    return (root / "envs" / f"{environment}.in").read_text().splitlines()


def owned():
    return {name: list(suite.owned_tests) for name, suite in checked().suites.items()}

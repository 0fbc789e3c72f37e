"""A matrix with locks in a git repository, and results for it, for the tests of the CI commands."""

import copy
import os
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import yaml

from attn_qa import cli, envs
from attn_qa.matrix import load
from attn_qa.model.result import Result
from attn_qa.results import result_path, write_result

MATRIX = {
    "version": 1,
    "architectures": {
        "cpu": {},
        "h100": {"capability": "==9.0", "runner": ["self-hosted", "h100"]},
        "b200": {"capability": ">=10.0", "runner": "none"},
    },
    "environments": {"plain": {"generation": "none"}, "fa4": {"generation": "fa4"}},
    "suites": {
        "l0": {"level": "L0", "environment": "plain", "architectures": ["cpu"], "tests": ["tests/cpu"]},
        "l3": {
            "level": "L3",
            "environment": "fa4",
            "architectures": ["h100", "b200"],
            "tests": ["tests/gpu"],
            "min_passed": 3,
            "directions": ["forward", "backward"],
        },
    },
    "ci": {"install": ["./qa"]},
}
PINS = {"plain": {"torch": "2.11.0"}, "fa4": {"torch": "2.11.0", "flash-attn-4": "4.0.0b43"}}
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
H100 = {"name": "NVIDIA H100", "capability": "9.0"}


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit_all(folder):
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Change")
    return git(folder, "rev-parse", "HEAD")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def store(result, folder):
    path = result_path(folder, result.key)
    write_result(result, path)
    return path


@dataclass
class Output:
    code: int
    text: str

    def succeeded(self, *phrases):
        assert self.code == 0, self.text
        return self._says(phrases)

    def failed(self, *phrases):
        assert self.code == 1, self.text
        return self._says(phrases)

    def _says(self, phrases):
        for phrase in phrases:
            assert phrase in self.text, self.text
        return self.text


def attn_qa(capsys, *arguments):
    capsys.readouterr()
    code = cli.main([os.fspath(argument) for argument in arguments])
    return Output(code, "".join(capsys.readouterr()))


class CiProject:
    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys
        self.results = root.parent / "downloaded"
        self.matrix = copy.deepcopy(MATRIX)
        for name, pins in PINS.items():
            self.lock(name, pins)
        self.commit()

    def lock(self, name, pins):
        lines = [f"{package}=={version} --hash=sha256:{'0' * 64}\n" for package, version in pins.items()]
        write_files(self.root, {f"envs/{name}.txt": "".join(lines)})

    def save(self):
        write_files(self.root, {"matrix.yaml": yaml.safe_dump(self.matrix, sort_keys=False)})

    def commit(self):
        self.save()
        self.head = commit_all(self.root)
        return self.head

    def run(self, *arguments):
        return attn_qa(self._capsys, *arguments, "--matrix", self.root / "matrix.yaml")

    def gate(self, *arguments):
        return self.run("gate", self.results, *arguments)

    def result(self, suite, architecture, *, minute=0, folder=None, **changes):
        """Write the result of a good run, but for `changes`."""
        matrix = load(self.root / "matrix.yaml").for_variant(changes.get("variant"))
        record = matrix.suites[suite]
        fields = {
            "suite": suite,
            "architecture": architecture,
            "generation": matrix.generation(record),
            "status": "passed",
            "commit": self.head,
            "matrix_hash": matrix.hash,
            "started": NOON,
            "finished": NOON + timedelta(minutes=minute),
            "command": f"nox -s {suite}",
            "gpus": [] if architecture == "cpu" else [H100],
            "environments": [
                {
                    "name": name,
                    "lock_hash": envs.lock_hash(matrix, name),
                    "python": "3.12.3",
                    "versions": pins,
                }
                for name, pins in PINS.items()
                if name in record.environment
            ],
            "counts": {"collected": 5, "passed": 5},
            "kernel_calls": [
                {"kernel": kernel, "direction": direction, "calls": 7}
                for kernel in matrix.witnessed_kernels(record)
                for direction in record.directions
            ],
        }
        return store(Result.model_validate(fields | changes), folder or self.results)

    def divide(self):
        """Give l3 two variants and two shards. Returns the changes that make each job's result."""
        self.matrix["environments"]["fa4"]["vary"] = {"torch": ["2.10.0", "2.11.0"]}
        self.matrix["suites"]["l3"]["shards"] = 2
        for version in ("2.10.0", "2.11.0"):
            self.lock(f"fa4.torch-{version}", PINS["fa4"] | {"torch": version})
        self.commit()
        return [
            {
                "variant": f"torch-{version}",
                "shard": f"{number}/2",
                "parts": [{"run": "", "collection": "same", "collected": 2, "tests": [f"test_{number}"]}],
            }
            for version in ("2.10.0", "2.11.0")
            for number in (1, 2)
        ]

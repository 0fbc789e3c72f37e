"""Write a script that repeats a finding with nothing but torch and the kernel's library."""

import ast
import functools
import math
import re
from importlib import resources

from attn_qa import files
from attn_qa.fuzz.records import Finding, Row, Search
from attn_qa.witness.fuzzing import program
from attn_qa.witness.fuzzing.case import Case
from attn_qa.witness.fuzzing.subject import Subject

_HEADER = "# Written by attn-qa fuzz."
SCRIPT = files.Kind("a script of `attn-qa fuzz`", files.holding(rb"\A" + re.escape(_HEADER).encode()))
_STANDARD = {
    "contextlib.": "import contextlib",
    "faulthandler.": "import faulthandler",
    "math.": "import math",
    "sys.": "import sys",
    "Callable[": "from collections.abc import Callable",
    "Iterator[": "from collections.abc import Iterator",
    "Any]": "from typing import Any",
}
_HANG_SECONDS = 180
_MOST_BOUNDS, _LARGEST = 8, 1e30


def write(finding: Finding, search: Search, subject: Subject, device: str) -> str:
    case = Case.of(finding.case)
    functions, steps = [], []
    for number, earlier in enumerate(map(Case.of, finding.earlier), 1):
        inputs, run = f"earlier_inputs_{number}", f"earlier_run_{number}"
        functions += [program.inputs(earlier, device, inputs), program.run(earlier, subject, run)]
        steps.append(f"{run}(**{inputs}())")
    functions += [program.inputs(case, device), program.run(case, subject)]
    if finding.fault.row or finding.fault.symptom == "biased dropout":
        functions.append(program.adjust(case, subject))
    steps += ["t = inputs()", f"guards = {'fenced_holes(t)' if case.poison else '[]'}"]
    own = "\n\n".join([*functions, "\n".join([*steps, *_check(finding, case, device)]) + "\n"])
    code = "\n\n".join([*_helpers(own), own])
    stack = ", ".join(f"{name} {version}" for name, version in search.versions.items())
    notes = [
        f"{search.kernel}: {finding.title}",
        *finding.fault.detail.splitlines(),
        f"Seen with {stack} on {search.device}.",
        "It exits with status 0 once the fault is gone.",
    ]
    comments = "\n".join([_HEADER, *(f"# {ascii(note)[1:-1]}" for note in notes)])
    standard = "\n".join(line for mark, line in _STANDARD.items() if mark in code)
    return (
        f"{comments}\n\n{standard}\n\nimport torch\nfrom torch import Tensor\n{subject.imports}\n\n\n{code}"
    )


def _check(finding: Finding, case: Case, device: str) -> list[str]:
    fault, wait = finding.fault, ["torch.cuda.synchronize()"] if device == "cuda" else []
    if fault.row:
        return _against_float64(fault.row, case)
    if fault.check:
        return [
            f"is_broken = {fault.check}",
            f'print("{fault.symptom}:", is_broken)',
            "sys.exit(int(is_broken))",
        ]
    if fault.symptom == "biased dropout":
        return _mean_against_float64(case)
    if fault.symptom == "stray write":
        return [
            "before = checksums(t, guards)",
            "answers = run(**t)",
            "is_changed = checksums(t, guards) != before",
            'print("memory has changed:", is_changed)',
            "sys.exit(int(is_changed))",
        ]
    alarm = [f"faulthandler.dump_traceback_later({_HANG_SECONDS}, exit=True)"] * (fault.symptom == "hang")
    if fault.symptom == "wrong shape":
        expected = (
            f'{{"out": {case.shape("dout")}, "dq": t["q"].shape, "dk": t["k"].shape, "dv": t["v"].shape}}'
        )
        wait.append(f"assert all(x.shape == {expected}.get(name, x.shape) for name, x in answers.items())")
    return [*alarm, "answers = run(**t)", *wait, 'print("the call returned")']


def _against_float64(row: Row, case: Case) -> list[str]:
    of_keys = row.answer in ("dk", "dv")
    key_head, head = (row.head, 0) if of_keys else divmod(row.head, case.group)
    answer = 'answers["lse"].mT[..., None]' if row.answer == "lse" else f'answers["{row.answer}"]'
    return [
        "answers = run(**t)",
        f"sequence, position, head = {row.sequence}, {row.position}, {row.head}",
        f'rows = rows_of(t, "{"k" if of_keys else "q"}", sequence)',
        f"actual = {answer}[..., head, :][rows][position].double()",
        f"reference = in_float64(t, sequence, {key_head}, {program.scale(case)}, adjusting(t, sequence))",
        f'exact = reference["{row.answer}"][position, {head}]',
        "error = torch.where(actual.isinf() & exact.isinf(), 0, actual - exact).norm().item()",
        f'print(f"{row.answer}: error {{error:.3g}} in a row of norm {{exact.norm().item():.3g}}")',
        f"sys.exit(0 if error <= {_limit(row, case):.3g} else 1)",
    ]


def _limit(row: Row, case: Case) -> float:
    """A script's reference is plainer than the verifier's, so this lies between the bound and the error."""
    if case.dropout and row.answer != "lse":  # The row need only be finite.
        return _LARGEST
    widest = _MOST_BOUNDS * row.bound
    return widest if row.error is None else min(widest, math.sqrt(row.error * row.bound))


def _mean_against_float64(case: Case) -> list[str]:
    scale = program.scale(case)
    return [
        'out, ratios = run(**t)["out"], []',
        f"for sequence in range({case.batch}):",
        '    rows = rows_of(t, "q", sequence)',
        f"    for key_head in range({case.kv_heads} if len(rows[0]) else 0):",
        f"        reference = in_float64(t, sequence, key_head, {scale}, adjusting(t, sequence))",
        f'        actual, exact = out[rows].split({case.group}, 1)[key_head], reference["out"]',
        "        ratios += ((actual * exact).sum((0, 2)) / exact.square().sum((0, 2))).tolist()",
        'print("each head\'s output, over the plain one:", ratios)',
        "sys.exit(int(any(abs(ratio - 1) > 0.2 for ratio in ratios)))",
    ]


def _helpers(code: str) -> list[str]:
    """The source of each function of the kit that `code` needs."""
    needed: set[str] = set()
    while more := {name for name in _kit() if name not in needed and re.search(rf"\b{name}\(", code)}:
        needed |= more
        code += "".join(_kit()[name] for name in more)
    return [source for name, source in _kit().items() if name in needed]


@functools.cache
def _kit() -> dict[str, str]:
    text = resources.files("attn_qa.witness.fuzzing").joinpath("kit.py").read_text(encoding="utf-8")
    lines = text.splitlines(keepends=True)
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return {
        node.name: "".join(lines[node.lineno - len(node.decorator_list) - 1 : node.end_lineno])
        for node in functions
    }

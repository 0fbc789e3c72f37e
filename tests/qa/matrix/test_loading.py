import codecs

import jsonschema
import pytest
import yaml

from attn_qa import cli
from attn_qa.matrix import MatrixError, load, loads
from attn_qa.matrix.schema import json_schema

SMALL = """\
version: 1
architectures:
  cpu: {}
  h100: {capability: "==9.0"}
environments:
  plain: {generation: none}
  fa3: {generation: fa3}
  fa4: {generation: fa4}
suites:
  one:
    level: L0
    environment: plain
    architectures: [cpu]
    tests: [tests]
"""
ANCHORED = SMALL.replace("    level: L0\n", "    <<: [*first, *second]\n").replace(
    "suites:", "x-first: &first {level: L0, tests: [other]}\nx-second: &second {level: L3}\nsuites:"
)
SAVED = {
    "CRLF": SMALL.replace("\n", "\r\n").encode(),
    "BOM": codecs.BOM_UTF8 + SMALL.encode(),
    "UTF-16": SMALL.encode("utf-16"),
    "comments": ("# é\n---\n" + SMALL.replace("\n", "  # note\n")).encode(),
    "merge keys": ANCHORED.encode(),
    "trailing slash": SMALL.replace("[tests]", "[./tests/]").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_means_the_same(tmp_path, content):
    path = tmp_path / "matrix.yaml"
    path.write_bytes(content)
    assert load(path).model_dump() == loads(SMALL).model_dump()
    assert load(path).hash == loads(SMALL).hash


def test_the_hash_follows_the_meaning():
    assert loads(SMALL + "    min_passed: 2\n").hash != loads(SMALL).hash


def plus(*lines):
    return SMALL + "".join(f"    {line}\n" for line in lines)


def on(level, environment, *lines):
    return plus(*lines).replace("L0", level).replace("environment: plain", f"environment: {environment}")


PROBLEMS = [
    (plus("min_pased: 3"), ":15: suites.one.min_pased: unknown field", "did you mean min_passed?"),
    (plus("name: other"), ":15: suites.one.name: unknown field", "level"),
    (plus("steps: [{test: [a]}]"), ":15: suites.one.steps[0].test: unknown field", "did you mean tests?"),
    (SMALL + "ci: {Install: [.]}", ":15: ci.Install: unknown field", "did you mean install?"),
    (plus("tests: [other]"), ":15: suites.one.tests: given twice", "line 14"),
    (plus("timeout: 1:30"), ":15: suites.one.timeout: YAML reads 1:30 as int", "plain digits"),
    (plus("timeout: 010"), ":15: suites.one.timeout: YAML reads 010", "plain digits"),
    (plus("timeout: true"), ":15: suites.one.timeout: found True", "a whole number"),
    (plus("min_passed: 0"), ":15: suites.one.min_passed: found 0", "greater than or equal to 1"),
    (plus("variables: {FLAG: off}"), ":15: suites.one.variables.FLAG: YAML reads off as bool", '"off"'),
    (plus("variables: {FLAG: TRUE}"), ":15: suites.one.variables.FLAG: found True", "quotes"),
    (plus("variables: {A-B: x}"), ":15: suites.one.variables.A-B: found 'A-B'", "a variable name"),
    (plus("args:"), ":15: suites.one.args: has no value", "remove it"),
    (plus("args: -x"), ":15: suites.one.args: found '-x'", "a list"),
    (plus("args: !!binary aGk="), ":15: suites.one.args: found the tag", "quote"),
    (plus("allowed_skips: ['']"), ":15: suites.one.allowed_skips[0]: found ''", "one line of text"),
    (plus("concessions: [extra_args]"), ":15: suites.one.concessions[0]", "image_torch"),
    (plus("gpus: 2"), ":15: suites.one.gpus", "capability"),
    (plus("steps: [{tests: [a]}]"), ":14: suites.one.tests: would never run", "add a step"),
    (plus("args: *absent"), ":15: suites.one.args: *absent", "&absent"),
    (plus("args: &loop [*loop]"), ":15: suites.one.args[0]: *loop", "&loop"),
    (SMALL + "---\nversion: 1\n", ":15: a second YAML document", "expected one"),
    (SMALL.replace("  cpu", "\tcpu"), ":3: not YAML", "no tabs"),
    (f"```yaml\n{SMALL}```\n", ":1: not YAML", "Markdown code fence"),
    (SMALL.replace("version: 1", "version:\xa01"), ":2: not YAML", "no-break spaces"),
    (SMALL.replace("version: 1", "version: '1'"), ":1: version: found '1'", "without quotes"),
    (SMALL.replace("none}", "none, python: 3.10}"), ":6: environments.plain.python: YAML reads", '"3.10"'),
    (SMALL.replace("generation: fa3", "generation: FA3"), ":7: environments.fa3.generation", "mean fa3?"),
    (SMALL.replace('"==9.0"', "sm90"), ":4: architectures.h100.capability", '">=10.0"'),
    (SMALL.replace("[cpu]", "[H100]"), ":13: suites.one.architectures: no architecture", "mean h100?"),
    (SMALL.replace("[cpu]", "[cpu, cpu]"), ":13: suites.one.architectures", "listed twice"),
    (SMALL.replace("[cpu]", "[]"), ":13: suites.one.architectures", "at least one"),
    (SMALL.replace("[tests]", "[../tests]"), ":14: suites.one.tests[0]", "inside the matrix's folder"),
    (SMALL.replace("    level: L0\n", ""), ":10: suites.one.level: missing", "required"),
    (SMALL.replace("one:", "here:"), ":10: suites.here: nox already has", "another name"),
    (SMALL.replace("one:", "a/b:"), ":10: suites.a/b", "letters"),
    (SMALL.replace("version: 1", "version: 2"), ":1: version: found 2", "reads version 1"),
    (SMALL.replace("version: 1", "version: true"), ":1: version: found True", "reads version 1"),
    (SMALL.encode().replace(b"L0", b"L\xe9"), ":11: ", "expected UTF-8"),
    ("", ":1: the file is empty", "version: 1"),
    ("- a", ":1: expected a mapping", "suites"),
    (on("l0", "plain"), ":11: suites.one.level: no level is named l0", "did you mean L0?"),
    (on("L0", "fa3"), ":12: suites.one.environment: L0 may not use fa3", "none, fa2"),
    (on("L1", "fa4"), ":12: suites.one.environment: L1 may not use fa4", "none, fa2, fa3"),
    (on("L1", "fa4") + "levels: {L1: {when: [nightly]}}", ":12: suites.one.environment: L1 may not", "fa3"),
    (on("L3", "[fa3, fa4]"), ":12: suites.one.environment: fa3 is fa3, fa4 is fa4", "one generation"),
    (on("L3", "fa4", "context_parallel: true"), ":15: suites.one.context_parallel", "levels.L3.fa4_with_cp"),
    (on("L3", "fa4", "witness: [fa3]"), ":15: suites.one.witness: fa3 cannot run", "cudnn"),
]


@pytest.mark.parametrize(("text", "place", "advice"), PROBLEMS, ids=[place for _, place, _ in PROBLEMS])
def test_a_problem_names_its_place_and_what_is_accepted(text, place, advice):
    with pytest.raises(MatrixError) as raised:
        loads(text)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"matrix.yaml{place}")
    assert advice in line


def laughs(form):
    levels = [f"x-{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 15)]
    return "\n".join(["x-0: &a0 {k: v}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SMALL + "#" * 1_000_000, "limit of 1 MB"),
        (laughs("[{}]"), "past 200,000 values"),
        (laughs("{{k: [{}]}}"), "past 200,000 values"),
        ("- " * 400_000, "nested more than 20"),
    ],
    ids=["large", "aliases", "aliases in mappings", "deep"],
)
def test_limits(text, cause):
    with pytest.raises(MatrixError, match=cause):
        loads(text)


def test_when_comes_from_the_suite_then_the_level_then_the_hardware():
    def when(text):
        matrix = loads(text)
        return matrix.when(matrix.suites["one"])

    on_gpu = on("L3", "fa3").replace("[cpu]", "[h100]")
    assert "pull_request" in when(on("L3", "fa3"))
    assert "pull_request" in when(on_gpu.replace("L3", "L1"))
    assert when(on_gpu) == ("label", "merge_queue", "nightly", "manual")
    assert when(on_gpu + "levels: {L3: {when: [nightly]}}") == ("nightly",)
    assert when(on_gpu + "    when: [manual]\nlevels: {L3: {when: [nightly]}}") == ("manual",)


def test_check_finds_test_files_without_a_suite_and_suites_without_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check"]) == 1
    assert "attn-qa init" in capsys.readouterr().err
    (tmp_path / "matrix.yaml").write_text(SMALL.replace("[tests]", "[tests/own]"))
    (tmp_path / "tests/owner").mkdir(parents=True)
    stray = tmp_path / "tests/owner/test_stray.py"
    stray.touch()
    assert cli.main(["check"]) == 1
    errors = capsys.readouterr().err
    assert "matrix.yaml:14: suites.one.tests: tests/own does not exist" in errors
    assert "no suite owns tests/owner/test_stray.py" in errors
    stray.parent.rename("tests/own")
    for name in (".ipynb_checkpoints/test_copy.py", "env/pyvenv.cfg", "env/test_theirs.py"):
        (tmp_path / "tests" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "tests" / name).touch()
    assert cli.main(["check"]) == 0


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (ANCHORED + "    args: [-n, 8]\n    variables: {FLAG: 1}", True),
        (on("L0", "[plain]"), True),
        (plus("name: other"), False),
        (plus("when:"), False),
        (plus("min_passed: 0"), False),
        (SMALL.replace("[cpu]", "[]"), False),
        (SMALL.replace("generation: fa3", "generation: fa5"), False),
    ],
)
def test_the_schema_agrees_with_the_loader(text, valid):
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(yaml.safe_load(text)) == valid


def test_schema_check_prints_the_difference(tmp_path, capsys):
    path = tmp_path / "schema.json"
    assert cli.main(["schema", str(path)]) == cli.main(["schema", "--check", str(path)]) == 0
    path.write_text(path.read_text().replace('"min_passed"', '"minimum"'))
    assert cli.main(["schema", "--check", str(path)]) == 1
    assert '+        "min_passed"' in capsys.readouterr().out

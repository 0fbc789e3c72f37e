import codecs
import cProfile
import json
import pstats

import pytest
from ci_project import MATRIX, PINS

START, END = "<!-- attn-qa table: start -->", "<!-- attn-qa table: end -->"


def test_the_plan_lists_each_job_and_queues_none_without_a_runner(project):
    plan = json.loads(project.run("plan", "--json").succeeded())
    assert [(job["command"], job["runner"], job["when"][0]) for job in plan["jobs"]] == [
        ("nox -s l0", ["ubuntu-latest"], "pull_request"),
        ("nox -s l3", ["self-hosted", "h100"], "label"),
    ]
    assert [job["id"] for job in plan["not_covered"]] == ["l3--b200"]
    assert "l3" not in project.run("plan", "--event", "pull_request").succeeded("nox -s l0")
    project.run("plan", "--event", "label").succeeded("nox -s l0", "nox -s l3", "not covered")


def test_the_plan_holds_all_that_another_system_needs_for_a_job(project):
    project.matrix["architectures"]["h100"] |= {"launcher": ["srun", "-J", "a b"], "variables": {"A": "1"}}
    project.matrix["ci"]["secrets"] = {"HF_TOKEN": ["l3"]}
    project.divide()
    plain, *divided = json.loads(project.run("plan", "--json").succeeded())["jobs"]
    assert (plain["variant"], plain["shard"], plain["secrets"], plain["launcher"]) == (None, None, [], [])
    assert len({job["id"] for job in divided}) == 4
    last = divided[-1]
    assert (last["variant"], last["shard"], last["secrets"]) == ("torch-2.11.0", "2/2", ["HF_TOKEN"])
    assert last["command"] == "ATTN_QA_VARIANT=torch-2.11.0 ATTN_QA_SHARD=2/2 srun -J 'a b' nox -s l3"
    assert last["variables"].items() >= {"A": "1", "ATTN_QA_ARCHITECTURE": "h100"}.items()
    project.run("plan").succeeded(last["command"])


def test_another_system_gets_only_the_runner_labels_that_the_matrix_names(project):
    project.matrix["ci"]["workflow"] = "none"
    project.matrix["architectures"]["b200"] = {"capability": ">=10.0"}
    project.save()
    jobs = json.loads(project.run("plan", "--json").succeeded())["jobs"]
    assert [job["runner"] for job in jobs] == [[], ["self-hosted", "h100"], []]
    assert "ubuntu" not in project.run("plan").succeeded()


def test_the_tables_say_what_a_suite_owns_where_it_runs_and_with_which_versions(project):
    project.run("table").succeeded()
    assert set((project.root / "README.md").read_text().splitlines()) >= {
        "| `l3` | L3 | h100, b200 | FA4 | `tests/gpu` | label, merge queue, nightly, manual |",
        "| h100 | H100 or H200 | `==9.0` | covered |",
        "| b200 | B200 or newer | `>=10.0` | not covered: no runner |",
        "| `fa4` | `l3` | flash-attn-4 4.0.0b43, torch 2.11.0 |",
    }


def test_the_environments_leave_the_readme_only_for_a_page_that_asks_for_them(project):
    readme, pins = project.root / "README.md", project.root / "docs/reference/pins.md"
    pins.parent.mkdir(parents=True)
    pins.write_text("My own pins\n")
    project.run("table").succeeded()
    assert "4.0.0b43" in readme.read_text()
    assert pins.read_text() == "My own pins\n"

    pins.write_text("<!-- attn-qa environments: start -->\n<!-- attn-qa environments: end -->\n")
    project.run("table").succeeded()
    assert "4.0.0b43" in pins.read_text()
    assert "4.0.0b43" not in readme.read_text()
    project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b44"})
    project.run("table", "--check").failed("pins.md is out of date")


def test_check_prints_the_difference_and_writes_nothing(project):
    project.run("table", "--check").failed("+| `l0`")
    assert not (project.root / "README.md").exists()
    project.run("table").succeeded()
    project.run("table", "--check").succeeded()
    project.lock("fa4", PINS["fa4"] | {"flash-attn-4": "4.0.0b44"})
    project.run("table", "--check").failed("-| `fa4`", "4.0.0b44", "run `attn-qa table`")
    assert "b44" not in (project.root / "README.md").read_text()


@pytest.mark.parametrize(("bom", "newline"), [(b"", "\n"), (codecs.BOM_UTF8, "\r\n")])
def test_the_rest_of_the_readme_is_kept_as_it_was_saved(project, bom, newline):
    readme = project.root / "README.md"
    before, after = (text.replace("\n", newline).encode() for text in (f"# Ü\n{START}\n", f"{END}\nend"))
    readme.write_bytes(bom + before + b"old" + newline.encode() + after)
    project.run("table").succeeded()
    saved = readme.read_bytes()
    assert saved.startswith(bom + before)
    assert saved.endswith(after)
    assert b"old" not in saved
    project.run("table", "--check").succeeded()


@pytest.mark.parametrize(
    "text", [f"{START}\nmine", f"{END}\nmine\n{START}", f"{START}\n{END}\n{START}\n{END}"]
)
def test_broken_markers_lose_nothing(project, text):
    (project.root / "README.md").write_text(text)
    project.run("table").failed("README.md:1: expected one line")
    assert (project.root / "README.md").read_text() == text


def test_an_environment_with_no_lock_says_so(project):
    (project.root / "envs" / "fa4.txt").unlink()
    project.run("table", "--check").failed("| `l3` | not locked |")


@pytest.mark.parametrize("command", [["plan", "--json"], ["table"]])
def test_work_grows_with_the_number_of_suites_and_no_faster(project, command):
    def calls(suites):
        project.matrix["suites"] = {f"suite{n}": MATRIX["suites"]["l3"] for n in range(suites)}
        project.save()
        with cProfile.Profile() as profile:
            project.run(*command).succeeded()
        return pstats.Stats(profile).total_calls

    calls(1)  # Imports must not pad the smaller count.
    assert calls(1000) <= 12 * calls(100)

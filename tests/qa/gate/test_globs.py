import copy
import itertools

import pytest
import yaml
from ci_project import MATRIX
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_qa.gate.losses import losses
from attn_qa.matrix import MatrixError, loads
from attn_qa.model import globs


def matrix(paths=(), ignored=(), suite="l3"):
    data = copy.deepcopy(MATRIX)
    data["suites"][suite]["paths"], data["ci"]["ignore_paths"] = list(paths), list(ignored)
    return loads(yaml.safe_dump(data))


@pytest.mark.parametrize(
    ("patterns", "matched", "missed"),
    [
        ("*.md", "a.md .md", "docs/a.md a.mdx amd"),
        ("**.md", "a.md docs/a.md", "a.md/b"),
        ("**/*.md", "a.md a/b/c.md", "a.MD"),
        ("src", "src src/a/b", "srcs/a a/src"),
        ("src/", "src/a", "src"),
        ("src/*", "src/a", "src/a/b"),
        ("src/**/a?.c", "src/a1.c src/x/y/a2.c", "src/a.c src/xa1.c"),
        ("fa[2-3]+.py", "fa2+.py", "fa4+.py fa22.py"),
        ("src !src/old src/old/keep", "src/a src/old/keep", "src/old/a"),
    ],
)
def test_what_a_glob_matches(patterns, matched, missed):
    found = [path for path in f"{matched} {missed}".split() if globs.matches(patterns.split(), path)]
    assert found == matched.split()


@pytest.mark.parametrize(
    "glob", ["/src", "./src", "src//a", "a/../b", "a\\b", "*.{c,h}", "a[", "[z-a]", "!a", "@(a)"]
)
def test_a_glob_that_would_silently_match_nothing_is_refused(glob):
    with pytest.raises(MatrixError, match=r"suites\.l3\.paths.*expected"):
        matrix([glob])


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        ("a b", "a", "l3: its paths are narrowed: b"),
        ("a", "", "l3: its paths are narrowed: a"),
        ("a/**", "a/** !a/b", "l3: its paths are narrowed: !a/b"),
        ("a !a/b a/b/c", "a a/b/c !a/b", "l3: its paths are narrowed: !a/b"),
        ("", "a", None),
        ("a b", "c b a", None),
        ("a/b/*.cu !a/b/old.cu", "a/**", None),
    ],
)
def test_narrowing_paths_needs_the_label(old, new, loss):
    assert losses(matrix(old.split()), matrix(new.split())) == [loss] * bool(loss)


def test_so_do_first_paths_for_a_suite_of_every_pull_request_and_ignoring_more():
    everywhere, narrowed = matrix(), matrix(["a"], suite="l0")
    assert losses(everywhere, narrowed) == [
        "l0: it ran on every pull request, and now only on those that change a"
    ]
    assert losses(narrowed, everywhere) == []
    less, more = matrix(ignored=["docs", "!docs/a"]), matrix(ignored=["docs"])
    assert losses(less, more) == ["ci.ignore_paths: more changes may go untested: !docs/a"]
    assert losses(more, less) == []


GLOBS = ["a", "a/", "a/*", "a/**", "a/b", "a/b/**", "**", "**/b", "*", "*/b", "ab", "a**", "a/*/a"]
FILES = ["/".join(names) for size in (1, 2, 3) for names in itertools.product(["a", "b", "ab"], repeat=size)]
LISTS = st.lists(st.sampled_from([*GLOBS, *(f"!{glob}" for glob in GLOBS)]), unique=True, max_size=4)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(LISTS.map(lambda rest: ["b/a", *rest]), LISTS, st.randoms())
def test_no_change_that_needs_no_label_loses_a_file(old, added, random):
    rest = list(dict.fromkeys(old[1:] + added[:1]))
    new = [old[0], *random.sample(rest, len(rest))[len(added) // 3 :]]
    if not losses(matrix(old), matrix(new)):
        assert all(globs.matches(new, path) for path in FILES if globs.matches(old, path))


@pytest.mark.parametrize("glob", GLOBS)
def test_a_folder_may_match_if_a_file_in_it_does(glob):
    for path in filter(lambda path: globs.matches([glob], path), FILES):
        names = path.split("/")
        assert all(
            globs.may_match_inside([glob], "/".join(names[:size])) for size in range(1, len(names) + 1)
        )

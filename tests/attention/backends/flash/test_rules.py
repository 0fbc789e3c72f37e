"""The table of known-bad FA4 stacks, from versions alone."""

import re
from pathlib import Path

import pytest

from attn.backends.flash import fa4_rules


def problem(fa4, dsl, quack):
    return fa4_rules.problem(dict(zip(fa4_rules.STACK, (fa4, dsl, quack), strict=True)))


@pytest.mark.parametrize(("dsl", "quack"), [("4.6.0", "0.6.1"), ("4.6.1", "0.6.2"), ("4.6.1+cu13", None)])
def test_the_dsl_releases_that_hang_are_refused_with_found_and_needed(dsl, quack):
    reason = problem("4.0.0b26", dsl, quack)
    assert f"flash-attn-4 4.0.0b26 needs nvidia-cutlass-dsl>=4.6.2, found nvidia-cutlass-dsl {dsl} " in reason
    assert "hangs on SM103" in reason


def test_the_release_with_the_fix_is_accepted():
    assert problem("4.0.0b26", "4.6.2", "0.6.4") is None


def test_a_quack_left_behind_is_named_with_its_cause():
    reason = problem("4.0.0b22", "4.6.0", "0.5.0")
    assert "quack-kernels 0.5.0 needs nvidia-cutlass-dsl<4.6, found nvidia-cutlass-dsl 4.6.0" in reason
    assert "AttributeError" in reason
    assert problem("4.0.0b22", "4.6.0", "0.6.1") is None


@pytest.mark.parametrize(
    ("fa4", "dsl", "refused"),
    [
        ("4.0.0b19", "4.5.3", False),
        ("4.0.0b24", "4.5.3", True),
        ("4.0.0b24", "4.6.0.dev0", False),
        ("4.0.0b26", "4.6.0.dev0", False),
        ("4.0.0b27", "4.6.0.dev0", True),
        ("4.0.0b24", "4.6.0", True),
        ("4.0.0b100", "4.6.1", True),
        ("4.0.0", "4.5.3", True),
        ("4.0.0b43+local", "4.10.0", False),
        ("4.0.0b15", "4.6.0.dev0", True),
        ("4.0.0b16", "4.6.0.dev0", False),
    ],
)
def test_where_the_dsl_ranges_end(fa4, dsl, refused):
    assert (problem(fa4, dsl, None) is not None) == refused


def test_every_broken_rule_is_told_at_once():
    reason = problem("4.0.0b11", "4.9.0", "0.6.5")
    assert "needs nvidia-cutlass-dsl<4.6" in reason
    assert "needs quack-kernels<0.6.5" in reason


@pytest.mark.parametrize("fa4", [None, "0.0.0", "built-from-source"])
def test_versions_that_say_nothing_are_left_to_the_import(fa4):
    assert problem(fa4, "4.9.0", "0.6.5") is None


def test_the_stack_that_the_doctor_recommends_is_the_one_that_the_suites_lock():
    lock = (Path(__file__).parents[4] / "envs" / "fa4.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", lock, re.MULTILINE))
    assert {name: pins[name] for name in fa4_rules.STACK} == fa4_rules.TESTED
    assert fa4_rules.problem(fa4_rules.TESTED) is None

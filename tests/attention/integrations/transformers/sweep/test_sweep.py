"""No model type is wrong, and each still does what the docs say."""

import json

import pytest
import transformers

from attention.integrations.transformers.sweep import compare, page, tiny

RECORDED = json.loads(page.RESULTS.read_text())
RENEW = "run `python -m attention.integrations.transformers.sweep.page --run` in tests/"


def without_reasons(result):
    """An error's words are the library's, and may change."""
    modes = {mode: outcome.partition(":")[0] for mode, outcome in result.get("modes", {}).items()}
    return sorted(result), modes


@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
def test_against_eager(model_type):
    result = compare.examine(model_type)
    assert page.WRONG not in result.get("modes", {}).values(), result
    assert without_reasons(result) == without_reasons(RECORDED["models"][model_type]), (result, RENEW)
    if "untried" in result:
        pytest.skip("the sweep cannot run this type")


def test_the_page_is_current():
    assert (RECORDED["transformers"], [*RECORDED["models"]]) == (
        transformers.__version__,
        tiny.MODEL_TYPES,
    ), RENEW
    assert page.PAGE.read_text() == page.render(RECORDED), RENEW


def test_nearly_all_that_are_compared_are_right():
    compared = [result for result in RECORDED["models"].values() if "modes" in result]
    assert sum(not page.faults(result) for result in compared) >= 0.95 * len(compared)


def test_an_ignored_window_is_found(monkeypatch):
    monkeypatch.setattr("attn.integrations.transformers.patterns._least", lambda side, other: None)
    assert compare.examine("mistral")["modes"]["dense"] == page.WRONG

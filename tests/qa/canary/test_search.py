from hypothesis import given, settings
from hypothesis import strategies as st

from attn_qa.canary.search import smallest_failing

ITEMS = range(12)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sets(st.sampled_from(ITEMS), min_size=1, max_size=4), min_size=1, max_size=4))
def test_of_several_causes_the_smallest_is_found(causes):
    found = smallest_failing(ITEMS, lambda items: any(cause <= set(items) for cause in causes))
    assert set(found) in causes
    assert len(found) == min(map(len, causes))


def test_one_cause_among_many_takes_few_runs():
    tried = set()

    def fails(items):
        tried.add(frozenset(items))
        return 41 in items

    assert smallest_failing(range(64), fails) == [41]
    assert len(tried) <= 7

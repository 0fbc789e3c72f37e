import pytest
from packed_attention.offsets import offsets


def test_offsets_are_prefix_sums():
    assert offsets([3, 0, 5]) == [0, 3, 3, 8]


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="negative"):
        offsets([3, -1])

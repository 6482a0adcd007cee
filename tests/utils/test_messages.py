import pytest

from hf_gpt1_lstm.utils.messages import format_count


@pytest.mark.parametrize(
    ("count", "plural", "expected"),
    [
        (0, "rows", "0 rows"),
        (1, "validation images", "1 validation image"),
        (1, "vocabulary entries", "1 vocabulary entry"),
        (1200, "rows", "1,200 rows"),
    ],
)
def test_format_count_inflects_noun(count, plural, expected):
    assert format_count(count, plural) == expected

import pytest

from planner.errors import InputError
from planner.sizes import format_count, parse_count, parse_size


@pytest.mark.parametrize("text", ["40G", "40GB", "40 GiB", "40g", " 40960M ", "40.0Gi"])
def test_one_size_has_many_spellings(text):
    assert parse_size(text) == 40 * 1024


@pytest.mark.parametrize("text", ["lots", "40", "-1G", "", "G", "40 GB each", "1e999G"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="such as 40G"):
        parse_size(text)


@pytest.mark.parametrize("text", ["100B", "0.1t", "1e11", "100,000,000,000", "100_000M"])
def test_one_count_has_many_spellings(text):
    assert parse_count(text) == 10**11


@pytest.mark.parametrize(
    ("count", "text"),
    [(1_678_053_376, "1.68B"), (999_700_000, "1.00B"), (45_000_000, "45.0M"), (12, "12")],
)
def test_counts_have_three_digits(count, text):
    assert format_count(count) == text

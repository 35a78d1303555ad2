import csv
import io

import pytest

from reports.spreadsheet import csv_text
from reports.table import to_csv
from tests.support.records import sweep, trial


def read(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_a_row_for_each_trial_with_its_scores_and_metrics():
    record = sweep(
        trial(0, scores={"throughput": 1200.5}, metrics={"eval_loss": 2.5}),
        trial(1, "device-oom", reason='needs "more", sorry\nreally'),
        objectives=("throughput",),
    )
    passed, failed = read(to_csv(record))
    assert passed["parameters"] == "1678053376"
    assert (passed["throughput"], passed["eval_loss"]) == ("1200.5", "2.5")
    assert (failed["reason"], failed["throughput"]) == ('needs "more", sorry\nreally', "")


def test_a_sweep_without_trials_still_has_its_columns():
    assert to_csv(sweep()).startswith("number,role,outcome")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", "  =1"])
def test_a_formula_stays_text(text):
    assert read(csv_text([{"reason": text}])) == [{"reason": f"'{text}"}]


def test_a_carriage_return_cannot_start_a_row():
    assert read(csv_text([{"reason": "50%\r=1+1"}])) == [{"reason": "50%\n=1+1"}]


def test_a_negative_number_stays_a_number():
    assert csv_text([{"error": -1.5}]) == "error\n-1.5\n"

"""The benchmarks' verdicts and statistics, and how their rows get into the manual."""

import pytest

from benchmarks import results


def test_a_median_beyond_the_target_is_a_miss_though_one_round_met_it():
    row = results.compared("A launch, s", [0.9, 1.2, 1.5], [1, 1, 1.1], "At most 1.0 x", below=1)
    assert str(row) == (
        "| A launch, s | 1.20 (0.90-1.50) | 1.00 (1.00-1.10) | 1.20 | At most 1.0 x: **MISSED** |"
    )


def test_a_row_may_have_no_baseline_and_no_target():
    met = results.compared("Notice, ms", [12.34], [], "Under 50", below=50)
    assert str(met) == "| Notice, ms | 12.3 |  |  | Under 50: met |"
    assert str(results.Row(title="A hang, s", trtd="5")) == "| A hang, s | 5 |  |  |  |"


def test_a_drift_that_both_sides_share_does_not_hide_a_loss():
    theirs = [500, 1000, 700, 900]
    ours = [each * ratio for each, ratio in zip(theirs, (0.83, 0.85, 0.84, 0.84), strict=True)]
    # The ratios' deviation is 0.00816, and t is 3.182 for four values.
    assert results.paired_ratio(ours, theirs) == pytest.approx((0.84, 0.827, 0.853), abs=5e-4)


def test_only_the_rows_that_were_measured_are_replaced():
    table = f"{results.HEADING}\n| B, s | kept |  |  |  |\n| A, s | old |  |  |  |\n"
    page = f"A, s\n\n{table}\n| Another table | trtd |\n|---|---|\n| A, s | kept |\n"
    rows = [results.Row(title="A, s", trtd="new"), results.Row(title="C, s", trtd="new")]
    assert results.with_rows(page, rows) == page.replace("old", "new")

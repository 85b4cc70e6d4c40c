import json

import numpy as np
import pytest

from hgru_gym.evaluation.slices import bins, slice_results
from hgru_gym.evaluation.statistics import METRICS, summarise
from hgru_gym.evaluation.targets import Targets
from tests.support import log_of, random_users


def sliced(log, ranks):
    return slice_results({"method": ranks}, Targets.of(log, log.sessions("test")), log)


@pytest.mark.parametrize("seeds", [(), (3,)])
def test_slices_add_up_to_the_totals(seeds):
    log = log_of(random_users(0, users=60, lengths=(1, 90)), 40)
    targets = Targets.of(log, log.sessions("test"))
    ranks = np.random.default_rng(0).integers(1, 22, (*seeds, len(targets.users)))
    total, slices = summarise(ranks, targets)["all"], sliced(log, ranks)
    assert json.loads(json.dumps(slices, allow_nan=False)) == slices
    for kind, rows in slices.items():
        assert 3 <= len(rows) <= 8
        assert [row["high"] for row in rows] == [*(row["low"] for row in rows[1:]), None]
        assert sum(row["targets"] for row in rows) == total["targets"]
        if kind != "position":
            assert sum(row["sessions"] for row in rows) == len(set(targets.sessions))
            assert sum(row["users"] for row in rows) == len(set(targets.users))
        for name in METRICS:
            summed = sum(row["targets"] * row["methods"]["method"][name] for row in rows)
            assert summed == pytest.approx(total[name] * total["targets"])


@pytest.mark.parametrize(
    ("kind", "value", "counts", "recall", "mrr"),
    [
        ("session_length", 3, (4, 2, 2), 3 / 4, (1 + 1 / 2 + 1 / 4) / 4),  # the outer users
        ("user_mean_session_length", 2.5, (2, 1, 1), 1 / 2, 1 / 2),  # the first
        ("history_length", 20, (6, 2, 2), 4 / 6, (1 / 5 + 1 + 1 / 2 + 1 / 4) / 6),  # the last two
        ("position", 2, (3, 3, 3), 1, (1 + 1 / 5 + 1 / 2) / 3),
    ],
)
def test_a_slice_matches_a_count_by_hand(kind, value, counts, recall, mrr):
    # No user's number is that of their test session, so mixing the two up would show.
    lengths = [(2, 3), (10, 10, 5), (20, 3)]
    log = log_of([[[0] * length for length in user] for user in lengths], 1)
    rows = sliced(log, np.array([1, 21, 5, 6, 1, 21, 2, 4]))[kind]
    (row,) = (row for row in rows if row["low"] <= value < (row["high"] or np.inf))
    assert (row["targets"], row["sessions"], row["users"]) == counts
    assert row["methods"]["method"]["recall@5"] == pytest.approx(recall)
    assert row["methods"]["method"]["mrr@5"] == pytest.approx(mrr)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([], []),
        ([7, 7], ["7+"]),
        ([0] * 50 + [12] * 50 + [100_000], ["0-9", "10+"]),
        ([2] * 9 + [3] * 9 + [4] * 9, ["2", "3", "4+"]),
        ([2.5] * 9 + [5.0] * 9, ["2-<5", "5+"]),
    ],
)
def test_bins_are_labelled_and_never_empty(values, labels):
    found = list(bins(np.array(values)))
    assert [row["label"].replace("\N{EN DASH}", "-") for row, _ in found] == labels
    assert all(len(chosen) for _, chosen in found)

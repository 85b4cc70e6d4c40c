"""Tied events are shuffled if a sort by item gave their order, and only then."""

import random
import zlib
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from tests.data.shorthands import extended

SORTS = {
    "text": lambda user, item: str(item),
    "number": lambda user, item: item,
    "descending": lambda user, item: -item,
    "hash": lambda user, item: zlib.crc32(f"{item}".encode()),
    "hash for each user": lambda user, item: zlib.crc32(f"{item * 7919}-{user}".encode() * user),
}


def daily_log(arrange, days=20):
    """Each of 20 users takes six items a day, in the order that `arrange` gives them."""
    generator, rows = random.Random(0), []
    for day in range(days):
        for user in range(1, 21):
            items = arrange(user, generator.sample(range(30), 6))
            rows += [(user, item, date(2024, 3, 1) + timedelta(day)) for item in items]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


def sorted_log(sort, days=20):
    return daily_log(lambda user, items: sorted(items, key=lambda x: SORTS[sort](user, x)), days)


def baskets(log):
    return [
        (int(log.user_ids[user]), [int(log.item_ids[item]) for item in log.session_items(session)])
        for session, user in enumerate(log.session_users)
    ]


def sorted_share(log, sort):
    keys = [[SORTS[sort](user, item) for item in items] for user, items in baskets(log)]
    return np.mean([np.less(one[:-1], one[1:]) for one in keys])


@pytest.mark.parametrize("sort", SORTS)
def test_ties_that_are_sorted_by_item_are_shuffled(sort):
    rows = sorted_log(sort)
    log, counts = prepare(rows, DataSettings())
    assert 0.45 < sorted_share(log, sort) < 0.55
    assert counts["ties_shuffled"] and "shuffled" in " ".join(counts["notices"])
    assert baskets(prepare(rows, DataSettings())[0]) == baskets(log)

    kept, counts = prepare(rows, DataSettings(shuffle_ties=False))
    assert sorted_share(kept, sort) == 1 and not counts["ties_shuffled"]
    assert [(u, sorted(x)) for u, x in baskets(kept)] == [(u, sorted(x)) for u, x in baskets(log)]


def test_the_thesis_protocol_keeps_the_files_order():
    log, counts = prepare(sorted_log("hash"), DataSettings(split="last-session"))
    assert sorted_share(log, "hash") == 1 and not counts["ties_shuffled"]
    assert "sorted by item" in " ".join(counts["notices"])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda user, items: items,
        lambda user, items: sorted(items) if items[0] % 5 else items,
        lambda user, items: [(items[0] + step) * 7 % 30 for step in range(6)],
    ],
    ids=["random", "a strong habit", "episodes"],
)
def test_a_real_order_stays(arrange):
    rows = daily_log(arrange)
    log, counts = prepare(rows, DataSettings())
    assert not counts["ties_shuffled"]
    assert baskets(log) == baskets(prepare(rows, DataSettings(shuffle_ties=False))[0])


@pytest.mark.parametrize(
    "orders",
    [
        {"regular": [random.Random(1).sample(range(99), 60)] * 3},
        {"regular": [random.Random(seed % 3).sample(range(20), 20) for seed in range(30)]},
        {f"tidy-{user}": [range(user, 300, 2)] for user in range(2)},
    ],
    ids=["a repeated order", "standing orders", "two sorted orders"],
)
def test_a_few_customers_are_no_evidence_of_a_sort(orders):
    others = {f"other-{user}": [[500 + user, 600 + user]] for user in range(2)}
    rows = [
        (user, item, 1_700_000_000 + 7200 * number + len(user))
        for user, own in (orders | others).items()
        for number, order in enumerate(own)
        for item in order
    ]
    _, counts = prepare(pl.DataFrame(rows, ["user", "item", "time"], orient="row"), DataSettings())
    assert not counts["ties_shuffled"]


@pytest.mark.parametrize(("sort", "days"), [("number", 8), ("hash", 90)])
def test_a_sort_shows_in_the_sessions_of_a_few_users(sort, days):
    rows = sorted_log(sort, days).filter(pl.col("user") <= 2)
    assert prepare(rows, DataSettings())[1]["ties_shuffled"]


def test_types_and_values_move_with_their_events():
    rows = sorted_log("hash").with_columns(price="item", type=pl.col("item") % 2)
    log, _ = prepare(rows, DataSettings(value_column="price"))
    items = np.array(log.item_ids, int)[log.items]
    assert np.array_equal(log.event_values, items)
    assert np.array_equal(np.array(log.type_names, int)[log.event_outcomes], items % 2)


def test_later_events_do_not_change_the_order_of_earlier_ones():
    short, long = (prepare(sorted_log("hash", days), DataSettings())[0] for days in (15, 20))
    assert baskets(long.keep_events(long.times <= short.times.max())) == baskets(short)


@pytest.mark.parametrize("shuffle_ties", [None, True])
def test_an_update_shuffles_only_the_new_events(shuffle_ties):
    settings = replace(DataSettings(), shuffle_ties=shuffle_ties)
    old, _ = prepare(sorted_log("hash", 10), settings)
    log, _ = extended(old, sorted_log("hash", 20), settings)
    is_old = log.times <= old.times.max()
    assert baskets(log.keep_events(is_old)) == baskets(old)
    assert 0.45 < sorted_share(log.keep_events(~is_old), "hash") < 0.55

"""`prepare` against a slow, plain reference."""

import json
import math
import random
from collections import Counter, defaultdict
from itertools import groupby

import numpy as np
import polars as pl
import pytest

from hgru_gym.data import blocks
from hgru_gym.data import prepare as prepare_module
from hgru_gym.data.log import Split
from hgru_gym.data.prepare import prepare
from hgru_gym.data.reading import source
from hgru_gym.data.sessions import stable_order
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError
from tests.data.shorthands import refusal, sessions_of, unfiltered

START = 1_700_000_000


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 37)


def reference_sessions(rows, settings):
    sessions = []
    for user in sorted({row["user"] for row in rows}):
        by_key, gaps, previous = defaultdict(list), 0, None
        for row in sorted((row for row in rows if row["user"] == user), key=lambda r: r["time"]):
            gaps += previous is not None and row["time"] - previous > settings.idle_minutes * 60
            previous = row["time"]
            by_key[row.get("session", gaps)].append(row)
        sessions += [
            {"user": user, "start": events[0]["time"], "events": events}
            for events in by_key.values()
        ]
    return sessions


def reference_filters(sessions, settings):
    support = Counter(event["item"] for session in sessions for event in session["events"])
    sessions = [
        s | {"events": [e for e in s["events"] if support[e["item"]] >= settings.min_item_events]}
        for s in sessions
    ]
    sessions = [s for s in sessions if len(s["events"]) >= settings.min_session_events]
    per_user = Counter(session["user"] for session in sessions)
    return [s for s in sessions if per_user[s["user"]] >= settings.min_user_sessions]


def reference_last_session(sessions, settings):
    """The sessions with their splits, and the items in order."""
    sessions = reference_filters(sessions, settings)
    for index, user in enumerate(sorted({session["user"] for session in sessions})):
        *training, last = [session for session in sessions if session["user"] == user]
        last["split"] = Split.TEST
        for number, session in enumerate(training):
            later = Split.VALID if index % 5 == 0 else Split.AGENT
            session["split"] = Split.ENVIRONMENT if number < len(training) * 8 // 10 else later
    support = support_of(s for s in sessions if s["split"] != Split.TEST)
    return sessions, sorted(support_of(sessions), key=lambda item: (-support[item], item))


def reference_forward(sessions, settings):
    starts = sorted(session["start"] for session in sessions if len(session["events"]) > 1)
    cuts = [
        min(starts, key=lambda time: abs(starts.index(time) - earlier * len(starts)))
        for earlier in np.array([0.8, 0.96, 1]) * (1 - settings.test_share)
    ]
    for session in sessions:
        session["split"] = sum(session["start"] >= cut for cut in cuts)
        end = [*cuts, math.inf][session["split"]]
        session["events"] = reference_choices([e for e in session["events"] if e["time"] < end])
    first, final = (
        support_of(reference_learnt(sessions, last, settings))
        for last in (Split.ENVIRONMENT, Split.VALID)
    )
    events = [event for session in sessions for event in session["events"]]

    def place(item):
        arrival = min(event["time"] for event in events if event["item"] == item)
        return -first[item], 0 if first[item] else -final[item], arrival, item

    return sessions, sorted(support_of(sessions), key=place)


def reference_choices(events):
    choices = []
    for _, run in groupby(events, lambda event: event["item"]):
        run = list(run)
        for previous, row in zip([run[0], *run], run, strict=False):
            if row["type"] == previous["type"] == run[0]["type"]:
                choices.append(dict(row))
                has_value = row["price"] is not None
                continue
            if row["type"] != choices[-1]["type"]:
                choices[-1]["outcome"] = row["type"]
            if not has_value and row["price"] is not None:
                choices[-1]["price"] = row["price"]
    return choices


def reference_learnt(sessions, last, settings):
    return reference_filters([s for s in sessions if s["split"] <= last], settings)


def support_of(sessions):
    return Counter(event["item"] for session in sessions for event in session["events"])


def items_of(log):
    sessions = range(len(log.session_times))
    return [[log.item_ids[item] for item in log.session_items(session)] for session in sessions]


def random_rows(seed, with_sessions):
    """Shuffled rows with many tied times, overlapping sessions and awkward ids."""
    generator = random.Random(seed)
    users = ["0", "007", "7", "é", str(2**53), str(2**53 + 1), *map(str, range(8, 16))]
    items = ["0", "01", "1", "+1", "b", "9999999", "10000000", *map(str, range(2, 120))]
    weights = [1 / rank for rank in range(1, len(items) + 1)]
    rows = []
    for user in users:
        for session in generator.sample(range(20), generator.randint(1, 12)):
            start = START + 600 * generator.randrange(200)
            chosen = generator.choices(items, weights, k=generator.randint(1, 6))
            for item in chosen + chosen[:1] * generator.randrange(6):
                row = {"user": user, "item": item, "time": start + 600 * generator.randrange(5)}
                row["type"] = generator.choice(["view", "view", "view", "cart", "buy"])
                row["price"] = generator.choice([None, generator.randrange(99) / 4])
                rows.append(row | {"session": session} if with_sessions else row)
    generator.shuffle(rows)
    return rows


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_sessions", [True, False])
@pytest.mark.parametrize("split", ["last-session", "time"])
def test_prepare_equals_the_reference(seed, with_sessions, split):
    rows = random_rows(seed, with_sessions)
    settings = DataSettings(
        min_item_events=1 + seed % 3,
        min_session_events=2 + seed % 2,
        min_user_sessions=3,
        split=split,
        test_share=0.3,
        value_column="price",
    )
    log, counts = prepare(pl.DataFrame(rows), settings)

    reference = reference_forward if split == "time" else reference_last_session
    expected, catalogue = reference(reference_sessions(rows, settings), settings)
    items = [[event["item"] for event in session["events"]] for session in expected]
    splits = [session["split"] for session in expected]
    assert [log.user_ids[user] for user in log.session_users] == [s["user"] for s in expected]
    assert items_of(log) == items
    assert log.session_splits.tolist() == splits
    assert log.session_times.tolist() == [session["start"] for session in expected]

    events = [event for session in expected for event in session["events"]]
    names = np.array(log.type_names)
    assert log.event_times.tolist() == [event["time"] * 10**6 for event in events]
    assert names[log.event_types].tolist() == [event["type"] for event in events]
    assert names[log.event_outcomes].tolist() == [e.get("outcome", e["type"]) for e in events]
    np.testing.assert_equal(log.event_values, np.array([e["price"] for e in events], np.float32))
    if split == "time":
        assert any("outcome" in event for event in events)
        for name, last in (("environment", Split.ENVIRONMENT), ("train", Split.VALID)):
            learnt = reference_learnt(expected, last, settings)
            assert items_of(log.learnt(name)[0]) == [
                [e["item"] for e in s["events"]] for s in learnt
            ]
            assert set(log.learnt(name)[0].item_ids) == set(support_of(learnt))

    by_split = {s: [own for own, at in zip(items, splits, strict=True) if at == s] for s in Split}
    support = Counter(i for s in Split if s != Split.TEST for own in by_split[s] for i in own)
    assert log.item_ids == catalogue
    test_targets = [item for own in by_split[Split.TEST] for item in own[1:]]
    assert counts["unseen_test_targets"] == sum(item not in support for item in test_targets)
    assert counts["splits"] == {
        split.name.lower(): {"sessions": len(own), "targets": sum(map(len, own)) - len(own)}
        for split, own in by_split.items()
    }
    for total in ("users", "items", "sessions", "events"):
        assert counts["steps"][-1][total] == counts[total]
    assert sum(step["dropped_events"] for step in counts["steps"]) == len(rows) - counts["events"]
    assert json.loads(json.dumps(counts)) == counts


@pytest.mark.parametrize("major_bits", [0, 3, 30])
@pytest.mark.parametrize("minor_bits", [0, 3, 40, 61])
def test_stable_order_equals_lexsort(major_bits, minor_bits):
    generator = np.random.default_rng(0)
    major, minor = (
        generator.choice(generator.integers(-(2**bits) + 1, 2**bits, 20), 5000)
        for bits in (major_bits, minor_bits)
    )
    major = abs(major).astype(np.int32)
    assert np.array_equal(stable_order(major, minor), np.lexsort((minor, major)))


def test_stable_order_takes_times_that_span_all_of_int64():
    times = np.array([5, -5, 0]) * 10**18
    assert stable_order(np.zeros(3, np.int32), times, 10**6).tolist() == [1, 2, 0]


def frame(items, times, **columns):
    return pl.DataFrame({"item": list(items), "time": [START + time for time in times]}).select(
        pl.all(), user=pl.lit("u"), **{name: pl.Series(cells) for name, cells in columns.items()}
    )


def test_ties_keep_file_order_and_sessions_are_ordered_by_start_not_id():
    log = frame("zaymb", [9, 9, 0, 9, 0], session=[1, 1, 2, 1, 2])
    assert sessions_of(log) == [("u", ["y", "b"]), ("u", ["z", "a", "m"])]
    assert sessions_of(log, ignore_sessions=True) == [("u", ["y", "b", "z", "a", "m"])]


def test_only_a_gap_longer_than_the_limit_starts_a_session():
    assert sessions_of(frame("abc", [0, 1800, 3601])) == [("u", ["a", "b"]), ("u", ["c"])]


def test_the_time_split_truncates_training_sessions():
    log = frame("abbde", [0, 10, 20, 20, 30], session=[1, 1, 1, 2, 2], type=list("vvcvv"))
    log, _ = unfiltered(
        log.with_columns(price=pl.Series([1, None, 3, 4, 5])), split="time", value_column="price"
    )
    assert items_of(log) == [["a", "b"], ["d", "e"]]
    assert {log.type_names[code] for code in log.event_outcomes} == {"v"}
    np.testing.assert_equal(log.event_values, [1, np.nan, 4, 5])


def test_a_time_split_with_no_later_session_is_refused():
    assert "start at one time" in refusal(frame("ab", [0, 0], session=[1, 2]), split="time")


@pytest.mark.parametrize("field", ["min_item_events", "min_session_events", "min_user_sessions"])
def test_a_filter_that_leaves_nothing_names_its_flag(field):
    assert f"--data.{field}" in refusal(frame("aab", [0, 1, 2]), **{field: 4})


def test_a_long_session_and_a_user_with_many_sessions():
    sessions = np.concatenate([np.zeros(100_000, int), 1 + np.arange(30_000) // 3])
    log, _ = unfiltered(frame(np.arange(130_000) % 50, range(130_000), session=sessions))
    assert log.session_lengths.tolist() == [100_000] + [3] * 10_000


def test_limits_are_ten_times_the_thesis_logs():
    assert source.MAX_ROWS >= 10 * 54_925_330
    assert prepare_module.MAX_ITEMS >= 10 * 232_000


@pytest.mark.parametrize(("module", "limit"), [(source, "MAX_ROWS"), (prepare_module, "MAX_ITEMS")])
def test_a_log_past_a_limit_is_refused(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 2)
    assert "past the limit of 2" in refusal(frame("abc", [0, 1, 2]))


@pytest.mark.parametrize(
    ("field", "value", "flag"),
    [
        ("format", "netflix", "--format"),
        ("split", "random", "--data.split"),
        ("min_item_events", 0, "--data.min_item_events"),
        ("idle_minutes", float("nan"), "--data.idle_minutes"),
        ("test_share", 1.0, "--data.test_share"),
        ("event_types", "view", "--data.event_types"),
        ("encoding", "klingon", "--data.encoding"),
    ],
)
def test_bad_settings_name_their_flag(field, value, flag):
    with pytest.raises(InputError, match=flag):
        DataSettings(**{field: value})

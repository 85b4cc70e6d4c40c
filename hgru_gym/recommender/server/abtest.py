"""A/B tests: assigning users to arms, and reading the result from the event store."""

import hashlib
import json
import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from hgru_gym.errors import require, require_choice
from hgru_gym.recommender.server.abtest_statistics import compare_arms, sizes_match
from hgru_gym.recommender.store import EventStore, StoredSlate

MEASURES = ("clicks", "events", "value", "total_value")
_TESTS = """
SELECT experiment, min(position), max(time) FROM hgru_slates WHERE experiment IS NOT NULL
GROUP BY experiment ORDER BY max(position)
"""
# A test's slates and the events of its time, user by user.
_TIMELINE = """
SELECT "user", position, time, session, arm, CAST(items AS TEXT), NULL FROM hgru_slates
WHERE experiment = ?
UNION ALL
SELECT "user", position, time, session, NULL, item, coalesce(value, 0) FROM hgru_events
WHERE position > ? AND time <= ?
ORDER BY 1, 2
"""
# The unit must not drift from one look to the next, so only the first values set it.
_FIRST_VALUES = """
SELECT value FROM hgru_events WHERE position > ? AND time <= ? AND value > 0
ORDER BY position LIMIT 1000
"""


@dataclass
class Experiment:
    """The design of an A/B test. Its JSON is stored with each slate, and salts the hash.

    Any change to the design therefore starts a new test, with a new split of the users.

    Attributes:
        name: What `hgru abtest` calls it.
        shares: Each arm's share of the users. The first arm is the control.
        idle_gap: The run's idle gap in microseconds, which is how long a slate can be clicked.
    """

    name: str
    shares: dict[str, float]
    idle_gap: int

    def to_json(self) -> str:
        """Return the text that identifies this test in the store."""
        return json.dumps(vars(self))

    def arm(self, visitor: str) -> str:
        """Return a visitor's arm, which is the same in every process and after a restart."""
        digest = hashlib.sha256((self.to_json() + visitor).encode()).digest()
        passed = bisect([*accumulate(self.shares.values())], int.from_bytes(digest[:6]) / 2**48)
        return list(self.shares)[passed % len(self.shares)]  # rounding can leave the sum under 1


def arm_shares(agents: Sequence[str], weights: Sequence[float] | None) -> dict[str, float]:
    """Return each arm's name and share. An agent's second arm, in an A/A test, is `NAME#2`."""
    weights = weights or [1] * len(agents)
    require(
        len(weights) == len(agents) and all(0 < weight < math.inf for weight in weights),
        "--shares needs a positive number for each of --arms, such as 90 10.",
    )
    shares = {}
    for number, agent in enumerate(agents):
        arm = f"{agent}#{number + 1}" if agent in shares else agent
        shares[arm] = weights[number] / sum(weights)
    return shares


def abtest(
    store: str | Path, experiment: str | None = None, alpha: float = 0.05, cap: float = 0.999
) -> dict[str, Any]:
    """Return an A/B test's result so far, as docs/serving.md describes it.

    Args:
        store: The event store's path or URL.
        experiment: The test's name. By default, the test that served the latest slate.
        alpha: The probability that any interval is ever wrong, however often it is read.
        cap: Users' totals are capped at this quantile of those above zero, so that a few bots
            cannot hide a difference. At 1, nothing is capped.
    """
    require(0 < alpha < 1 and 0 < cap <= 1, "--alpha and --cap must lie between 0 and 1.")
    with closing(EventStore(store, create=False)) as opened:
        design, totals, unit = _read_totals(opened, experiment)
    return {"experiment": design.name, **verdict(totals, design.shares, alpha, cap, unit)}


def verdict(
    totals: dict[str, np.ndarray], shares: dict[str, float], alpha: float, cap: float, unit: float
) -> dict[str, Any]:
    """Return the comparison of the arms on each measure, and the overall winner or None.

    Args:
        totals: For each arm, its users' totals as [users, MEASURES].
        shares: Each arm's intended share of the users.
        alpha: See `abtest`. The measures share it.
        cap: See `abtest`.
        unit: A typical event's value, or 0 if events have none.
    """
    units = dict(zip(MEASURES, (1, 1, unit, unit), strict=True))
    everyone = np.concatenate(list(totals.values()))
    measures = {}
    for column, name in enumerate(filter(units.get, MEASURES)):
        pooled = everyone[:, column]
        top = np.quantile(pooled[pooled > 0], cap, method="higher") if pooled.max() > 0 else 0
        capped = {arm: rows[:, column].clip(max=top) for arm, rows in totals.items()}
        measures[name] = compare_arms(capped, alpha / len(MEASURES), units[name])
    users = {arm: len(rows) for arm, rows in totals.items()}
    is_sound = sizes_match(users, shares)
    winners = {result["winner"] for result in measures.values()} - {None}
    winners.difference_update(*(result["losers"] for result in measures.values()))
    return {
        "users": users,
        "shares": shares,
        "sizes_match": is_sound,
        "measures": measures,
        "winner": winners.pop() if winners and is_sound else None,
    }


def _read_totals(
    store: EventStore, name: str | None
) -> tuple[Experiment, dict[str, np.ndarray], float]:
    """Return a test's design, each arm's totals [users, MEASURES], and a typical event's value."""
    tests = store.query(_TESTS)
    require(bool(tests), "The store holds no A/B test: start one with `hgru serve --arms A B`.")
    by_name = {json.loads(test[0])["name"]: test for test in tests}
    if name is not None:
        require_choice("experiment", name, by_name)
    text, start, last_time = tests[-1] if name is None else by_name[name]
    design = Experiment(**json.loads(text))
    end = last_time + design.idle_gap
    totals: dict[str, list] = {arm: [] for arm in design.shares}
    for _, rows in groupby(store.stream(_TIMELINE, text, start, end), itemgetter(0)):
        arm, total = _user_totals(rows, design.idle_gap)
        if arm:
            totals[arm].append(total)
    unit = float(np.median(store.query(_FIRST_VALUES, start, end) or 0))
    return design, {arm: np.reshape(x, (-1, len(MEASURES))) for arm, x in totals.items()}, unit


def _user_totals(timeline: Iterable[tuple], idle_gap: int) -> tuple[str | None, list[float]]:
    """Return a user's arm, and their totals since their first slate."""
    arm = None
    latest_slates: dict[str, StoredSlate] = {}
    clicks = set()
    events, clicked_value, total_value = 0, 0.0, 0.0
    for _, position, time, session, slate_arm, item_or_items, value in timeline:
        if slate_arm:
            arm = slate_arm
            shown = StoredSlate(position, session, time, json.loads(item_or_items))
            latest_slates |= dict.fromkeys(shown.items, shown)
        elif arm:
            events += 1
            total_value += value
            slate = latest_slates.get(item_or_items)
            if slate and slate.is_clicked_by(item_or_items, time, session, idle_gap):
                clicks.add((slate.position, item_or_items))  # a view and its purchase are one click
                clicked_value += value
    return arm, [len(clicks), events, clicked_value, total_value]

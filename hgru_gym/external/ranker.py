"""Scores a user's recommender in the way that our baselines are scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from hgru_gym.baselines.history import events_before
from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.stored import Scores
from hgru_gym.external.entry import ExternalMethod
from hgru_gym.models.ranking import CUTOFF, DEPTH
from hgru_gym.recommender.queries import Query, as_datetime, is_list, normalize_id
from hgru_gym.runs import Run

Ranker = Callable[[list[Query], int], Any]
_MAX_QUERIES = 512  # in one call


def evaluate_ranker(
    ranker: Ranker,
    run: str | Path | Run,
    name: str | None = None,
    *,
    openings: bool = False,
    chronological: bool = True,
) -> dict[str, Any]:
    """Ask `ranker` about every test target of `run`, and return its metrics by subset as `ranker`.

    Args:
        ranker: `ranker(queries, k)` gives a list of item ids for each `Query`, best first. To tell
            ties, which count against it, it gives (id, score) pairs or a dict of scores instead.
        run: The run folder.
        name: Add it to the run's results and report, and return its lead `against` each method.
        openings: Also ask for each session's first item, with no `items` in the query.
        chronological: Show nothing of any user's that is later than a target not yet answered.
            If off, that holds for the target's own user alone, and calls are far larger.

    Examples:
        ```python
        import hgru_gym


        def latest_first(queries, k):
            return [list(dict.fromkeys(reversed(query.items)))[:k] for query in queries]


        result = hgru_gym.evaluate_ranker(latest_first, "runs/shop")
        print(result["ranker"]["all"]["recall@5"])
        ```
    """
    stored = Run(run)
    stored.require_held_out()
    entry = None if name is None else ExternalMethod(stored, name)
    log, sessions = stored.log, stored.test_sessions
    events = log.events(sessions) if openings else log.targets(sessions)
    opens = events_before(log, events) == 0
    ranks, lists = np.empty(len(events), np.int64), np.full((len(events), CUTOFF), -1, np.int32)
    ids, indices = np.array(log.item_ids, object), _ItemIndices(log.item_ids)
    for rows in _calls(log, events, chronological):
        answers = ranker(_queries(log, ids, events[rows]), min(DEPTH, log.n_items))
        require(
            _is_ordered(answers) and len(answers := list(answers)) == len(rows),
            f"The ranker was given {len(rows)} queries: it must return a list with an answer for "
            "each.",
        )
        for row, answer in zip(rows, answers, strict=True):
            items, values = _read(answer, indices)
            own = values[items == log.items[events[row]]]
            ranks[row] = min((values >= own).sum(), DEPTH + 1) if len(own) else DEPTH + 1
            top = items[np.lexsort((items, -values))[:CUTOFF]]
            lists[row, : len(top)] = top
    shown = Exposure(log, log.sessions("train"))
    shown.add(lists[~opens], events[~opens])
    scores = Scores(ranks[~opens], ranks[opens] if openings else None, shown.figures())
    result = {"run": str(stored.path), "ranker": scores.summary(log, sessions)}
    return result | (entry.add(scores) if entry else {})


def _calls(log: Log, events: np.ndarray, chronological: bool) -> Iterator[np.ndarray]:
    """Yield batches of indices into the sorted `events`.

    A batch has different users, and none of its queries is later than any of its targets.
    """
    users = log.session_users[log.session_of_event[events]]
    has_times = log.event_times is not None
    times = log.times[events - (events_before(log, events) > 0)] if has_times else events
    # When each query is asked, and when its target comes: by the clock, or by the user's turn.
    if chronological and has_times:
        asked_at, due = times, log.times[events]
    else:
        asked_at = due = np.argsort(np.lexsort((times, users))) - np.searchsorted(users, users)
    order = np.argsort(asked_at, kind="stable")
    start, asked, first_due = 0, set[int](), np.inf
    for place, row in enumerate(order):
        if users[row] in asked or asked_at[row] > first_due or len(asked) == _MAX_QUERIES:
            yield order[start:place]
            start, asked, first_due = place, set(), np.inf
        asked.add(users[row])
        first_due = min(first_due, due[row])
    if asked:
        yield order[start:]


def _queries(log: Log, ids: np.ndarray, targets: np.ndarray) -> list[Query]:
    queries, sessions = [], log.session_of_event[targets]
    for target, session, first, stop in zip(targets, sessions, *log.past(sessions), strict=True):
        start, bounds = log.session_offsets[session], log.session_offsets[first : stop + 1]
        past = ids[log.items[bounds[0] : bounds[-1]]].tolist()
        queries.append(
            Query(
                log.user_ids[log.session_users[session]],
                ids[log.items[start:target]].tolist(),
                [past[a:b] for a, b in pairwise((bounds - bounds[0]).tolist())],
                None if log.event_times is None else as_datetime(log.times[max(target - 1, start)]),
            )
        )
    return queries


def _read(answer: Any, indices: "_ItemIndices") -> tuple[np.ndarray, np.ndarray]:
    """Return an answer's items and their scores."""
    try:
        ids, scores = _ids_and_scores(answer)
        items = [indices[one] for one in ids]
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            "Each of a ranker's answers is a list of item ids, a list of (id, score) pairs or a "
            f"dict of scores; one is {answer!r:.80}."
        ) from error
    require(len(set(items)) == len(items), "The ranker listed an item twice in one answer.")
    return np.array(items), scores


def _is_ordered(values: Any) -> bool:
    return is_list(values) and not isinstance(values, Set | Mapping)


def _ids_and_scores(answer: Any) -> tuple[Sequence[Any], np.ndarray]:
    if isinstance(answer, Mapping):
        answer = sorted(answer.items(), key=lambda pair: -pair[1])
    if not _is_ordered(answer):
        raise TypeError
    answer = answer.tolist() if hasattr(answer, "tolist") else list(answer)
    if not (answer and isinstance(answer[0], tuple | list)):
        return answer, -np.arange(len(answer))
    ids, given = zip(*answer, strict=True)
    scores = np.array(given, float)
    require(
        bool(np.isfinite(scores).all() and (np.diff(scores) <= 0).all()),
        "A ranker's scores must be finite, and fall along each answer: the best is the highest.",
    )
    return ids, scores


class _ItemIndices(dict[Any, int]):
    """Maps any spelling of an item's id to its index."""

    def __init__(self, ids: Sequence[str]) -> None:
        super().__init__((item, number) for number, item in enumerate(ids))

    def __missing__(self, given: Any) -> int:
        item = normalize_id(given, self)
        require(
            item in self,
            f"The ranker gave the item {given!r:.60}, which the run lacks: give the log's own ids, "
            "and only those in `Run.log.item_ids`.",
        )
        if isinstance(given, Real):  # spelling is slow, and a log of numbers needs it each time
            self[given] = self[item]
        return self[item]

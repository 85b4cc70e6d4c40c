"""Scores a user's recommender in the way that our baselines are scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from hgru_gym._support.sparse import from_rows
from hgru_gym.baselines.base import SparseBaseline, Watcher
from hgru_gym.baselines.history import events_before
from hgru_gym.data.log import Log
from hgru_gym.errors import InputError, require
from hgru_gym.evaluation.exposure import Exposure
from hgru_gym.evaluation.stored import Scores
from hgru_gym.external.entry import ExternalMethod
from hgru_gym.models.ranking import DEPTH
from hgru_gym.recommender.queries import Query, as_datetime, is_list, normalize_id
from hgru_gym.runs import Run

Ranker = Callable[[list[Query], int], Any]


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
    asked, shown = (
        _RankerBaseline(log, ranker, events, chronological),
        Exposure(log, log.sessions("train")),
    )
    ranks = np.empty(len(events), np.int64)
    ranks[asked.order] = asked.rank(events[asked.order], DEPTH, shown.add)
    opens = events_before(log, events) == 0
    scores = Scores(ranks[~opens], ranks[opens] if openings else None, shown.figures())
    result = {"run": str(stored.path), "ranker": scores.summary(log, sessions)}
    return result | (entry.add(scores) if entry else {})


class _RankerBaseline(SparseBaseline):
    """Wraps a ranker as a baseline. It is asked about the sorted `events`, in `order`."""

    def __init__(self, log: Log, ranker: Ranker, events: np.ndarray, chronological: bool) -> None:
        super().__init__(log)
        self._ranker = ranker
        self._events = events
        self._indices = _ItemIndices(log.item_ids)
        self._ids = np.array(log.item_ids, object)
        has_times = log.event_times is not None
        times = log.times[events - (events_before(log, events) > 0)] if has_times else events
        self._users = users = log.session_users[log.session_of_event[events]]
        # When each query is asked, and when its target comes: by the clock, or by the user's turn.
        if chronological and has_times:
            self._asked_at = times
            self._due = log.times[events]
        else:
            by_user = np.lexsort((times, users))
            self._asked_at = self._due = np.argsort(by_user) - np.searchsorted(users, users)
        self.order = np.argsort(self._asked_at, kind="stable")

    def scores(self, targets: np.ndarray) -> csr_array:
        rows: list[tuple[np.ndarray, np.ndarray]] = []
        for call in self._calls(targets):
            answers = self._ranker(self._queries(call), min(DEPTH, self.log.n_items))
            answers = list(answers) if _is_ordered(answers) else None
            if answers is None or len(answers) != len(call):
                raise InputError(
                    f"The ranker was given {len(call)} queries: it must return a list with an "
                    "answer for each."
                )
            rows += map(self._read, answers)
        items, values = map(np.concatenate, zip(*rows, strict=True))
        return from_rows(values, items, np.array([len(row[0]) for row in rows]), self.log.n_items)

    def _rank_chunk(self, targets: np.ndarray, cutoff: int, watch: Watcher | None) -> torch.Tensor:
        follows = events_before(self.log, targets) > 0
        return super()._rank_chunk(
            targets, cutoff, watch and (lambda lists, _: watch(lists[follows], targets[follows]))
        )

    def _calls(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches of different users' targets, in which no query is later than any target."""
        start, users, first_due = 0, set[int](), np.inf
        for place, row in enumerate(np.searchsorted(self._events, targets)):
            if self._users[row] in users or self._asked_at[row] > first_due:
                yield targets[start:place]
                start, users, first_due = place, set(), np.inf
            users.add(self._users[row])
            first_due = min(first_due, self._due[row])
        yield targets[start:]

    def _queries(self, targets: np.ndarray) -> list[Query]:
        log, queries = self.log, []
        sessions = log.session_of_event[targets]
        for target, session, first, stop in zip(
            targets, sessions, *log.past(sessions), strict=True
        ):
            start, bounds = log.session_offsets[session], log.session_offsets[first : stop + 1]
            past = self._ids[log.items[bounds[0] : bounds[-1]]].tolist()
            queries.append(
                Query(
                    log.user_ids[log.session_users[session]],
                    self._ids[log.items[start:target]].tolist(),
                    [past[a:b] for a, b in pairwise((bounds - bounds[0]).tolist())],
                    None
                    if log.event_times is None
                    else as_datetime(log.times[max(target - 1, start)]),
                )
            )
        return queries

    def _read(self, answer: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return an answer's items, and positive values in the order of its scores."""
        try:
            ids, scores = _ids_and_scores(answer)
            items = np.array([self._indices[one] for one in ids], np.int64)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(
                "Each of a ranker's answers is a list of item ids, a list of (id, score) pairs or "
                f"a dict of scores; one is {answer!r:.80}."
            ) from error
        require(
            len(np.unique(items)) == len(items), "The ranker listed an item twice in one answer."
        )
        return items, np.unique(scores, return_inverse=True)[1] + 1.0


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

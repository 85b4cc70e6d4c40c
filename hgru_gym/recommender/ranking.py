"""Turns an agent's action into answers: the best items that a query's filters allow."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.strategies import Reranker, Strategy
from hgru_gym.errors import require
from hgru_gym.recommender.events import KnownEvents
from hgru_gym.recommender.queries import Filters, normalize_id, warn
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.content import content_scores

Answer = list[tuple[str, float]]


class Limits(NamedTuple):
    """What one answer may hold."""

    allowed: np.ndarray  # [items] bool
    max_per_category: int | None
    excluded_sessions: int  # how many of the user's latest sessions have their items left out


def limits_of(
    known: KnownEvents,
    filters: Filters,
    unknown: list[str],
    within: Limits | None = None,
    sessions: Sequence[np.ndarray] = (),
) -> Limits:
    """Return the limits that `filters` set for a user's `sessions`, `within` those of a batch."""
    log, cap = known.log, filters.max_per_category
    excluded = sys.maxsize if filters.exclude_history else int(filters.exclude_seen)
    require(
        log.item_categories is not None or (filters.categories is None and cap is None),
        "No item has a category: give a catalogue with --items, or with `update_items`.",
    )
    if within is None:
        allowed = np.ones(log.n_items, bool)
        if log.item_available is not None:
            allowed[: len(log.item_available)] = log.item_available
    else:
        allowed = within.allowed.copy()
        cap = min(filter(None, (cap, within.max_per_category)), default=None)
        excluded = max(excluded, within.excluded_sessions)
    if filters.among is not None:
        allowed &= _mask(log, [known.encode(filters.among, unknown)])
    if filters.categories is not None:
        names = [normalize_id(name).casefold() for name in filters.categories]
        if empty := [name for name in names if name not in log.category_items]:
            warn(UserWarning(f"No item has the category {empty[0]!r:.60}."))
        allowed &= _mask(log, [log.category_items.get(name, []) for name in names])
    allowed[known.encode(filters.exclude, [])] = False
    if excluded and sessions:
        allowed[np.concatenate(sessions[-excluded:])] = False
    return Limits(allowed, cap, excluded)


def _mask(log: Log, groups: list) -> np.ndarray:
    mask = np.zeros(log.n_items, bool)
    for items in groups:
        mask[items] = True
    return mask


def select(
    log: Log, scores: np.ndarray, k: int, limits: Limits, items: np.ndarray | None = None
) -> Answer:
    """Return the `k` best that `limits` allow, of `items` or else of all, by their `scores`."""
    items = np.arange(len(scores)) if items is None else items
    (places,) = (limits.allowed[items] & (scores > -np.inf)).nonzero()
    cap = limits.max_per_category
    if not cap and len(places) > 16 * k + 128:
        places = places[np.argpartition(-scores[places], k)[:k]]  # spares sorting a catalogue
    answer: Answer = []
    counts: Counter[str] = Counter()
    for place in places[(-scores[places]).argsort(kind="stable")]:
        item = items.item(place)
        if cap:
            categories = set(log.categories(item))
            if any(counts[name] == cap for name in categories):
                continue
            counts.update(categories)
        answer.append((log.item_ids[item], scores.item(place)))
        if len(answer) == k:
            break
    return answer


def best_answers(
    known: KnownEvents,
    strategy: Strategy,
    sessions: SessionBatch,
    action: Tensor,
    k: int,
    limits: Sequence[Limits],
) -> list[Answer]:
    """Return each session's `k` best items within its limits."""
    # If enough candidates are left, the catalogue need not be scored a second time. That would be
    # half of a call at 50k items.
    if isinstance(strategy, Reranker) and k <= strategy.num_candidates and action.any(1).all():
        scored = strategy.scored_candidates(sessions, action[:, None])
        rows = zip(*(part.numpy(force=True)[:, 0] for part in scored), limits, strict=True)
        answers = [select(known.log, scores, k, own, items) for items, scores, own in rows]
        if all(len(answer) == k for answer in answers):
            return answers
    whole = zip(all_scores(known, strategy, sessions, action), limits, strict=True)
    return [select(known.log, scores, k, own) for scores, own in whole]


def all_scores(
    known: KnownEvents, strategy: Strategy, sessions: SessionBatch, action: Tensor
) -> np.ndarray:
    """Return every item's score [rows, items], or minus infinity if it has none.

    The items that neither the model nor the agent has scored come last, in the order of their
    similarity to the user's latest items. They are the catalogue's items and, if the strategy
    reads signals, those that someone has taken.
    """
    scores: np.ndarray = strategy.scores(sessions, action).numpy(force=True)
    content, trained = known.log.content, sessions.source.model.n_items
    if trained == scores.shape[1] or (content.is_empty and not strategy.signals):
        return scores
    is_listed = known.first_times[trained : scores.shape[1]] < sessions.times[:, None]
    last = np.where(scores > -np.inf, scores, np.inf).min(1, keepdims=True) - 1
    if not content.is_empty:
        is_listed |= content.describes(np.arange(trained, scores.shape[1]))
        last = last - 1 + content_scores(sessions)[:, trained:]
    others = scores[:, trained:]
    np.copyto(others, last, where=is_listed & np.isneginf(others))
    return scores

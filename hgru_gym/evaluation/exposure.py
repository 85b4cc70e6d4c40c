"""Metrics of what a method recommends, right or wrong, such as coverage and repeats."""

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.evaluation.targets import is_repeat, occurs
from hgru_gym.models.ranking import CUTOFF

SLATE = 5  # how many of a list's first items count as shown
_LENGTHS = (SLATE, 10, CUTOFF)
SPREAD_METRICS = tuple(
    f"{kind}@{k}" for k in _LENGTHS for kind in ("coverage", "novelty", "popularity_bias")
)
SLATE_METRICS = (f"repeats@{SLATE}", f"dormant@{SLATE}")
LIST_METRICS = SPREAD_METRICS + SLATE_METRICS
_COMMONEST = 10
_SAMPLED_TARGETS = 20_000
_SECOND, _DAY = 1_000_000, 86_400


def dormant_days(log: Log) -> float:
    """Return the days with no event that make an item dormant: 90, or a quarter of a short log."""
    return min(90, np.ptp(log.session_times) / 4 / _DAY)


class Exposure:
    """Counts how often each item is recommended. The `training` sessions give its popularity."""

    def __init__(self, log: Log, training: np.ndarray) -> None:
        self._log = log
        self._support = log.support(training)
        self._counts = np.zeros((len(_LENGTHS), log.n_items), np.int64)
        self._slates = [np.empty((0, SLATE), np.int64)]
        self._targets = [np.empty(0, np.int64)]

    def add(self, lists: np.ndarray, targets: np.ndarray) -> None:
        """Count the `lists` [targets, CUTOFF], best first, in which -1 is an empty place."""
        for counts, k in zip(self._counts, _LENGTHS, strict=True):
            top = lists[:, :k]
            np.add.at(counts, top[top >= 0], 1)
        self._slates.append(lists[:, :SLATE].copy())
        self._targets.append(targets)

    def figures(self) -> dict[str, float | None]:
        """Return each of `LIST_METRICS`. All but coverage are None if nothing was recommended."""
        novelty = -np.log2((self._support + 1) / (self._support + 1).sum())
        popularity = self._support / self._support.max(initial=1)
        values: list[float | None] = []
        for counts in self._counts:
            values.append(np.count_nonzero(counts) / len(counts))
            for by_item in (novelty, popularity):
                values.append(float(np.average(by_item, weights=counts)) if counts.any() else None)
        return dict(zip(LIST_METRICS, [*values, *self._slate_shares()], strict=True))

    def commonest(self) -> list[tuple[int, float, float]]:
        """Return the items that most often come first, with how often they do and are shown."""
        firsts = np.concatenate(self._slates)[:, 0]
        items, counts = np.unique(firsts[firsts >= 0], return_counts=True)
        return [
            (int(items[at]), counts[at] / len(firsts), self._counts[0, items[at]] / len(firsts))
            for at in np.argsort(-counts, kind="stable")[:_COMMONEST]
        ]

    def _slate_shares(self) -> tuple[float | None, float | None]:
        """Return the shares of shown items that are repeats, and dormant, on a sample."""
        log, targets = self._log, np.concatenate(self._targets)
        rows = targets.argsort()[:: len(targets) // _SAMPLED_TARGETS + 1]
        slates = np.concatenate(self._slates)[rows]
        items, targets = slates[slates >= 0], targets[rows].repeat((slates >= 0).sum(1))
        if not len(items):
            return None, None
        repeats = is_repeat(log, targets, items).mean()
        if log.event_times is None:
            return repeats, None
        seconds = (log.times - log.times.min()) // _SECOND
        now = seconds[targets - 1]
        since = np.maximum(now - int(dormant_days(log) * _DAY), 0)
        return repeats, 1 - occurs(log.items, seconds, items, [since, now + 1]).mean()

"""Results by session length, user habit and history (thesis Figs 14 to 21), and by position."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.evaluation.statistics import means
from hgru_gym.evaluation.targets import Targets

# Lengths have long tails, so bins of equal width would put nearly all targets in the first.
_EDGE_QUANTILES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_ROUND_NUMBERS = np.array(
    [*range(1, 10), *(n * 10**power for power in range(8) for n in (10, 15, 20, 30, 40, 50, 70))]
)


def slice_results(
    ranks: Mapping[str, np.ndarray], targets: Targets, log: Log
) -> dict[str, list[dict[str, Any]]]:
    """Return, for each kind of slice, a row per bin with its counts and each method's metrics.

    `ranks` are [targets] or [seeds, targets]. A bin holds `low <= value < high`, and the last
    one's `high` is null. Every target lies in one bin of each kind.
    """

    def figures(inside: np.ndarray) -> dict[str, Any]:
        return {
            "targets": len(inside),
            "sessions": len(np.unique(targets.sessions[inside])),
            "users": len(np.unique(targets.users[inside])),
            "methods": {method: means(x.take(inside, -1)) for method, x in ranks.items()},
        }

    return {
        kind: [row | figures(inside) for row, inside in bins(values)]
        for kind, values in _slice_values(targets, log).items()
    }


def bins(values: np.ndarray) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Yield the bounds and the label of each bin, and the indices of the `values` in it.

    There are at most eight bins. Their edges are round numbers, and none is empty.
    """
    if not len(values):
        return
    quantiles = np.quantile(values, _EDGE_QUANTILES)
    edges = _ROUND_NUMBERS[np.abs(_ROUND_NUMBERS - quantiles[:, None]).argmin(1)]
    edges = np.unique([int(values.min()), *edges[edges > values.min()]])
    lows = edges[np.unique(np.searchsorted(edges, values, "right") - 1)].tolist()
    whole = np.issubdtype(values.dtype, np.integer)
    for low, high in zip(lows, [*lows[1:], None], strict=True):
        inside = np.flatnonzero((values >= low) & (values < (high or np.inf)))
        yield {"label": _label(low, high, whole), "low": low, "high": high}, inside


def _slice_values(targets: Targets, log: Log) -> dict[str, np.ndarray]:
    """Return each target's value for each kind of slice."""
    user_starts = log.session_offsets[log.user_offsets]
    mean_lengths = np.diff(user_starts) / np.diff(log.user_offsets)
    past_stops = log.past(targets.sessions)[1]
    return {
        "session_length": log.session_lengths[targets.sessions],
        "user_mean_session_length": mean_lengths[targets.users],
        "history_length": log.session_offsets[past_stops] - user_starts[targets.users],
        "position": targets.positions,
    }


def _label(low: int, high: int | None, whole: bool) -> str:
    if high is None:
        return f"{low:,}+"
    if not whole:
        return f"{low:,}\N{EN DASH}<{high:,}"
    return f"{low:,}" if high == low + 1 else f"{low:,}\N{EN DASH}{high - 1:,}"

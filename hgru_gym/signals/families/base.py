"""What the four families of signals share."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np

from hgru_gym.signals.evidence import Evidence
from hgru_gym.signals.loops import AFTER, BEFORE, NEAR_ALIKE, NEAR_EARLIER, NEXT, NEXT_OF_PAIR

Columns = dict[str, np.ndarray]
# By the name's ending, the column of `Stream.neighbours` that a signal shows.
NEIGHBOURS = {
    "next": NEXT,
    "pair": NEXT_OF_PAIR,
    "after": AFTER,
    "before": BEFORE,
    "earlier": NEAR_EARLIER,
    "alike": NEAR_ALIKE,
}
# What each of those columns, and each of `Stream.tally`'s, counts for in the mixture.
_NEIGHBOUR_VOTES = np.array([1, 0.5, 0.5, 0.3, 0.3, 0.7], np.float32)
_TALLY_VOTES = np.array([1, 1, 0], np.float32)
_LOG_UNIT = 3  # logs are divided by this, to lie in about [0, 2]
_PERCENT = 100


def scaled_count(counts: np.ndarray) -> np.ndarray:
    return np.log1p(counts, dtype=np.float32) / _LOG_UNIT


def scaled_chance(chances: np.ndarray) -> np.ndarray:
    """2 for certainty, falling with the log to 0 at about six in a million."""
    return np.maximum(2 + np.log(chances) / (2 * _LOG_UNIT), 0)


def scaled_share(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """`values` [..., n] over one more than `totals` [...], so that little evidence is weak."""
    return scaled_count(values * (_PERCENT / (totals + 1))[..., None])


class Family:
    """One source of evidence, read for a block of moments."""

    name: ClassVar[str]
    signals: ClassVar[Mapping[str, str]]  # name, after the family's: meaning
    features: ClassVar[tuple[str, ...]] = ()  # beside the evidence behind each share
    weights: ClassVar[tuple[float, float]]  # of its neighbours and its tally, beside the model's 1
    neighbours: Evidence
    tally: Evidence | None = None

    @cached_property
    def votes(self) -> list[tuple[Evidence, np.ndarray]]:
        """Its evidence, with the weights [rows, columns] by which that joins the mixture."""
        parts = zip(
            (self.neighbours, self.tally),
            self.weights,
            (_NEIGHBOUR_VOTES, _TALLY_VOTES),
            strict=True,
        )
        return [(one, weight * votes / (one.totals + 1)) for one, weight, votes in parts if one]

    def measure(
        self, items: np.ndarray, mixed: np.ndarray, n_items: int
    ) -> tuple[Columns, Columns]:
        """Its signals [rows, n] for `items`, whose chances in the mixture are `mixed`, and its
        features [rows]. Those that it does not declare are left unread."""
        values, totals = self.neighbours.at(items, n_items), self.neighbours.totals
        shares, behind = scaled_share(values, totals.T), scaled_count(totals.T)
        signals = {name: shares[column] for name, column in NEIGHBOURS.items()}
        signals["part"] = (self.votes[0][1][:, None] @ values.swapaxes(0, 1))[:, 0] / mixed
        return signals, {f"{name}_evidence": behind[column] for name, column in NEIGHBOURS.items()}

    @classmethod
    def feature_names(cls) -> list[str]:
        return [*(f"{name}_evidence" for name in NEIGHBOURS if name in cls.signals), *cls.features]

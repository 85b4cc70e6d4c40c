"""A strategy that adds a few weighted terms to another ranking's scores (a residual policy)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hgru_gym.envs.strategies.rerankers import (
    LOG_VALUE_UNIT,
    LOGP_UNIT,
    Reranker,
    count_matches,
    is_recent,
    value_levels,
)
from hgru_gym.envs.users import attention_weights
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.table import HIGHEST_SIGNAL, LEVELS

GAIN = 4
_MAX_EXPOSURE = 2
_MAX_CACHED = 250_000  # about 400 MB
_HIGHEST_FEATURE = 14.0


class BaseRanker(NamedTuple):
    """The ranking that a `Residual` adds to: a strategy, and its candidates' scores as logits."""

    strategy: Reranker
    logits: Callable[[SessionBatch], Tensor]


class Residual(Reranker):
    """Scores each candidate by its base log-probability plus 4 sum_t a_t term_t.

    The base is the model's, or a trained agent's. With so few components, an action's effect can be
    told from the noise of a whole session's return.
    """

    actions = {
        "exposure": "how much it was shown in this session",
        "shown": "it was shown in this session",
        "repeat": "it was taken in this session",
        "value": "half the log of its usual value, over the median item's",
        "high_value": "that term, if it is positive",
        "mixture": "how much likelier it is under the signals' mixture",
    }
    takes_base = True
    # Each is log(1 + x).
    features = dict.fromkeys(
        ("misses", "length", "past_sessions", "past_length", "doubt", "expected_value"),
        (0.0, _HIGHEST_FEATURE),
    )

    def __init__(self, signals: bool = False, base: BaseRanker | None = None) -> None:
        super().__init__(base.strategy.signals if base else signals)
        self.base = base
        if base:
            self.num_candidates = base.strategy.num_candidates

    def row_floats(self, hidden_size: int) -> int:
        return hidden_size + len(self.features) + self.num_candidates * (2 + len(self.actions))

    def read_base(self, sessions: SessionBatch) -> Tensor:
        """Return [rows, 3, candidates] the items, and their base and mixture log-probabilities.

        They depend on the items taken so far, and not on what was shown.
        """
        inputs = self.base.strategy.read(sessions) if self.base else super().read(sessions)
        items, logp = inputs["candidates"], inputs["logp"]
        if self.base:
            logits = self.base.logits(sessions.with_inputs(inputs))
            logp = logits.log_softmax(1).where(items >= 0, 0)
        mixture = logp
        if self.signals:
            mixture = LOGP_UNIT * (inputs["signals"][:, 0].float() / LEVELS - HIGHEST_SIGNAL)
        return torch.stack([items.float(), logp, mixture], 1)

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        items, logp, mixture = self.read_base(sessions).unbind(1)
        items = items.int()  # a float32 holds every index below 16 million
        shown = (
            torch.zeros_like(logp) if sessions.slates is None else exposure(items, sessions.slates)
        )
        log_value = LOG_VALUE_UNIT * (value_levels(sessions, items).float() / LEVELS - 1)
        terms = [
            shown.clamp(max=_MAX_EXPOSURE),
            shown > 0,
            is_recent(sessions, items),
            log_value / 2,
            log_value.clamp(min=0) / 2,
            (mixture - logp) / GAIN,
        ]
        probs = logp.masked_fill(items < 0, -torch.inf).softmax(1)
        return {
            "candidates": items,
            "logp": logp,
            "terms": torch.stack(terms, 1),
            "features": _features(sessions, probs, log_value.exp()),
        }

    def score(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        return torch.baddbmm(sessions["logp"][:, None], actions, sessions["terms"], alpha=GAIN)

    def reorders(self, actions: Tensor) -> Tensor:
        return super().reorders(actions) | (self.base is not None)

    def explain(self, sessions: SessionBatch, action: Tensor, item: int) -> dict[str, float]:
        terms = (sessions["terms"][0] * (sessions["candidates"][0] == item)).sum(1)
        return dict(zip(self.actions, (GAIN * action[0] * terms).tolist(), strict=True))


class CachedResidual(Residual):
    """Remembers `read_base`, for policies that play the same simulated sessions.

    Under common random numbers they often take the same items, and the base is most of a step's
    cost. The states must follow from the items alone, so an episode must be a single session.
    """

    def __init__(self, strategy: Residual) -> None:
        super().__init__(strategy.signals, strategy.base)
        self._cache: dict[tuple[int, bytes], Tensor] = {}

    def read_base(self, sessions: SessionBatch) -> Tensor:
        assert sessions.items is not None
        if len(self._cache) > _MAX_CACHED:
            self._cache.clear()
        taken = (items[items >= 0].tobytes() for items in sessions.items.numpy(force=True))
        keys = list(zip(sessions.sessions.tolist(), taken, strict=True))
        if missing := {key: row for row, key in enumerate(keys) if key not in self._cache}:
            found = super().read_base(sessions.take(sessions.slot.new_tensor([*missing.values()])))
            self._cache.update(zip(missing, found, strict=True))
        return torch.stack([self._cache[key] for key in keys])


def exposure(candidates: Tensor, slates: Tensor) -> Tensor:
    """Return how much each candidate was shown. Position p of a slate counts 1 / log2(1 + p)."""
    _, steps, size = slates.shape
    weights = attention_weights(size, slates.device).repeat(steps)
    return count_matches(candidates, slates.flatten(1), weights)


def _features(sessions: SessionBatch, probs: Tensor, values: Tensor) -> Tensor:
    features = [
        torch.zeros_like(sessions.length) if sessions.misses is None else sessions.misses,
        sessions.length,
        *sessions.source.history_sizes[sessions.slot].T,
        1 / probs.amax(1),
        (probs * values).sum(1),
    ]
    return torch.stack([one.float() for one in features], 1).log1p().clamp_(max=_HIGHEST_FEATURE)

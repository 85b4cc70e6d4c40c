"""The `boost` strategy."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import ranges
from hgru_gym.envs.strategies.base import ActionFamily, Strategy
from hgru_gym.model.trace import Trace
from hgru_gym.signals.candidates import CANDIDATES, FROM_MODEL
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.table import FEATURES, HIGHEST_FEATURE, LEVELS, SIGNALS, Signals, readable

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay

SIGNAL_GAIN = 4
_CACHED_ROWS = 64  # whose signals, as floats, stay in a core's cache: a step takes a third less
_ACTIONS = {"model": "scales the model's log-probabilities"} | SIGNALS
# By the first word of an action's name.
_FAMILIES = {
    "model": "changes to the model's scores, which stay in at zero",
    "past": "the user's earlier sessions",
    "session": "this session so far",
    "crowd": "everyone's training sessions",
    "live": "everyone's latest events",
}


class Boost(Strategy):
    """Scores each candidate by (1 + a_0) logp + 4 sum_f a_f signal_f. The state is left alone."""

    actions = _ACTIONS
    families = {
        name: ActionFamily(meaning, tuple(one for one in _ACTIONS if one.split("_")[0] == name))
        for name, meaning in _FAMILIES.items()
    }
    overlap = (
        "The signals mixture and *_part carry every family's evidence too, and the candidates stay "
        "the same, so a family's figure understates it."
    )
    features = dict.fromkeys(FEATURES, (0.0, HIGHEST_FEATURE))
    opens, needs_times, group, deepest_cutoff = True, True, 32, FROM_MODEL
    reads_past_states = False

    def row_floats(self, hidden_size: int) -> int:
        return hidden_size + len(FEATURES) + CANDIDATES * (2 + len(SIGNALS) // 4)

    def precompute(
        self, trace: Trace, sessions: np.ndarray, skipped: np.ndarray
    ) -> dict[str, Tensor]:
        states = super().precompute(trace, sessions, skipped)["states"]
        counts = trace.log.session_lengths[sessions] - skipped
        moments = Moments(trace.log, np.repeat(sessions, counts), ranges(skipped + 1, counts))
        everyone = readable(trace.log, sessions) if trace.everyone is trace.log else trace.everyone
        table = trace.model.derived(Signals, everyone).read(moments, states)
        return {"states": states, **table._asdict()}

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        return cursor.state

    def ranks(self, replay: "Replay", cursor: "Cursor", actions: Tensor) -> Tensor:
        scores, held, place = self._candidates(replay, cursor, actions)
        own = scores.gather(2, place[:, None, None].expand(-1, actions.shape[1], 1))
        ranks = CANDIDATES - (scores < own).sum(2, dtype=torch.uint8)
        neutral = replay.neutral_ranks[replay.event(cursor)]
        others = torch.full_like(neutral, replay.cutoff + 1)
        if replay.cutoff > FROM_MODEL:  # only when a run is scored, so the wait does no harm
            rows = (~held & (neutral <= replay.cutoff)).nonzero()[:, 0]
            others[rows] = neutral[rows] + self._overtaking(replay, cursor.take(rows))
        ranks = ranks.long().where(held[:, None], others[:, None]).clamp_(max=replay.cutoff + 1)
        # Rounding could tie two log-probabilities whose scores differ.
        return ranks.where(actions.any(2), neutral[:, None])

    def slates(self, replay: "Replay", cursor: "Cursor", actions: Tensor, k: int) -> Tensor:
        items, scores = self._boosted(replay, cursor, actions)
        places = scores.topk(k).indices
        return items.long()[:, None].take_along_dim(places, 2)

    def candidates(self, replay: "Replay", cursor: "Cursor") -> tuple[Tensor, int]:
        return replay.table("candidates", cursor), min(FROM_MODEL, replay.model.n_items)

    def scores(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        """The model's other items follow the candidates, in its own order."""
        plain = super().scores(replay, cursor, action)
        items, own = self._boosted(replay, cursor, action[:, None])
        own = own[:, 0]
        lowest = own.where(own.isfinite(), torch.inf).amin(1, True)
        scores = torch.cat([plain - plain.amax(1, True) + lowest - 1, lowest], 1)
        scores.scatter_(1, items.long() % scores.shape[1], own)
        return scores[:, :-1].where(action.any(1, True), plain)

    def leaders(
        self, replay: "Replay", cursor: "Cursor", action: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if not action.any(1).all():
            return None
        items, own = self._boosted(replay, cursor, action[:, None])
        return items, own[:, 0]

    def parts(
        self, replay: "Replay", cursor: "Cursor", action: Tensor, item: int
    ) -> dict[str, float]:
        """An item that is no candidate gets nothing from any signal."""
        chosen = replay.table("candidates", cursor)[0] == item
        values = (replay.table("signals", cursor)[0] * chosen).sum(1)
        names = list(self.actions)[1:]
        return dict(
            zip(names, (SIGNAL_GAIN / LEVELS * action[0, 1:] * values).tolist(), strict=True)
        )

    def cross_entropy(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        scores, held, place = self._candidates(replay, cursor, action[:, None])
        return torch.nn.functional.cross_entropy(scores[:, 0], place, reduction="none") * held

    def _overtaking(self, replay: "Replay", cursor: "Cursor") -> Tensor:
        """How many candidates the model ranks below the next item. If that is none of them, they
        all come before it."""
        items, targets = replay.table("candidates", cursor).long(), replay.next_items(cursor)
        both = torch.cat([targets[:, None], items.clamp(min=0)], 1)
        rows = _CACHED_ROWS if items.is_cpu else max(len(items), 1)
        blocks = zip(cursor.state[:, None].split(rows), both.split(rows), strict=True)
        scores = torch.cat([replay.model.catalogue.scores(*block)[:, 0] for block in blocks])
        return ((scores[:, 1:] < scores[:, :1]) & (items >= 0)).sum(1)

    def _candidates(
        self, replay: "Replay", cursor: "Cursor", actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Their scores [rows, actions, candidates]; whether they hold the target, and where."""
        items, scores = self._boosted(replay, cursor, actions)
        return scores, *(items == replay.next_items(cursor)[:, None]).max(1)

    def _boosted(
        self, replay: "Replay", cursor: "Cursor", actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The candidates, and their scores under each of `actions`."""
        items, logp, signals = replay.tables(cursor, "candidates", "logp", "signals")
        return items, boosted(items, logp, signals, actions)


def boosted(items: Tensor, logp: Tensor, signals: Tensor, actions: Tensor) -> Tensor:
    """The scores [rows, actions, candidates] of a `Table`'s candidates."""
    plain = ((1 + actions[..., :1]) * logp[:, None]).masked_fill_(items[:, None] < 0, -torch.inf)
    whole = plain, actions[..., 1:], signals
    if not plain.is_cpu or len(plain) <= _CACHED_ROWS:
        return _weighed(*whole)
    return torch.cat(list(map(_weighed, *(x.split(_CACHED_ROWS) for x in whole))))


def _weighed(plain: Tensor, weights: Tensor, signals: Tensor) -> Tensor:
    return torch.baddbmm(plain, weights, signals.float(), alpha=SIGNAL_GAIN / LEVELS)

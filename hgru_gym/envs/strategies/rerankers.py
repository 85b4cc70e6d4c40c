"""Strategies that rerank a short list of candidates, and leave the session state alone."""

from collections.abc import Collection

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import cross_entropy

from hgru_gym._support.compiled import compiled
from hgru_gym.data.log import Log
from hgru_gym.envs.rewards import usual_values
from hgru_gym.envs.strategies.base import ActionFamily, Strategy
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.selection import CANDIDATES, FROM_MODEL
from hgru_gym.signals.table import (
    FEATURES,
    HIGHEST_FEATURE,
    HIGHEST_SIGNAL,
    LEVELS,
    RANKER_SIGNALS,
    SIGNALS,
    generate_candidates,
)

SIGNAL_GAIN = 4
LOGP_UNIT = 6
LOG_VALUE_UNIT = 3  # the value signal spans from e^-3 to e^3 times the median item's value
SLATE_UNIT = 32  # a unit of a `slate` action, in nats
_PLACE_STEPS = 1024
_RECENT_ITEMS = 64
_VALUE_MEANING = "the log of the item's usual value"
_INTERLEAVED_ROWS = 8
_BLOCK_ROWS = 64  # their candidates' embeddings stay in a core's cache
# The meaning of each family of signals, by the first word of their names.
_FAMILIES = {
    "model": "changes to the model's scores, which stay in at zero",
    "past": "the user's earlier sessions",
    "session": "this session so far",
    "crowd": "everyone's training sessions",
    "live": "everyone's latest events",
    "clock": "counts and ages by the clock",
    "catalogue": "the catalogue",
    "item": "what the item is worth",
}


class Reranker(Strategy):
    """A strategy that scores the candidates. All other items follow them in the model's order.

    Its inputs are the fields of `Candidates`. A subclass that adds to them extends `read`.
    """

    options = ("signals",)
    overlap = (
        "The signals mixture and *_part carry every family's evidence too, and the candidates stay "
        "the same, so a family's figure understates it."
    )
    reads_past_states = False
    group = 32
    deepest_cutoff = FROM_MODEL
    extended = False  # whether its signals are `RANKER_SIGNALS`, or only `SIGNALS`

    def __init__(self, signals: bool = False) -> None:
        self.signals = signals
        self.num_candidates = CANDIDATES if signals else FROM_MODEL

    def score(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        """Return the candidates' scores [rows, n, candidates]."""
        raise NotImplementedError

    def row_floats(self, hidden_size: int) -> int:
        per_candidate = 2 + self.signals * len(RANKER_SIGNALS if self.extended else SIGNALS) // 4
        return hidden_size + self.signals * len(FEATURES) + self.num_candidates * per_candidate

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        inputs = generate_candidates(sessions, self.signals, self.extended)._asdict()
        if not self.features:
            del inputs["features"]
        return inputs

    def reorders(self, actions: Tensor) -> Tensor:
        """Return [..., 1] which `actions` [..., action] depart from the model's own ranking."""
        return actions.abs().amax(-1, keepdim=True) != 0  # several times faster than `any`

    def scored_candidates(self, sessions: SessionBatch, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates [rows, 1, candidates] and their scores. Padding scores -inf."""
        items = sessions["candidates"][:, None]
        return items, self.score(sessions, actions).masked_fill_(items < 0, -torch.inf)

    def slates(self, sessions: SessionBatch, actions: Tensor, k: int) -> Tensor:
        items, scores = self.scored_candidates(sessions, actions)
        # The zero action keeps the model's order even where its probabilities underflow and tie.
        places = scores.topk(k).indices.where(
            self.reorders(actions), torch.arange(k, device=items.device)
        )
        return items.long().take_along_dim(places, 2)

    def scores(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        source = sessions.source
        neutral = source.model.all_scores(sessions.state, source.histories.n_items)
        items, own = (part[:, 0] for part in self.scored_candidates(sessions, action[:, None]))
        lowest = own.where(own.isfinite(), torch.inf).amin(1, True)
        # Padding is scattered into one extra column, which is then dropped.
        scores = torch.cat([neutral - neutral.amax(1, True) + lowest - 1, lowest], 1)
        scores.scatter_(1, items.long() % scores.shape[1], own)
        return scores[:, :-1].where(self.reorders(action), neutral)

    def ranks(self, sessions: SessionBatch, actions: Tensor, cutoff: int) -> Tensor:
        scores, held, place = self._locate_targets(sessions, actions)
        own = scores.gather(2, place[:, None, None].expand(-1, actions.shape[1], 1))
        ranks = self.num_candidates - (scores < own).sum(2, dtype=torch.uint8)
        neutral = sessions["neutral_ranks"]
        others = torch.full_like(neutral, cutoff + 1)
        if cutoff > FROM_MODEL:  # only when a run is scored, so the host sync does no harm
            rows = (~held & (neutral <= cutoff)).nonzero()[:, 0]
            others[rows] = neutral[rows] + _count_overtaking(sessions.take(rows))
        ranks = ranks.long().where(held[:, None], others[:, None]).clamp_(max=cutoff + 1)
        # Rounding could tie two log-probabilities whose scores differ.
        return ranks.where(self.reorders(actions)[..., 0], neutral[:, None])

    def cross_entropy(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        scores, held, place = self._locate_targets(sessions, action[:, None])
        return cross_entropy(scores[:, 0], place, reduction="none") * held

    def _locate_targets(
        self, sessions: SessionBatch, actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the candidates' scores, whether the next item is among them, and its place."""
        items, scores = self.scored_candidates(sessions, actions)
        # An item is listed once at most, and this product is several times faster than `max`.
        matches = (items[:, 0] == sessions["targets"][:, None].int()).float()
        places = matches @ torch.arange(
            1, matches.shape[1] + 1, dtype=matches.dtype, device=items.device
        )
        return scores, places > 0, (places.long() - 1).clamp_(min=0)


def _count_overtaking(sessions: SessionBatch) -> Tensor:
    """Return how many candidates the model ranks below a next item that is not among them."""
    items, catalogue = sessions["candidates"].long(), sessions.source.model.catalogue
    both = torch.cat([sessions["targets"][:, None], items.clamp(min=0)], 1)
    rows = _BLOCK_ROWS if items.is_cpu else max(len(items), 1)
    blocks = zip(sessions.state[:, None].split(rows), both.split(rows), strict=True)
    scores = torch.cat([catalogue.scores(*block)[:, 0] for block in blocks])
    return ((scores[:, 1:] < scores[:, :1]) & (items >= 0)).sum(1)


class Boost(Reranker):
    """Scores each candidate by (1 + a_0) logp + 4 sum_f a_f signal_f."""

    options = ("value_signal",)
    actions = {"model": "scales the model's log-probabilities"} | SIGNALS
    features = dict.fromkeys(FEATURES, (0.0, HIGHEST_FEATURE))
    acts_before_first_item = True
    signals = True

    def __init__(self, value_signal: bool = False) -> None:
        super().__init__(signals=True)
        if value_signal:
            self.actions = {**self.actions, "item_value": _VALUE_MEANING}
        self.families = _families(self.actions)

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        inputs = super().read(sessions)
        if "item_value" in self.actions:
            values = value_levels(sessions, inputs["candidates"])
            inputs["signals"] = torch.cat([inputs["signals"], values[:, None]], 1)
        return inputs

    def score(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        scaled = (1 + actions[..., :1]) * sessions["logp"][:, None]
        weights = actions[..., 1:] * (SIGNAL_GAIN / LEVELS)
        if actions.shape[1] > 1 or actions.requires_grad or not actions.is_cpu:
            return torch.baddbmm(scaled, weights, sessions["signals"].float())
        table, rows = sessions.source.locate(sessions, "signals")
        _add_signals(*(part.numpy() for part in (scaled, weights, table, rows)))
        return scaled

    def explain(self, sessions: SessionBatch, action: Tensor, item: int) -> dict[str, float]:
        signals = (sessions["signals"][0] * (sessions["candidates"][0] == item)).sum(1)
        parts = SIGNAL_GAIN / LEVELS * action[0, 1:] * signals
        return dict(zip(list(self.actions)[1:], parts.tolist(), strict=True))


@compiled(nogil=True, fastmath={"contract"})
def _add_signals(
    scores: np.ndarray, weights: np.ndarray, table: np.ndarray, rows: np.ndarray
) -> None:
    """Add `weights @ table[rows]` to `scores`. Copying the bytes as floats would double a step."""
    # Taking several rows in turn lets the processor fetch them from memory at once.
    for start in range(0, len(rows), _INTERLEAVED_ROWS):
        for signal in range(table.shape[1]):
            for index in range(start, min(start + _INTERLEAVED_ROWS, len(rows))):
                own, levels = scores[index, 0], table[rows[index], signal]
                weight = weights[index, 0, signal]
                for place in range(CANDIDATES):
                    own[place] += weight * np.float32(levels[place])


class Slate(Reranker):
    """Scores candidate j of C by 32 (a_j - j / C), so that an action can ask for any slate.

    Its features are a block of C values for each of `columns`, and then those of `boost`, if it
    reads the signals. It keeps the blocks as bytes, and `slate_features` expands them.
    """

    extended = True
    scores_each_candidate = True
    value_signal = True

    def __init__(self, signals: bool = False) -> None:
        super().__init__(signals)
        self.acts_before_first_item = signals
        self.columns = {
            "logp": "the model's log-probability",
            "recent": f"it is among the session's last {_RECENT_ITEMS} items",
            "value": _VALUE_MEANING,
        } | (RANKER_SIGNALS if signals else {})
        self.meanings = self.columns
        self.families = _families(self.columns)
        self.features = {
            f"{column}_{place}": (0.0, HIGHEST_SIGNAL)
            for column in self.columns
            for place in range(self.num_candidates)
        } | (Boost.features if signals else {})

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        inputs = super().read(sessions)
        items = inputs["candidates"]
        recent = is_recent(sessions, items).byte() * LEVELS
        columns = recent, value_levels(sessions, items) * (items >= 0)
        return inputs | {"slate_columns": torch.stack(columns, 1)}

    def score(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        return SLATE_UNIT * (actions - _places(actions))


class Item(Slate):
    """Puts one candidate first, and fills the slate with the model's top items.

    On tensors, an action has one component: the candidate's index.
    """

    scores_each_candidate = False

    def action_size(self, hidden_size: int) -> int:
        return 1

    def action_space(self, hidden_size: int) -> spaces.Space:
        return spaces.Discrete(self.num_candidates)

    def score(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        chosen = actions == torch.arange(self.num_candidates, device=actions.device)
        return super().score(sessions, chosen.float())


def slate_features(sessions: SessionBatch) -> Tensor:
    """Return the features [rows, features] that `Slate` declares, from the bytes that it read."""
    logp = (HIGHEST_SIGNAL + sessions["logp"] / LOGP_UNIT).clamp_(min=0)
    levels = [sessions[name].flatten(1) for name in ("slate_columns", "signals")]
    features = sessions["features"]
    observed = torch.cat([logp * (sessions["candidates"] >= 0), *levels, features], 1)
    observed[:, logp.shape[1] : -features.shape[1] or None].div_(LEVELS)
    return observed


def slate_action(logits: Tensor) -> Tensor:
    """Return the action under which `Slate` scores candidates by the log-softmax of `logits`."""
    scores = (logits.log_softmax(-1) / SLATE_UNIT).clamp(min=-1)
    # Both brackets are multiples of 2 ** -23, so the sum is exact, and equal logits still tie.
    return (scores - 1) + (_places(logits) + 1)


def _places(like: Tensor) -> Tensor:
    """Return j / C for each of C candidates, rounded down to a short binary fraction."""
    count = like.shape[-1]
    places = torch.arange(count, dtype=like.dtype, device=like.device)
    return places * _PLACE_STEPS // count / _PLACE_STEPS


def _families(names: Collection[str]) -> dict[str, ActionFamily]:
    return {
        family: ActionFamily(meaning, members)
        for family, meaning in _FAMILIES.items()
        if (members := tuple(name for name in names if name.split("_")[0] == family))
    }


def count_matches(candidates: Tensor, items: Tensor, weights: Tensor) -> Tensor:
    """Return the summed `weights` [n] of the `items` [rows, n] that equal each candidate.

    Padding matches nothing.
    """
    if items.is_cpu:
        arrays = (part.contiguous().numpy() for part in (candidates, items, weights))
        return torch.from_numpy(_count_matches(*arrays))
    return (candidates[..., None] == items[:, None]).float() @ weights * (candidates >= 0)


@compiled(nogil=True)
def _count_matches(candidates: np.ndarray, items: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Do `count_matches` on the CPU, where torch's would take a fifth of a simulated step."""
    counts = np.zeros(candidates.shape, np.float32)
    for row, own in enumerate(candidates):
        for column, item in enumerate(items[row]):
            if item >= 0:
                for place in range(len(own)):
                    counts[row, place] += weights[column] * np.float32(own[place] == item)
    return counts


def is_recent(sessions: SessionBatch, candidates: Tensor) -> Tensor:
    """Return whether each candidate is among its session's latest items."""
    ones = sessions.state.new_ones(_RECENT_ITEMS)
    return count_matches(candidates, sessions.recent_items(_RECENT_ITEMS), ones) > 0


def value_levels(sessions: SessionBatch, candidates: Tensor) -> Tensor:
    """Return the log of each candidate's usual value, as a signal in `LEVELS`."""
    levels = sessions.source.model.derived(_value_table, sessions.source.log)
    return levels[candidates.long().clamp(max=len(levels) - 1)]


def _value_table(model: FrozenModel, log: Log) -> Tensor:
    """Return each item's quantised log value, as known from the model's training sessions.

    An item of unknown value counts as the median item. So does the last entry, which stands for
    any item that is added later.
    """
    values = np.append(usual_values(log, model.split), np.nan)
    median = np.median(values[values > 0]) if (values > 0).any() else 1.0
    ratios = np.nan_to_num(values / median, nan=1)
    logs = np.log(ratios.clip(np.exp(-LOG_VALUE_UNIT), np.exp(LOG_VALUE_UNIT)))
    return model.tensor(np.rint((1 + logs / LOG_VALUE_UNIT) * LEVELS).astype(np.uint8))

"""A read is a weighted sum of item directions: added to a state, it raises those items' scores."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, normalize

from hgru_gym.data.log import chunks, offsets
from hgru_gym.envs.memory.timeline import (
    MEMORY_SIZE,
    SESSION_WINDOW,
    Pieces,
    Timeline,
    remembered_sessions,
)
from hgru_gym.model.frozen import FrozenModel, Replay

READS = (
    "similar",
    "recent",
    "kindred",
    "own",
    "own_after",
    "session",
    "session_after",
    "rules",
    "rules_before",
    "rules_previous",
)
_SHARE, _COSINE, _LOG_MASS, _LOG_COUNT = (0.0, 1.0), (-1.0, 1.0), (-3.0, 1.5), (0.0, 4.0)
# Name: bounds. Logs of probabilities are divided by 5, and logs of counts by 3.
FEATURES = {
    "log_step": _LOG_COUNT,
    "top_score": _LOG_MASS,
    "last_score": _LOG_MASS,
    "last_in_memory": _SHARE,
    "last_is_repeat": _SHARE,
    "in_memory_share": _SHARE,
    "repeat_share": _SHARE,
    "last_two_equal": _SHARE,
    "memory_size": _LOG_COUNT,
    "memory_repeats": _SHARE,
    "memory_session_repeats": _SHARE,
    "memory_mass": _LOG_MASS,
    "memory_cosine": _COSINE,
    "similar_peak": _SHARE,
    "similar_score": _LOG_MASS,
    "recent_peak": _SHARE,
    "recent_score": _LOG_MASS,
    "recent_cosine": _COSINE,
    "kindred_peak": _SHARE,
    "kindred_score": _LOG_MASS,
    "kindred_overlap": _SHARE,
    "own_peak": _SHARE,
    "own_after_count": _LOG_COUNT,
    "own_after_peak": _SHARE,
    "session_mass": _LOG_MASS,
    "session_cosine": _COSINE,
    "rules_count": _LOG_COUNT,
    "rules_peak": _SHARE,
    "rules_before_count": _LOG_COUNT,
    "rules_before_peak": _SHARE,
    "rules_previous_count": _LOG_COUNT,
    "rules_previous_peak": _SHARE,
}
_BOUNDS = np.array(list(FEATURES.values()), np.float32).T
POPULAR = 1024  # probabilities are normalised over this many items, and the memory's
_CONTEXT, _CONTEXT_DECAY = 8, 0.7
_OLDEST_SESSION = 63  # for `kindred`, older sessions count as one
_MASKED = -1e4
_TIMELINE_EVENTS = 1 << 19


def read_sessions(replay: Replay, sessions: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """After each event of the sorted `sessions`: the state [events, H], the reads
    [events, reads, H] and the features [events, features]."""
    log, model = replay.log, replay.model
    bounds = offsets(log.session_lengths[sessions])
    states = model.network.items.new_empty(bounds[-1], model.hidden_size)
    reads, features = _allocate(states)
    users = log.session_users[sessions]
    past = log.session_offsets[sessions] - log.session_offsets[log.user_offsets[users]]
    # A user's consecutive sessions share most of their memory.
    unshared = np.minimum(past, np.diff(log.session_offsets[sessions], prepend=0))
    for part in chunks(np.minimum(unshared, MEMORY_SIZE) + np.diff(bounds), _TIMELINE_EVENTS):
        held = remembered_sessions(log, sessions[part])
        timeline = Timeline(
            log.items[log.events(held)],
            log.session_lengths[held],
            log.session_users[held],
            np.searchsorted(held, sessions[part]),
            replay.states(held),
        )
        rows = slice(bounds[part.start], bounds[part.stop])
        states[rows] = timeline.states[model.tensor(timeline.events)]
        _fill(model, timeline, False, reads[rows], features[rows])
    return states, reads, features


def read_timeline(model: FrozenModel, timeline: Timeline, last: Tensor) -> tuple[Tensor, Tensor]:
    """The reads and features at each read session's last event, whose states are `last`."""
    reads, features = _allocate(last)
    _fill(model, timeline, True, reads, features)
    return reads, features


def _allocate(states: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = states.shape
    return states.new_empty(rows, len(READS), size), states.new_empty(rows, len(FEATURES))


def _fill(
    model: FrozenModel, timeline: Timeline, last_only: bool, reads: Tensor, features: Tensor
) -> None:
    for pieces in timeline.pieces(last_only):
        reading = _Reading(model, timeline, pieces)
        for table, found, names in (
            (reads, reading.reads, READS),
            (features, reading.features, FEATURES),
        ):
            stacked = torch.stack([found[name] for name in names], 2).flatten(0, 1)
            table.index_copy_(0, pieces.rows, stacked.index_select(0, pieces.real))
    features.clamp_(*model.tensor(_BOUNDS))


class _Reading:
    """The reads [B, T, H] and features [B, T] of one batch.

    Masks are added to logits as a large negative number. So a feature with nothing to read is
    zero, or hugely negative until it is clipped to its lower bound.
    """

    def __init__(self, model: FrozenModel, timeline: Timeline, pieces: Pieces) -> None:
        self.model, self.timeline, self.pieces = model, timeline, pieces
        self.reads: dict[str, Tensor] = {}
        self.features: dict[str, Tensor] = {}
        self.states = embedding(pieces.events, timeline.states)
        self.units = normalize(self.states, dim=2)
        self.last = timeline.items[pieces.events]
        self.previous = timeline.items[pieces.events - (pieces.positions > 0).long()]
        self._read_memory()
        self._read_session()
        self._read_rules()

    def _read_memory(self) -> None:
        pieces, features, catalogue = self.pieces, self.features, self.model.catalogue
        items, remembered = self.timeline.items[pieces.memory], pieces.remembered[:, None]
        padding = _mask(remembered)
        scores = catalogue.scores(self.states, items).add_(padding)
        popular = catalogue.scores(self.states, slice(POPULAR))
        top = torch.maximum(scores.amax(2), popular.amax(2))[..., None]
        # The floor keeps exp away from denormals, which are very slow.
        masses = (scores - top).clamp_(min=-60).exp_()
        rare = (items >= POPULAR) & ~pieces.seen_before & pieces.remembered
        total = (
            popular.sub_(top).clamp_(min=-60).exp_().sum(2, True) + masses @ rare[..., None].float()
        )
        self.log_total = top + total.log()
        scores -= self.log_total
        cosines = self._cosines(pieces.memory - 1).add_(padding)
        fresh = self._unseen(items[:, None]).mul_(remembered)
        fresh_scores = (fresh - 1).mul_(-_MASKED)
        any_fresh, any_memory = fresh.amax(2, True), remembered.any(2, True)
        log_ages = pieces.ages[:, None].float().log1p()
        overlap = self._overlap(items)
        followed = (self.timeline.items[pieces.memory - 1][:, None] == self.last[..., None]) * (
            (-0.5 * log_ages).exp() * remembered
        )
        count = followed.sum(2, True)
        recent = (
            fresh_scores.add(cosines, alpha=4).add_(scores, alpha=0.5).sub_(log_ages, alpha=1.5)
        )
        kindred = fresh_scores.add(overlap, alpha=4).add_(scores, alpha=0.7)
        contenders = (
            (scores + 3.5).clamp_(min=-60).sigmoid_().mul_(fresh).mul_(~pieces.seen_before[:, None])
        )
        weights = {
            "own": contenders.div_(contenders.norm(dim=2, keepdim=True).clamp_(min=1)),
            "similar": (15 * cosines).softmax(2).mul_(any_memory),
            "recent": recent.softmax(2).mul_(any_fresh),
            "kindred": kindred.softmax(2).mul_(any_fresh),
            "own_after": followed.div_(0.5 + count),
        }
        directions = embedding(items, self.model.directions)
        for name, weight in weights.items():
            self.reads[name] = weight @ directions
            features[f"{name}_peak"] = weight.amax(2)
        for name, readable in (
            ("similar", any_memory),
            ("recent", any_fresh > 0),
            ("kindred", any_fresh > 0),
        ):
            features[f"{name}_score"] = (
                (weights[name] * scores).sum(2) + _mask(readable)[..., 0]
            ) / 5
        features["recent_cosine"] = (weights["recent"] * cosines).sum(2)
        size = remembered.sum(2).expand_as(self.last)
        features["top_score"] = -total[..., 0].log() / 5
        features["memory_size"] = size.log1p() / 3
        features["memory_repeats"] = pieces.seen_before.sum(1, True) / size.clamp(min=1)
        features["memory_session_repeats"] = pieces.repeated.sum(1, True) / size.clamp(min=1)
        features["memory_mass"] = (masses.sum(2) / total[..., 0]).log() / 5
        features["memory_cosine"] = cosines.amax(2)
        features["kindred_overlap"] = overlap.amax(2)
        features["own_after_count"] = count[..., 0].log1p() / 3

    def _overlap(self, items: Tensor) -> Tensor:
        """[B, T, M] How much of the last few items each memory entry's session also held."""
        pieces = self.pieces
        # The piece's own events, and the few before it.
        span = torch.arange(1 - _CONTEXT, self.last.shape[1], device=items.device)
        positions = pieces.positions[:, :1] + span
        inside = (positions >= 0) & (positions <= pieces.positions.amax(1, True))
        latest = self.timeline.items[pieces.events[:, :1] + span * inside]
        lags = torch.where(inside[:, None], pieces.positions[..., None] - positions[:, None], -1)
        matches = (latest[..., None] == items.where(pieces.remembered, -1)[:, None]).float()
        ages = pieces.ages.clamp(max=_OLDEST_SESSION)[:, None]
        held = matches.new_zeros(*latest.shape, min(pieces.oldest, _OLDEST_SESSION) + 1)
        held.scatter_add_(2, ages.expand_as(matches), matches).clamp_(max=1)
        return (_decayed(lags) @ held).gather(2, ages.expand(-1, self.last.shape[1], -1))

    def _read_session(self) -> None:
        pieces, reads, features = self.pieces, self.reads, self.features
        items, lags = self.timeline.items[pieces.window], pieces.lags
        directions = embedding(items, self.model.directions)
        visible = _mask((lags >= 0) & (lags < SESSION_WINDOW))
        scores = self.model.catalogue.scores(self.states, items).sub_(self.log_total).add_(visible)
        # An event can be recalled as a successor if the one before it is in the window too.
        follows = (lags >= 0) & (lags < pieces.positions.clamp(max=SESSION_WINDOW - 1)[..., None])
        cosines = self._cosines(pieces.window - 1).add_(_mask(follows))
        started = pieces.positions > 0
        reads["session"] = scores.softmax(2) @ directions
        reads["session_after"] = (15 * cosines).softmax(2).mul_(started[..., None]) @ directions
        names = ("last_in_memory", "last_is_repeat", "in_memory_share", "repeat_share")
        features.update(zip(names, pieces.history.unbind(2), strict=True))
        features["log_step"] = pieces.positions.log1p() / 3
        features["last_score"] = (scores * (lags == 0)).sum(2) / 5
        features["last_two_equal"] = ((self.last == self.previous) & started).float()
        features["session_mass"] = scores.logsumexp(2) / 5
        features["session_cosine"] = cosines.amax(2)

    def _read_rules(self) -> None:
        rules, started = self.model.rules, self.pieces.positions[..., None] > 0
        assert rules is not None
        for name, all_items, all_counts, source in (
            ("rules", rules.after_items, rules.after_counts, self.last),
            ("rules_before", rules.before_items, rules.before_counts, self.last),
            ("rules_previous", rules.after_items, rules.after_counts, self.previous),
        ):
            items, counts = all_items[source], all_counts[source]
            weights = counts * counts.sqrt()
            if name != "rules":
                weights *= self._unseen(items)
            if name == "rules_previous":
                weights *= started
            total = weights.sum(2, True)
            weights /= 1 + total
            self.reads[name] = embedding_bag(
                items.flatten(0, 1),
                self.model.directions,
                per_sample_weights=weights.flatten(0, 1),
                mode="sum",
            ).view_as(self.states)
            self.features[f"{name}_count"] = total[..., 0].log1p() / 3
            self.features[f"{name}_peak"] = weights.amax(2)

    def _cosines(self, events: Tensor) -> Tensor:
        """[B, T, N] between each current state and the states after `events` [B, N]."""
        states = embedding(events.clamp(min=0), self.timeline.states)
        return (self.units @ states.mT).div_(states.norm(dim=2).clamp_(min=1e-12)[:, None])

    def _unseen(self, items: Tensor) -> Tensor:
        """[B, T, N] 1 where `items` [B, 1 or T, N] are not yet in the session, else 0."""
        first = self.timeline.first_position(self.pieces.keys[:, None, None] + items)
        return (first.float() - self.pieces.positions[..., None].float()).clamp_(0, 1)


def _mask(allowed: Tensor) -> Tensor:
    return ~allowed * _MASKED


def _decayed(lags: Tensor) -> Tensor:
    """Weights on the last few events that fall with their lag, and sum to one."""
    weights = _CONTEXT_DECAY ** lags.clamp(0, _CONTEXT) * ((lags >= 0) & (lags < _CONTEXT))
    return weights / weights.sum(2, True)

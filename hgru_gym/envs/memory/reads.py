"""Computes the reads. A read is an attention-weighted sum of item directions.

Added to a session state, it raises the scores of the items that it attends to.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, normalize

from hgru_gym.envs.memory.timeline import SESSION_WINDOW, PaddedEvents, Timeline, timelines
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch

# The meaning of each read, in the order of the action.
READS = {
    "similar": "what followed the user's similar moments",
    "recent": "items of the user's latest sessions",
    "kindred": "items of the user's sessions like this one",
    "own": "the user's own likely items",
    "own_after": "what the user had after the last item",
    "session": "this session's items",
    "session_after": "what followed similar moments in this session",
    "rules": "what people had after the last item",
    "rules_before": "what people had before the last item",
    "rules_previous": "what people had after the item before it",
}
LOG_MASS_UNIT, LOG_COUNT_UNIT = 5, 3  # logs of probabilities and of counts are divided by these
_SHARE, _COSINE, _LOG_MASS, _LOG_COUNT = (0.0, 1.0), (-1.0, 1.0), (-3.0, 1.5), (0.0, 4.0)
# The bounds of each feature, in the order of the observation.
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
POPULAR = 1024  # probabilities are normalised over this many items, and the memory's
_LEAST_EXPONENT = -60  # keeps exp away from denormals, which are very slow
_RECENT_COSINE, _RECENT_LOGP, _RECENT_LOG_AGE = 4, 0.5, -1.5
_KINDRED_OVERLAP, _KINDRED_LOGP = 4, 0.7
_CONTENDER_LOGP = -3.5  # an item this likely counts half in `own`
_AFTER_AGE_POWER, _AFTER_PRIOR = -0.5, 0.5
_CONTEXT, _CONTEXT_DECAY = 8, 0.7
_OLDEST_SESSION = 63  # for `kindred`, older sessions count as one
MASKED = -1e4
SHARPNESS = 15  # the inverse temperature of the softmax over the cosines of states
_BOUNDS = np.array(list(FEATURES.values()), np.float32).T


def read_memory(sessions: SessionBatch) -> dict[str, Tensor]:
    """Return the `reads` [rows, reads, H] and the `features` [rows, features] of each session.

    Both are zero for a session with no event yet.
    """
    model = sessions.source.model
    reads = model.zeros(len(sessions), len(READS), model.hidden_size)
    features = model.zeros(len(sessions), len(FEATURES))
    for timeline in timelines(sessions):
        for events in timeline.batches():
            reader = _Reader(model, timeline, events)
            for read in (_read_past, _read_session, _read_rules):
                read(reader)
            for table, found, names in (
                (reads, reader.reads, READS),
                (features, reader.features, FEATURES),
            ):
                stacked = torch.stack([found[name] for name in names], 2).flatten(0, 1)
                table.index_copy_(0, events.rows, stacked.index_select(0, events.real).float())
    return {"reads": reads, "features": features.clamp_(*model.tensor(_BOUNDS))}


class _Reader:
    """Collects the reads [B, T, H] and the features [B, T] of one padded batch.

    Masks are added to logits as a large negative number. So a feature with nothing to read is
    zero, or hugely negative until it is clipped to its lower bound.
    """

    log_total: Tensor  # [B, T, 1] the log of the softmax's normaliser

    def __init__(self, model: FrozenModel, timeline: Timeline, batch: PaddedEvents) -> None:
        self.model = model
        self.timeline = timeline
        self.batch = batch
        self.reads: dict[str, Tensor] = {}
        self.features: dict[str, Tensor] = {}
        self.states = embedding(batch.events, timeline.states)
        self._units = normalize(self.states, dim=2)
        self.started = batch.positions > 0
        self.last = timeline.items[batch.events]
        self.previous = timeline.items[batch.events - self.started.long()]

    def project(self, items: Tensor, weights: dict[str, Tensor]) -> None:
        """Add a read for each of `weights` [B, T, N], over `items` [B, N]."""
        directions = self.rows(self.model.directions, items)
        self.reads |= {name: weight @ directions for name, weight in weights.items()}

    def rows(self, table: Tensor, items: Tensor) -> Tensor:
        """Return rows of one of the model's tables, with zeros for items that it does not know."""
        rows = embedding(items.clamp(max=len(table) - 1), table)
        return rows.masked_fill_((items >= len(table))[..., None], 0)

    def cosines(self, events: Tensor) -> Tensor:
        """Return [B, T, N] the cosines of the current states with those after `events` [B, N]."""
        states = embedding(events.clamp(min=0), self.timeline.states)
        return (self._units @ states.mT).div_(states.norm(dim=2).clamp_(min=1e-12)[:, None])

    def unseen(self, items: Tensor) -> Tensor:
        """Return [B, T, N] 1 where `items` [B, 1 or T, N] are not yet in the session, else 0."""
        first = self.timeline.first_position(self.batch.keys[:, None, None] + items)
        return (first.float() - self.batch.positions[..., None].float()).clamp_(0, 1)


def _mask(allowed: Tensor) -> Tensor:
    return (~allowed).float().mul_(MASKED)


def _read_past(reader: _Reader) -> None:
    """Add the reads of the user's earlier sessions."""
    batch, features, all_items = reader.batch, reader.features, reader.timeline.items
    items, remembered = all_items[batch.memory], batch.remembered[:, None]
    logp = _log_probabilities(reader, items)
    cosines = reader.cosines(batch.memory - 1).add_(_mask(remembered))
    fresh = reader.unseen(items[:, None]).mul_(remembered)
    stale, any_fresh = (1 - fresh).mul_(MASKED), fresh.amax(2, True) > 0
    log_ages, overlap = batch.ages[:, None].float().log1p(), _overlap(reader, items)

    recent = stale.add(cosines, alpha=_RECENT_COSINE).add_(logp, alpha=_RECENT_LOGP)
    kindred = stale.add(overlap, alpha=_KINDRED_OVERLAP).add_(logp, alpha=_KINDRED_LOGP)
    weights = {}
    for name, logits, readable in (
        ("similar", SHARPNESS * cosines, remembered.any(2, True)),
        ("recent", recent.add_(log_ages, alpha=_RECENT_LOG_AGE), any_fresh),
        ("kindred", kindred, any_fresh),
    ):
        weights[name] = logits.softmax(2).mul_(readable)
        mean_logp = (weights[name] * logp).sum(2) + _mask(readable)[..., 0]
        features[f"{name}_score"] = mean_logp / LOG_MASS_UNIT
    own = (logp - _CONTENDER_LOGP).clamp_(min=_LEAST_EXPONENT).sigmoid_()
    own.mul_(fresh).mul_(~batch.seen_before[:, None])
    weights["own"] = own.div_(own.norm(dim=2, keepdim=True).clamp_(min=1))
    after = all_items[batch.memory - 1][:, None] == reader.last[..., None]
    after = after * ((_AFTER_AGE_POWER * log_ages).exp() * remembered)
    features["own_after_count"] = after.sum(2).log1p() / LOG_COUNT_UNIT
    weights["own_after"] = after.div_(_AFTER_PRIOR + after.sum(2, True))
    reader.project(items, weights)

    size = remembered.sum(2).expand_as(reader.last)
    features |= {f"{name}_peak": weight.amax(2) for name, weight in weights.items()}
    features["recent_cosine"] = (weights["recent"] * cosines).sum(2)
    features["memory_size"] = size.log1p() / LOG_COUNT_UNIT
    features["memory_repeats"] = batch.seen_before.sum(1, True) / size.clamp(min=1)
    features["memory_session_repeats"] = batch.repeated.sum(1, True) / size.clamp(min=1)
    features["memory_cosine"], features["kindred_overlap"] = cosines.amax(2), overlap.amax(2)


def _log_probabilities(reader: _Reader, items: Tensor) -> Tensor:
    """Return [B, T, M] the log-probabilities of the memory's items, and set `log_total`."""
    batch, catalogue = reader.batch, reader.model.catalogue
    scores = catalogue.scores(reader.states, items).add_(_mask(batch.remembered[:, None]))
    popular = catalogue.scores(reader.states, slice(POPULAR))
    top = torch.maximum(scores.amax(2), popular.amax(2))[..., None]
    masses = (scores - top).clamp_(min=_LEAST_EXPONENT).exp_()
    rare = (items >= POPULAR) & ~batch.seen_before & batch.remembered
    total = popular.sub_(top).clamp_(min=_LEAST_EXPONENT).exp_().sum(2, True)
    total += masses @ rare[..., None].float()
    reader.log_total = top + total.log()
    reader.features["top_score"] = -total[..., 0].log() / LOG_MASS_UNIT
    reader.features["memory_mass"] = (masses.sum(2) / total[..., 0]).log() / LOG_MASS_UNIT
    return scores.sub_(reader.log_total)


def _overlap(reader: _Reader, items: Tensor) -> Tensor:
    """Return [B, T, M] the share of the last few items that each entry's session also held."""
    batch, steps = reader.batch, reader.last.shape[1]
    # The row's own events, and the few before them.
    shifts = torch.arange(1 - _CONTEXT, steps, device=items.device)
    positions = batch.positions[:, :1] + shifts
    inside = (positions >= 0) & (positions <= batch.positions.amax(1, True))
    latest = reader.timeline.items[batch.events[:, :1] + shifts * inside]
    lags = torch.where(inside[:, None], batch.positions[..., None] - positions[:, None], -1)
    decays = _CONTEXT_DECAY ** lags.clamp(0, _CONTEXT).float() * ((lags >= 0) & (lags < _CONTEXT))
    matches = (latest[..., None] == items.where(batch.remembered, -1)[:, None]).float()
    ages = batch.ages.clamp(max=_OLDEST_SESSION)[:, None]
    held = matches.new_zeros(*latest.shape, min(batch.oldest, _OLDEST_SESSION) + 1)
    held.scatter_add_(2, ages.expand_as(matches), matches).clamp_(max=1)
    return (decays / decays.sum(2, True) @ held).gather(2, ages.expand(-1, steps, -1))


def _read_session(reader: _Reader) -> None:
    """Add the reads of this session."""
    batch, features = reader.batch, reader.features
    items, lags = reader.timeline.items[batch.window], batch.lags
    logp = reader.model.catalogue.scores(reader.states, items).sub_(reader.log_total)
    logp += _mask((lags >= 0) & (lags < SESSION_WINDOW))
    # An event can be recalled as a successor if the one before it is in the window too.
    follows = (lags >= 0) & (lags < batch.positions.clamp(max=SESSION_WINDOW - 1)[..., None])
    cosines = reader.cosines(batch.window - 1).add_(_mask(follows))
    after = (SHARPNESS * cosines).softmax(2).mul_(reader.started[..., None])
    reader.project(items, {"session": logp.softmax(2), "session_after": after})
    names = ("last_in_memory", "last_is_repeat", "in_memory_share", "repeat_share")
    features.update(zip(names, batch.history.unbind(2), strict=True))
    features["log_step"] = batch.positions.log1p() / LOG_COUNT_UNIT
    features["last_score"] = (logp * (lags == 0)).sum(2) / LOG_MASS_UNIT
    features["last_two_equal"] = ((reader.last == reader.previous) & reader.started).float()
    features["session_mass"] = logp.logsumexp(2) / LOG_MASS_UNIT
    features["session_cosine"] = cosines.amax(2)


def _read_rules(reader: _Reader) -> None:
    """Add the reads of the sequential rules that start from the last two items."""
    rules, last, started = reader.model.rules, reader.last, reader.started[..., None]
    assert rules is not None
    for name, source, (items, counts), fresh_only, readable in (
        ("rules", last, rules[:2], False, 1),
        ("rules_before", last, rules[2:], True, 1),
        ("rules_previous", reader.previous, rules[:2], True, started),
    ):
        items, counts = reader.rows(items, source), reader.rows(counts, source)
        weights = counts * counts.sqrt() * readable * (reader.unseen(items) if fresh_only else 1)
        reader.features[f"{name}_count"] = weights.sum(2).log1p() / LOG_COUNT_UNIT
        weights /= 1 + weights.sum(2, True)
        reader.features[f"{name}_peak"] = weights.amax(2)
        reader.reads[name] = embedding_bag(
            items.flatten(0, 1),
            reader.model.directions,
            per_sample_weights=weights.flatten(0, 1),
            mode="sum",
        ).view_as(reader.states)

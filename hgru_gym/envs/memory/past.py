"""Reads of the user's earlier sessions."""

import torch
from torch import Tensor

from hgru_gym.envs.memory.names import LOG_COUNT_UNIT, LOG_MASS_UNIT
from hgru_gym.envs.memory.reading import MASKED, SHARPNESS, Reading, mask

POPULAR = 1024  # probabilities are normalised over this many items, and the memory's
_LEAST_EXPONENT = -60  # keeps exp away from denormals, which are very slow
_RECENT_COSINE, _RECENT_LOGP, _RECENT_LOG_AGE = 4, 0.5, -1.5
_KINDRED_OVERLAP, _KINDRED_LOGP = 4, 0.7
_CONTENDER_LOGP = -3.5  # an item this likely counts half in `own`
_AFTER_AGE_POWER, _AFTER_PRIOR = -0.5, 0.5
_CONTEXT, _CONTEXT_DECAY = 8, 0.7
_OLDEST_SESSION = 63  # for `kindred`, older sessions count as one


def read_past(reading: Reading) -> None:
    spans, features, all_items = reading.spans, reading.features, reading.timeline.items
    items, remembered = all_items[spans.memory], spans.remembered[:, None]
    logp = _log_probabilities(reading, items)
    cosines = reading.cosines(spans.memory - 1).add_(mask(remembered))
    fresh = reading.unseen(items[:, None]).mul_(remembered)
    stale, any_fresh = (1 - fresh).mul_(MASKED), fresh.amax(2, True) > 0
    log_ages, overlap = spans.ages[:, None].float().log1p(), _overlap(reading, items)

    recent = stale.add(cosines, alpha=_RECENT_COSINE).add_(logp, alpha=_RECENT_LOGP)
    kindred = stale.add(overlap, alpha=_KINDRED_OVERLAP).add_(logp, alpha=_KINDRED_LOGP)
    weights = {}
    for name, logits, readable in (
        ("similar", SHARPNESS * cosines, remembered.any(2, True)),
        ("recent", recent.add_(log_ages, alpha=_RECENT_LOG_AGE), any_fresh),
        ("kindred", kindred, any_fresh),
    ):
        weights[name] = logits.softmax(2).mul_(readable)
        mean_logp = (weights[name] * logp).sum(2) + mask(readable)[..., 0]
        features[f"{name}_score"] = mean_logp / LOG_MASS_UNIT
    own = (logp - _CONTENDER_LOGP).clamp_(min=_LEAST_EXPONENT).sigmoid_()
    own.mul_(fresh).mul_(~spans.seen_before[:, None])
    weights["own"] = own.div_(own.norm(dim=2, keepdim=True).clamp_(min=1))
    after = all_items[spans.memory - 1][:, None] == reading.last[..., None]
    after = after * ((_AFTER_AGE_POWER * log_ages).exp() * remembered)
    features["own_after_count"] = after.sum(2).log1p() / LOG_COUNT_UNIT
    weights["own_after"] = after.div_(_AFTER_PRIOR + after.sum(2, True))
    reading.project(items, weights)

    size = remembered.sum(2).expand_as(reading.last)
    features |= {f"{name}_peak": weight.amax(2) for name, weight in weights.items()}
    features["recent_cosine"] = (weights["recent"] * cosines).sum(2)
    features["memory_size"] = size.log1p() / LOG_COUNT_UNIT
    features["memory_repeats"] = spans.seen_before.sum(1, True) / size.clamp(min=1)
    features["memory_session_repeats"] = spans.repeated.sum(1, True) / size.clamp(min=1)
    features["memory_cosine"], features["kindred_overlap"] = cosines.amax(2), overlap.amax(2)


def _log_probabilities(reading: Reading, items: Tensor) -> Tensor:
    """[B, T, M] for the memory's items. Sets `log_total`, and the features that come with it."""
    spans, catalogue = reading.spans, reading.model.catalogue
    scores = catalogue.scores(reading.states, items).add_(mask(spans.remembered[:, None]))
    popular = catalogue.scores(reading.states, slice(POPULAR))
    top = torch.maximum(scores.amax(2), popular.amax(2))[..., None]
    masses = (scores - top).clamp_(min=_LEAST_EXPONENT).exp_()
    rare = (items >= POPULAR) & ~spans.seen_before & spans.remembered
    total = popular.sub_(top).clamp_(min=_LEAST_EXPONENT).exp_().sum(2, True)
    total += masses @ rare[..., None].float()
    reading.log_total = top + total.log()
    reading.features["top_score"] = -total[..., 0].log() / LOG_MASS_UNIT
    reading.features["memory_mass"] = (masses.sum(2) / total[..., 0]).log() / LOG_MASS_UNIT
    return scores.sub_(reading.log_total)


def _overlap(reading: Reading, items: Tensor) -> Tensor:
    """[B, T, M] How much of the last few items each memory entry's session also held."""
    spans, steps = reading.spans, reading.last.shape[1]
    # The span's own events, and the few before it.
    shifts = torch.arange(1 - _CONTEXT, steps, device=items.device)
    positions = spans.positions[:, :1] + shifts
    inside = (positions >= 0) & (positions <= spans.positions.amax(1, True))
    latest = reading.timeline.items[spans.events[:, :1] + shifts * inside]
    lags = torch.where(inside[:, None], spans.positions[..., None] - positions[:, None], -1)
    decays = _CONTEXT_DECAY ** lags.clamp(0, _CONTEXT) * ((lags >= 0) & (lags < _CONTEXT))
    matches = (latest[..., None] == items.where(spans.remembered, -1)[:, None]).float()
    ages = spans.ages.clamp(max=_OLDEST_SESSION)[:, None]
    held = matches.new_zeros(*latest.shape, min(spans.oldest, _OLDEST_SESSION) + 1)
    held.scatter_add_(2, ages.expand_as(matches), matches).clamp_(max=1)
    return (decays / decays.sum(2, True) @ held).gather(2, ages.expand(-1, steps, -1))

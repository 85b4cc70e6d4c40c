"""Reads that need no past: of this session, and of the rules that start from its last items."""

from torch.nn.functional import embedding_bag

from hgru_gym.envs.memory.names import LOG_COUNT_UNIT, LOG_MASS_UNIT
from hgru_gym.envs.memory.reading import SHARPNESS, Reading, mask
from hgru_gym.envs.memory.timeline import SESSION_WINDOW


def read_session(reading: Reading) -> None:
    spans, features = reading.spans, reading.features
    items, lags = reading.timeline.items[spans.window], spans.lags
    logp = reading.model.catalogue.scores(reading.states, items).sub_(reading.log_total)
    logp += mask((lags >= 0) & (lags < SESSION_WINDOW))
    # An event can be recalled as a successor if the one before it is in the window too.
    follows = (lags >= 0) & (lags < spans.positions.clamp(max=SESSION_WINDOW - 1)[..., None])
    cosines = reading.cosines(spans.window - 1).add_(mask(follows))
    after = (SHARPNESS * cosines).softmax(2).mul_(reading.started[..., None])
    reading.project(items, {"session": logp.softmax(2), "session_after": after})
    names = ("last_in_memory", "last_is_repeat", "in_memory_share", "repeat_share")
    features.update(zip(names, spans.history.unbind(2), strict=True))
    features["log_step"] = spans.positions.log1p() / LOG_COUNT_UNIT
    features["last_score"] = (logp * (lags == 0)).sum(2) / LOG_MASS_UNIT
    features["last_two_equal"] = ((reading.last == reading.previous) & reading.started).float()
    features["session_mass"] = logp.logsumexp(2) / LOG_MASS_UNIT
    features["session_cosine"] = cosines.amax(2)


def read_rules(reading: Reading) -> None:
    rules, last, started = reading.model.rules, reading.last, reading.started[..., None]
    assert rules is not None
    for name, source, (items, counts), fresh_only, readable in (
        ("rules", last, rules[:2], False, 1),
        ("rules_before", last, rules[2:], True, 1),
        ("rules_previous", reading.previous, rules[:2], True, started),
    ):
        items, counts = reading.rows(items, source), reading.rows(counts, source)
        weights = counts * counts.sqrt() * readable * (reading.unseen(items) if fresh_only else 1)
        reading.features[f"{name}_count"] = weights.sum(2).log1p() / LOG_COUNT_UNIT
        weights /= 1 + weights.sum(2, True)
        reading.features[f"{name}_peak"] = weights.amax(2)
        reading.reads[name] = embedding_bag(
            items.flatten(0, 1),
            reading.model.directions,
            per_sample_weights=weights.flatten(0, 1),
            mode="sum",
        ).view_as(reading.states)

"""Plain versions of the baselines' scores: one target at a time, in lists and dense arrays."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np


@dataclass
class Moment:
    """All that is known just before a target."""

    session: int
    so_far: list[int]
    earlier: dict[int, list[int]]  # the user's past, oldest first
    events: list[int]  # everyone's known events, oldest first
    known: dict[int, list[int]]  # the same by session, as items

    @property
    def earlier_items(self):
        return [item for items in self.earlier.values() for item in items]


def moments(log, sessions, training):
    owners = log.session_of_event
    times = log.times if log.is_forward else log.session_times[owners]
    for session in sessions:
        earlier = listed(log, range(*log.past(session)))
        items = log.session_items(session).tolist()
        for position in range(len(items)):
            now = times[log.session_offsets[session] + max(position - 1, 0)]
            is_known = np.isin(owners, training) | (log.is_forward & (times < now))
            events = sorted(np.flatnonzero(is_known), key=times.__getitem__)
            known = {}
            for event in events:
                known.setdefault(owners[event], []).append(log.items[event])
            yield Moment(session, items[:position], earlier, events, known)


def listed(log, sessions):
    return {session: log.session_items(session).tolist() for session in sessions}


def successors(sequences, state, weights, n_items):
    scores = np.zeros(n_items)
    for items in sequences:
        for end in range(len(state), len(items)):
            if items[end - len(state) : end] == state:
                for item, weight in zip(items[end:], weights, strict=False):
                    scores[item] += weight
    return scores


def rules(log, moment, weights, boost):
    last = moment.so_far[-1:] or [None]
    shared = successors(moment.known.values(), last, weights, log.n_items)
    own = successors(moment.earlier.values(), last, weights, log.n_items) * (boost > 0)
    return np.where(own > 0, (shared + own) * (1 + boost), shared)


def trending(log, moment):
    counts = np.zeros(log.n_items)
    for age, event in enumerate(reversed(moment.events)):
        counts[log.items[event]] += (1 + age / 200) ** -2
    return counts / (counts.sum() + 3)


def live_rules(log, moment, settings):
    scores = trending(log, moment) * settings.trend_weight
    for item, weight in zip(moment.so_far[::-1], (1, settings.previous_weight), strict=False):
        counts = np.zeros(log.n_items)
        for event in [e for e in moment.events if log.items[e] == item][-settings.occurrences :]:
            session = log.session_of_event[event]
            following = moment.known[session][event + 1 - log.session_offsets[session] :]
            for later, successor in enumerate(following[:6]):
                counts[successor] += settings.later_weight / later if later else 1
        scores += weight * counts / (counts.sum() + 3)
    return scores


def markov_mixture(log, moment, settings):
    scores = np.zeros(log.n_items)
    weights = [0.5**skipped for skipped in range(settings.skips + 1)]
    for order in range(settings.lowest_order, settings.order + 1):
        if order <= len(moment.so_far):
            counts = successors(moment.known.values(), moment.so_far[-order:], weights, log.n_items)
            if counts.any():
                scores += (
                    settings.order_weight**order * counts / (counts.sum() + settings.smoothing)
                )
    return scores


def clustered_markov(log, moment, settings):
    """Every training state adds its transitions to the cluster of each place where it agrees."""
    order, weights = settings.order, [0.5**skipped for skipped in range(settings.skips + 1)]
    state = ([None] * order + moment.so_far)[-order:]
    own, pooled = np.zeros(log.n_items), np.zeros((order, log.n_items))
    for items in moment.known.values():
        for end in range(1, len(items)):
            other = ([None] * order + items[:end])[-order:]
            agree = np.array([a is not None and a == b for a, b in zip(state, other, strict=True)])
            for item, weight in zip(items[end:], weights, strict=False):
                own[item] += weight * agree.all()
                pooled[:, item] += weight * agree
    factors = [settings.own_weight, *settings.decay ** np.arange(order)]
    return sum(
        factor * counts / (counts.sum() + settings.smoothing or 1)
        for factor, counts in zip(factors, [own, *pooled[::-1]], strict=True)
    )


def reminded(scores, moment, settings):
    reminders = np.zeros(len(scores))
    latest_first = list(moment.earlier.values())[::-1]
    for sessions_ago, items in enumerate(latest_first[: settings.reminded_sessions], start=1):
        for item in items:
            reminders[item] += 1 / sessions_ago
    scores = best_is_one(scores) + settings.reminders * best_is_one(reminders)
    scores[moment.so_far + moment.earlier_items * settings.repeats_in_past] *= settings.repeats
    return scores


def context(moment, window, decay, n_items):
    weights = np.zeros(n_items)
    for age, item in enumerate(moment.so_far[::-1][:window]):
        weights[item] += decay**age
    return weights


def session_knn(log, training, moment, settings):
    items = moment.so_far
    if len(items) < settings.extend:
        items = (moment.earlier_items + items)[-settings.extend :]
    ages = {}
    for age, item in enumerate(items[::-1][: settings.window]):
        if fade(age, settings.position_scale):
            ages.setdefault(item, age)

    def offered(item):
        events = [event for event in moment.events if log.items[event] == item][-settings.sample :]
        own = [one for one, past in moment.earlier.items() for x in past if x == item]
        own = own[-settings.neighbours :] if settings.boost else []
        return {*log.session_of_event[events], *own} - {moment.session}

    known = moment.known | moment.earlier
    shared = {}
    for item in ages:
        for session in offered(item):
            shared.setdefault(session, []).append(item)
    similarities = []
    for session, common in shared.items():
        similarity = sum(fade(ages[item], settings.position_scale) for item in common)
        similarity /= math.sqrt(len(set(known[session])))
        days = abs(log.session_times[session] - log.session_times[moment.session]) / 86_400
        similarity *= math.exp(-days / (settings.days_scale or math.inf))
        similarity *= 1 + settings.boost * (session in moment.earlier)
        similarities.append((similarity, session))

    scores = np.zeros(log.n_items)
    for similarity, session in sorted(similarities, reverse=True)[: settings.neighbours]:
        anchor = shared[session][0]
        vote = similarity * math.exp(-ages[anchor] / (settings.anchor_scale or math.inf))
        places = {item: place for place, item in enumerate(known[session])}
        for item, place in places.items():
            scores[item] += vote * fade(abs(place - places[anchor]), settings.distance_scale)
    support = np.maximum(log.support(training), 1)
    return scores * (1 + settings.idf * np.log(len(training) / support).clip(min=0))


def fade(distance, scale):
    return 1.0 if scale is None else math.exp(-distance / scale) * (distance <= 7 * scale)


def best_is_one(scores):
    return scores / (scores.max() or 1)


def by_popularity(items):
    return [item for item, _ in Counter(items.tolist()).most_common()]


def rank(scores, target, popular, excluded=()):
    """Ties go to the more `popular` item. Other items stay tied, and unscored are a miss."""
    places = [popular.index(x) if x in popular else len(popular) for x in range(len(scores))]
    keys = list(zip(-scores.astype(np.float32), places, strict=True))
    if target in excluded or (target not in popular and not scores[target]):
        return 21
    return min(sum(key <= keys[target] for x, key in enumerate(keys) if x not in excluded), 21)

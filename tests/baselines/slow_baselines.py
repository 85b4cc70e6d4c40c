"""Plain versions of the baselines' scores: one target at a time, in lists and dense arrays."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass
class Moment:
    """All that is known just before a target."""

    session: int
    so_far: list[int]
    earlier: dict[int, list[int]]  # the user's past, oldest first

    @property
    def earlier_items(self):
        return [item for items in self.earlier.values() for item in items]


def moments(log, sessions):
    for session in sessions:
        earlier = listed(log, range(*log.past(session)))
        items = log.session_items(session).tolist()
        for position in range(len(items)):
            yield Moment(session, items[:position], earlier)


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


def boosted_rules(log, fitted, moment, weights, boost):
    last = moment.so_far[-1:] or ["start"]
    shared = successors(fitted.values(), last, weights, log.n_items)
    started = [["start", *items] for items in moment.earlier.values()]
    own = successors(started, last, weights, log.n_items)
    return np.where(own > 0, (shared + own) * (1 + boost), shared)


def markov_mixture(log, fitted, moment, settings):
    scores = np.zeros(log.n_items)
    weights = [0.5**skipped for skipped in range(settings.skips + 1)]
    for order in range(settings.lowest_order, settings.order + 1):
        if order <= len(moment.so_far):
            counts = successors(fitted.values(), moment.so_far[-order:], weights, log.n_items)
            if counts.any():
                scores += (
                    settings.order_weight**order * counts / (counts.sum() + settings.smoothing)
                )
    return scores


def clustered_markov(log, fitted, moment, clusters, similarity):
    """Every training state adds its transitions to the cluster of each place where it agrees."""
    order, weights = clusters.order, [0.5**skipped for skipped in range(clusters.skips + 1)]
    state = ([None] * order + moment.so_far)[-order:]
    own, pooled = np.zeros(log.n_items), np.zeros((order, log.n_items))
    for items in fitted.values():
        for end in range(1, len(items)):
            other = ([None] * order + items[:end])[-order:]
            agree = np.array([a is not None and a == b for a, b in zip(state, other, strict=True)])
            for item, weight in zip(items[end:], weights, strict=False):
                own[item] += weight * agree.all()
                pooled[:, item] += weight * agree
    factors = [similarity.own_weight, *similarity.decay ** np.arange(order)]
    return sum(
        factor * counts / (counts.sum() + clusters.smoothing or 1)
        for factor, counts in zip(factors, [own, *pooled[::-1]], strict=True)
    )


def reminded(scores, moment, settings):
    reminders = np.zeros(len(scores))
    latest_first = list(moment.earlier.values())[::-1]
    for sessions_ago, items in enumerate(latest_first[: settings.reminded_sessions], start=1):
        for item in items:
            reminders[item] += 1 / sessions_ago
    scores = best_is_one(scores) + settings.reminders * best_is_one(reminders)
    scores[moment.so_far] *= settings.repeats
    return scores


def context(moment, window, decay, n_items):
    weights = np.zeros(n_items)
    for age, item in enumerate(moment.so_far[::-1][:window]):
        weights[item] += decay**age
    return weights


def session_knn(log, fitted, moment, settings):
    items = moment.so_far
    if len(items) < settings.extend:
        items = (moment.earlier_items + items)[-settings.extend :]
    ages = {}
    for age, item in enumerate(items[::-1][: settings.window]):
        if fade(age, settings.position_scale):
            ages.setdefault(item, age)

    def offered(item):
        holders = [session for session in fitted if item in fitted[session]]
        holders = sorted(holders, key=lambda session: -log.session_times[session])
        if not settings.boost:
            return holders[: settings.sample]
        own = [session for session in moment.earlier if item in moment.earlier[session]]
        others = [
            session for session in holders[: settings.sample] if session not in moment.earlier
        ]
        return others + own[-settings.neighbours :]

    shared = {}
    for item in ages:
        for session in offered(item):
            shared.setdefault(session, []).append(item)
    similarities = []
    for session, common in shared.items():
        similarity = sum(fade(ages[item], settings.position_scale) for item in common)
        similarity /= math.sqrt(len(set(log.session_items(session))))
        days = abs(log.session_times[session] - log.session_times[moment.session]) / 86_400
        similarity *= math.exp(-days / (settings.days_scale or math.inf))
        similarity *= 1 + settings.boost * (session in moment.earlier)
        similarities.append((similarity, session))

    scores = np.zeros(log.n_items)
    for similarity, session in sorted(similarities, reverse=True)[: settings.neighbours]:
        anchor = shared[session][0]
        vote = similarity * math.exp(-ages[anchor] / (settings.anchor_scale or math.inf))
        places = {item: place for place, item in enumerate(log.session_items(session))}
        for item, place in places.items():
            scores[item] += vote * fade(abs(place - places[anchor]), settings.distance_scale)
    support = np.maximum(log.support(np.array(list(fitted))), 1)
    return best_is_one(scores * (1 + settings.idf * np.log(len(fitted) / support).clip(min=0)))


def fade(distance, scale):
    return 1.0 if scale is None else math.exp(-distance / scale) * (distance <= 7 * scale)


def best_is_one(scores):
    return scores / (scores.max() or 1)


def rank(scores, target, known=None):
    """With ties to the lower item. Items from `known` on stay tied, and unscored are a miss."""
    known = known or len(scores)
    keys = [(-score, min(item, known)) for item, score in enumerate(scores)]
    if target >= known and not scores[target]:
        return 21
    return min(sum(key <= keys[target] for key in keys), 21)

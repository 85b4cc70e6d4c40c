"""Every signal and feature of one moment, by plain loops over (session, position) pairs."""

import math
from collections import defaultdict

import numpy as np

from hgru_gym.signals import families, kernels, selection, table
from hgru_gym.signals.families import FAMILIES
from tests import references

NEIGHBOURS = ("next", "pair", "after", "before", "earlier", "alike")


def count(value):
    return math.log1p(value) / families._LOG_UNIT


def share(values, item):
    return count(100 * values.get(item, 0) / (1 + sum(values.values())))


def chance(value):
    return max(0, 2 + math.log(value) / (2 * families._LOG_UNIT))


class Moment:
    """What is known in session `number` after `seen` events."""

    def __init__(self, log, number, seen, split="environment"):
        every = range(len(log.session_times))
        self.items = [log.session_items(s).tolist() for s in every]
        times = [log.times[log.session_offsets[s] : log.session_offsets[s + 1]] for s in every]
        self.now = self.items[number][:seen]
        self.context = self.now[::-1][: families.CONTEXT]
        self.past_sessions = []
        for s in range(log.user_offsets[log.session_users[number]], number):
            if log.is_forward and times[s][-1] >= times[number][0]:
                break
            self.past_sessions.append(s)

        def events(sessions):
            return [(s, i) for s in sessions for i in range(len(self.items[s]))]

        by_time = sorted(events(every), key=lambda event: times[event[0]][event[1]])
        fitted, clock = set(log.sessions(split)), times[number][max(seen - 1, 0)]
        self.past, self.session = events(self.past_sessions), events([number])[:seen]
        self.live = [(s, i) for s, i in by_time if times[s][i] < clock]
        self.fitted = [(s, i) for s, i in by_time if s in fitted]
        self.crowd = self.fitted + [(s, i) for s, i in self.live if s not in fitted]

    def ages(self, events, item, window=math.inf):
        """How many of `events` came after each of the item's, latest first."""
        pairs = enumerate(reversed(events))
        return [age for age, (s, i) in pairs if age < window and self.items[s][i] == item]

    def tally(self, events, window, scale):
        counts, faded = defaultdict(float), defaultdict(float)
        for age, (s, i) in enumerate(reversed(events[-window:])):
            counts[self.items[s][i]] += 1
            faded[self.items[s][i]] += (1 + age / scale) ** -2
        return {"count": counts, "faded": faded}

    def neighbours(self, events, window, most, scale):
        found, context = {name: defaultdict(float) for name in NEIGHBOURS}, self.context
        decay = {item: kernels.LAG_DECAY ** context.index(item) for item in context}
        visible = set(events)
        for anchor in dict.fromkeys(context[: kernels.LAGS]):
            is_last = anchor == context[0]
            ages = self.ages(events, anchor, window)
            ages = ages[: most if is_last else most // kernels.EARLIER_SHARE]
            for age in ages:
                (s, i), weight = events[-1 - age], 1 / (1 + age / scale)
                steps = range(-kernels.REACH, kernels.REACH + 1)
                around = {d: self.items[s][i + d] for d in steps if d and (s, i + d) in visible}
                shared = sum(decay.get(item, 0) for item in around.values() if item != anchor)
                for d, item in around.items():
                    found["alike"][item] += weight * decay[anchor] * shared**2 / abs(d)
                    if not is_last:
                        found["earlier"][item] += weight * decay[anchor] / len(ages) / abs(d)
                    elif d < 0:
                        found["before"][item] += weight / -d
                    elif d > 1:
                        found["after"][item] += weight / (d - 1)
                    else:
                        found["next"][item] += weight
                        found["pair"][item] += weight * ([around.get(-1)] == context[1:2])
        return found


class Plain:
    """The mixture, the signals and the features of a `moment`, at which the model has `state`."""

    def __init__(self, moment, network, state):
        self.moment = at = moment
        raw = np.exp(references.scores(network, state))
        self.chances = dict(enumerate(raw / raw.sum()))
        self.best = sorted(self.chances, key=self.chances.get, reverse=True)
        centred = network.output_embeddings.double().numpy()
        centred = centred - centred.mean(0)
        self.units = {item: row / np.linalg.norm(row) for item, row in enumerate(centred)}
        self.neighbours, self.tallies, self.parts, votes = {}, {}, {}, []
        for name, one in FAMILIES.items():
            events = getattr(at, name)
            near = at.neighbours(events, one.window, one.occurrences, one.occurrence_scale)
            self.neighbours[name] = near
            self.parts[name] = self._vote(near, one.neighbour_weight, families.NEIGHBOUR_VOTES)
            votes.append(self.parts[name])
            if name != "crowd":
                self.tallies[name] = tally = at.tally(events, one.tally_window, one.tally_scale)
                votes.append(self._vote(tally, one.tally_weight, families.TALLY_VOTES))
        # Only the model's best, and items with evidence, can be candidates.
        self.mixture = {
            item: self.chances.get(item, 0) + sum(vote.get(item, 0) for vote in votes)
            for item in set(self.best[: selection.CONTENDERS]).union(*votes)
        }

    @staticmethod
    def _vote(columns, weight, votes):
        found = defaultdict(float)
        for values, vote in zip(columns.values(), votes, strict=False):
            total = sum(values.values())
            for item, value in values.items():
                found[item] += weight * float(vote) * value / (1 + total)
        return found

    def logp(self, item):
        if item in self.chances:
            return math.log(max(self.chances[item], table._MIN_PROB))
        worst = self.best[: selection.FROM_MODEL][-1]
        return min(self.logp(worst) - 1, -math.log(len(self.best)))

    def signals(self, item):
        at, mixed = self.moment, max(self.mixture[item], table._MIN_PROB)
        cosines = [
            self.units[item] @ self.units[other] if {item, other} <= self.units.keys() else 0
            for other in at.context
        ]
        had, ages = at.ages(at.past, item, FAMILIES["past"].tally_window), at.ages(at.live, item)
        found = {
            "mixture": chance(mixed),
            "model_part": self.chances.get(item, 0) / mixed,
            "model_unknown": item not in self.chances,
            "model_like_last": max([0, *cosines[:1]]),
            "model_like_context": max(
                0, sum(kernels.LAG_DECAY**lag * x / 2 for lag, x in enumerate(cosines))
            ),
            "past_had": bool(had),
            "past_since": 1 / (at.past_sessions[-1] + 1 - at.past[-1 - had[0]][0]) if had else 0,
            "past_likely": bool(had) * chance(mixed),
            "session_had": item in at.now[-FAMILIES["session"].window :],
            "session_last": [item] == at.now[-1:],
            "crowd_popular": math.log1p(len(at.ages(at.fitted, item))) / families._POPULARITY_UNIT,
            "live_steady": math.log1p(sum(age < FAMILIES["live"].window for age in ages))
            / families._COUNT_UNIT,
            "live_age": math.log1p(ages[-1] + 1 if ages else 0) / families._AGE_UNIT,
            "live_idle": math.log1p(ages[0] + 1 if ages else 0) / families._AGE_UNIT,
        }
        for name, columns in self.neighbours.items():
            found |= {f"{name}_{kind}": share(values, item) for kind, values in columns.items()}
            found[f"{name}_part"] = self.parts[name].get(item, 0) / mixed
        for name, tally in self.tallies.items():
            found[f"{name}_count"] = count(tally["count"].get(item, 0))
            found[f"{name}_faded"] = share(tally["faded"], item)
        return {name: min(float(found[name]), table.HIGHEST_SIGNAL) for name in table.SIGNALS}

    def features(self, signals):
        """`signals` are those of each candidate."""
        at, context = self.moment, self.moment.context
        own, now = (self.tallies[name]["count"] for name in ("past", "session"))
        found = {
            "model_doubt": -self.logp(self.best[0]) / table._DOUBT_UNIT,
            "model_lacks_last": bool(context) and context[0] not in self.chances,
            "past_sessions": count(len(at.past_sessions)),
            "past_events": count(sum(own.values())),
            "past_variety": len(own) / max(1, sum(own.values())),
            "past_holds_last": bool(context) and context[0] in own,
            "past_holds_context": sum(item in own for item in context) / max(1, len(context)),
            "session_events": count(len(at.now)),
            "session_opening": not at.now,
            "session_variety": len(now) / max(1, sum(now.values())),
            "session_last_is_repeat": bool(context) and now[context[0]] > 1,
            "session_last_two_equal": len(context) > 1 and context[0] == context[1],
        }
        for name, columns in self.neighbours.items():
            for kind, values in columns.items():
                found[f"{name}_{kind}_evidence"] = count(sum(values.values()))
        weights = [self.mixture[item] for item in signals]
        for name in table.SIGNALS:
            values = [one[name] for one in signals.values()]
            found[f"{name}_peak"] = max(values)
            found[f"{name}_expected"] = np.average(values, weights=weights)
        return {name: min(float(found[name]), table.HIGHEST_FEATURE) for name in table.FEATURES}

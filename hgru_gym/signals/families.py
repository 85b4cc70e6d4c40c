"""The signals that count events: the user's past, this session, the crowd, and recent events."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hgru_gym.data.log import Histories, Log
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.kernels import COLUMNS, COUNT, LATEST
from hgru_gym.signals.stream import Stream, TimedStream, grown

Columns = dict[str, np.ndarray]
CONTEXT = 8  # how many of a session's latest items the signals start from
_ALL = 1 << 40
# The weights in the mixture of the columns of `count_neighbours`, and of those of `tally`.
NEIGHBOUR_VOTES, TALLY_VOTES = np.array([1, 0.5, 0.5, 0.3, 0.3, 0.7]), np.array([1, 1, 0])


class Family(NamedTuple):
    """How one source of evidence is counted.

    Attributes:
        window: How many of its latest events are read. Windows count events, so they suit busy and
            quiet logs alike.
        occurrences, occurrence_scale: The `limit` and the `scale` of `count_neighbours`.
        tally_window: How many of its latest events are tallied.
        tally_scale: In the tally, an event that n others followed weighs (1 + n / scale) ** -2.
        neighbour_weight, tally_weight: The weights in the mixture, where the model has 1.
    """

    window: int
    occurrences: int
    occurrence_scale: float
    tally_window: int
    tally_scale: float
    neighbour_weight: float
    tally_weight: float


FAMILIES = {
    # The user's sessions that have ended.
    "past": Family(_ALL, 32, 1000, 2048, 100, 0.3, 0.15),
    # This session so far.
    "session": Family(256, 16, 100, 256, 5, 0.2, 0.05),
    # Everyone's sessions: those that the model was trained on, and any others from earlier.
    "crowd": Family(_ALL, 192, 1e18, 0, 1, 0.4, 0),
    # Everyone's latest events.
    "live": Family(20_000, 512, 2000, 2000, 200, 0.4, 0.1),
}
LIVE = FAMILIES["live"]
_PART = "how much of its probability in the mixture comes from this family"
FAMILY_SIGNALS = {
    "past_had": "the user had it before",
    "past_count": "how often they had it",
    "past_faded": "how much of their latest past it is",
    "past_since": "1 / the sessions since they had it",
    "past_likely": "they had it, and the mixture likes it",
    "past_next": "it followed the last item in their past",
    "past_pair": "it followed the last two items there",
    "past_after": "it came soon after the last item there",
    "past_before": "it came just before the last item there",
    "past_earlier": "it was near this session's earlier items there",
    "past_part": _PART,
    "session_had": "it is in this session",
    "session_count": "how often it is",
    "session_faded": "how much of the latest events it is",
    "session_last": "it is the last item",
    "session_next": "it followed the last item, earlier in this session",
    "session_after": "it came soon after the last item there",
    "session_earlier": "it was near the items before the last",
    "session_part": _PART,
    "crowd_next": "people took it after the last item",
    "crowd_pair": "people took it after the last two items",
    "crowd_after": "people took it soon after the last item",
    "crowd_before": "people took it just before the last item",
    "crowd_earlier": "people took it near this session's earlier items",
    "crowd_alike": "it was close by in stretches like this one",
    "crowd_part": _PART,
    "crowd_popular": "its events in the model's training sessions",
    "live_faded": "its share of the last few hundred events",
    "live_count": "its count in the last 2,000",
    "live_steady": "its count in the last 20,000",
    "live_age": "the events since its first",
    "live_idle": "the events since its latest",
    "live_next": "it has lately followed the last item",
    "live_pair": "it has lately followed the last two items",
    "live_before": "it has lately come just before the last item",
    "live_earlier": "it has lately been near this session's earlier items",
    "live_alike": "it has lately been close by in stretches like this one",
    "live_part": _PART,
}
# A feature that ends in `evidence` is the total, over all items, behind the signal of that name.
FAMILY_FEATURES = (
    *("past_next_evidence", "past_pair_evidence", "past_after_evidence", "past_before_evidence"),
    *("past_earlier_evidence", "past_sessions", "past_events", "past_variety", "past_holds_last"),
    *("past_holds_context", "session_next_evidence", "session_after_evidence"),
    *("session_earlier_evidence", "session_events", "session_opening", "session_variety"),
    *("session_last_is_repeat", "session_last_two_equal", "crowd_next_evidence"),
    *("crowd_pair_evidence", "crowd_after_evidence", "crowd_before_evidence"),
    *("crowd_earlier_evidence", "crowd_alike_evidence", "live_next_evidence", "live_pair_evidence"),
    *("live_before_evidence", "live_earlier_evidence", "live_alike_evidence"),
)
CLOCK_SIGNALS = {
    "clock_hour": "its events in the last hour",
    "clock_day": "its events in the last day",
    "clock_week": "its events in the last week",
    "clock_age": "the time since its first event",
    "clock_idle": "the time since its latest event",
}
# Logarithms are divided by these units, so that signals lie in about [0, 2].
_LOG_UNIT, _POPULARITY_UNIT, _COUNT_UNIT, _AGE_UNIT, _HOURS_UNIT = 3, 5, 4, 8, 6
_HOUR = 3_600_000_000  # in microseconds
_CLOCK_WINDOWS = _HOUR * np.array([1, 24, 7 * 24])
_NAMES = [f"{family}_{column}" for family in FAMILIES for column in COLUMNS]
_EVIDENCE_NAMES = [f"{name}_evidence" for name in _NAMES]
_PART_NAMES = [f"{family}_part" for family in FAMILIES]
_streams: WeakKeyDictionary[Histories, Stream] = WeakKeyDictionary()


def scaled_count(counts: np.ndarray) -> np.ndarray:
    """Return counts on a logarithmic scale."""
    return np.log1p(counts, dtype=np.float32) / _LOG_UNIT


def scaled_prob(probs: np.ndarray) -> np.ndarray:
    """Return probabilities on a logarithmic scale, from 0 at six in a million to 2 at certainty."""
    return np.maximum(2 + np.log(probs) / (2 * _LOG_UNIT), 0)


def stream_of(histories: Histories) -> Stream:
    """Return the events of `histories` in their own order. The index is built once."""
    if (stream := _streams.get(histories)) is None:
        stream = _streams[histories] = Stream(histories)
    return stream


class CrowdEvents:
    """Everyone's events, for a model that was trained on the sessions `trained`.

    Attributes:
        live: The events in order of time.
        crowd: The training sessions' events, which are always visible, and then the others.
    """

    def __init__(self, log: Log, trained: np.ndarray) -> None:
        is_trained = np.isin(log.session_of_event, trained, kind="table")
        self.num_trained = is_trained.sum()
        self.live = self.crowd = TimedStream(log)
        # Under the forward split the training sessions come first, so one index serves both.
        if (log.times[~is_trained] <= log.times.max(where=is_trained, initial=0)).any():
            self.crowd = TimedStream(log, is_trained)
        support = np.append(log.support(trained), 0)  # the last entry stands for padding
        self.popularity = np.log1p(support, dtype=np.float32) / _POPULARITY_UNIT

    def grow(self, n_items: int) -> None:
        """Make room for items that were added to the log."""
        self.popularity = grown(self.popularity, n_items + 1)
        self.live.grow(n_items)
        self.crowd.grow(n_items)

    def append(self, time: int, item: int, earlier: Sequence[int]) -> int:
        """Append an event as `TimedStream.append_at` does. Its key is the same in both streams."""
        self.grow(item + 1)
        if self.crowd is not self.live:
            self.crowd.append_at(time, item, earlier)
        return self.live.append_at(time, item, earlier)


class FamilyReader:
    """Finds the events that each of `FAMILIES` may read for a batch, and turns sums into signals.

    Attributes:
        context: [rows, CONTEXT] The sessions' latest items.
        indexes, ranges: Those arguments of `select_candidates`.
    """

    def __init__(self, sessions: SessionBatch, events: CrowdEvents) -> None:
        self._sessions = sessions
        self._events = events
        histories, (current, starts, stops) = sessions.source.histories, sessions.current
        self.context = sessions.latest_items(CONTEXT)
        self._past = np.array(histories.past(sessions.sessions))
        streams = stream_of(histories), stream_of(current), events.crowd, events.live
        self.indexes = tuple(stream.index for stream in streams)
        self.ranges = np.zeros((len(FAMILIES), 2, len(starts)), np.int64)
        self.ranges[:2] = histories.session_offsets[self._past], (starts, stops)
        self.ranges[2, 1] = np.maximum(events.crowd.keys_before(sessions.times), events.num_trained)
        self.ranges[3, 1] = events.live.keys_before(sessions.times)

    def measure(
        self,
        items: np.ndarray,
        mixed: np.ndarray,
        found: np.ndarray,
        totals: np.ndarray,
        weights: np.ndarray,
    ) -> tuple[Columns, Columns]:
        """Return the signals [rows, n] of `items` and the features [rows], among other columns.

        `found` and `totals` come from `select_candidates`, and `mixed` [rows, n] holds the items'
        probabilities in the mixture.
        """
        context, size, lengths = self.context, items.shape[1], self.ranges[1, 1] - self.ranges[1, 0]
        sums = found.reshape(*totals.shape, -1)
        (past, session, *_), shares = sums, 1 / (totals + 1)
        parts = (sums[:, :COUNT] * (weights[..., None] * shares)[:, :COUNT, :, None]).sum(1)
        # All columns but the counts become smoothed percentages of their totals.
        shares[:, COUNT] = 0.01
        scaled = scaled_count(sums * (100 * shares)[..., None]).reshape(found.shape)
        signals = dict(zip(_NAMES, scaled[..., :size], strict=True))
        signals |= zip(_PART_NAMES, parts[..., :size] / mixed, strict=True)
        amounts = scaled_count(totals).reshape(len(found), -1)
        features = dict(zip(_EVIDENCE_NAMES, amounts, strict=True))

        had, held = past[COUNT, :, :size] > 0, past[COUNT, :, size:] > 0
        latest = self.ranges[0, 1, :, None] - past[LATEST, :, :size].astype(np.int32)
        since = np.zeros(had.shape, np.float32)
        since[had] = 1 / (
            self._past[1].repeat(had.sum(1))
            - self._sessions.source.histories.session_of_event[latest[had]]
        )
        varieties = totals[:2, LATEST] / np.maximum(totals[:2, COUNT], 1)
        return signals | {
            "past_had": had,
            "past_since": since,
            "past_likely": had * scaled_prob(mixed),
            "session_had": session[COUNT, :, :size] > 0,
            "session_last": session[LATEST, :, :size] == 1,
            "crowd_popular": self._events.popularity[items],
        }, features | {
            "past_sessions": scaled_count(self._past[1] - self._past[0]),
            "past_events": features["past_count_evidence"],
            "past_variety": varieties[0],
            "past_holds_last": held[:, 0],
            "past_holds_context": held.sum(1) / np.maximum(np.minimum(lengths, CONTEXT), 1),
            "session_events": scaled_count(lengths),
            "session_opening": lengths == 0,
            "session_variety": varieties[1],
            "session_last_is_repeat": session[COUNT, :, size] > 1,
            "session_last_two_equal": (lengths > 1) & (context[:, 0] == context[:, 1]),
        }

    def activity(self, items: np.ndarray, by_clock: bool) -> Columns:
        """Return the signals [rows, n] of when `items` were taken, in events and `by_clock`."""
        stream, times, highs = self._events.live, self._sessions.times, self.ranges[3, 1]
        lows = stream.keys_before(times - _CLOCK_WINDOWS[:, None]) if by_clock else ()
        bounds = np.array([highs - FAMILIES["live"].window, *lows, highs])
        statistics = stream.item_statistics(items, bounds)
        logs, ages = np.log1p(statistics, dtype=np.float32), statistics[-2:]
        counts = logs[:-2] / _COUNT_UNIT
        signals = {"live_steady": counts[0]}
        signals["live_age"], signals["live_idle"] = logs[-2:] / _AGE_UNIT
        if by_clock:
            has_event = ages > 0
            elapsed = stream.time_since(times[:, None], (highs[:, None] - ages) * has_event)
            hours = np.log1p(elapsed * has_event / _HOUR, dtype=np.float32) / _HOURS_UNIT
            signals |= zip(CLOCK_SIGNALS, [*counts[1:], *hours], strict=True)
        return signals

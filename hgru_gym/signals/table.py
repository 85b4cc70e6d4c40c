"""Generates candidates for a batch of sessions, with the table of their signals."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hgru_gym._support.compiled import compiled
from hgru_gym._support.devices import shared_out
from hgru_gym.data.log import Log
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.content import (
    CATALOGUE_SIGNALS,
    anchors_of,
    catalogue_signals,
    suggested_candidates,
    unit_embeddings,
)
from hgru_gym.signals.families import (
    CLOCK_SIGNALS,
    FAMILIES,
    FAMILY_FEATURES,
    FAMILY_SIGNALS,
    NEIGHBOUR_VOTES,
    TALLY_VOTES,
    Columns,
    CrowdEvents,
    FamilyReader,
    scaled_prob,
    stream_of,
)
from hgru_gym.signals.kernels import LAG_DECAY, scratch
from hgru_gym.signals.selection import (
    CANDIDATES,
    CONTENDERS,
    EXTRA_ROWS,
    FROM_MODEL,
    select_candidates,
)

# The meaning of each signal, by name. Each lies in [0, 2].
SIGNALS = {
    "mixture": "its probability in the mixture of the model and the families",
    "model_part": "how much of that is the model's",
    "model_unknown": "the model never learnt it",
    "model_like_last": "its embedding is like the last item's",
    "model_like_context": "its embedding is like those of the latest items",
} | FAMILY_SIGNALS
# `boost` has an action for each of `SIGNALS`, so those stay as they are, and new ones go here.
RANKER_SIGNALS = SIGNALS | CLOCK_SIGNALS | CATALOGUE_SIGNALS
_OWN_FEATURES = ("model_doubt", "model_lacks_last", *FAMILY_FEATURES)
# The names of the features, which summarise all candidates. Each lies in [0, 4].
FEATURES = (
    *(f"{name}_{summary}" for summary in ("peak", "expected") for name in SIGNALS),
    *_OWN_FEATURES,
)
HIGHEST_SIGNAL, HIGHEST_FEATURE = 2, 4
LEVELS = 127  # a signal is quantised to one byte, with this many levels per unit
_MIN_PROB = 1e-12
_DOUBT_UNIT = 5
_BLOCK_ROWS = 256


class Candidates(NamedTuple):
    """The items that a reranking strategy can reorder. The model's top items come first."""

    candidates: Tensor  # [rows, n] items, padded with -1
    logp: Tensor  # [rows, n] the model's log-probabilities
    signals: Tensor  # [rows, signals, n] uint8, in `LEVELS`
    features: Tensor  # [rows, FEATURES]


def generate_candidates(
    sessions: SessionBatch, signals: bool, extended: bool = False
) -> Candidates:
    """Return the `CANDIDATES` items that the signals select, or else the model's `FROM_MODEL`.

    Without `signals`, the last two fields are empty. With `extended`, the catalogue suggests
    candidates too, and the signals are `RANKER_SIGNALS`.
    """
    model = sessions.source.model
    if signals:
        generator = model.derived(CandidateGenerator, sessions.source.crowd_log)
        return generator.generate(sessions, extended)
    items, scores, log_totals = model.catalogue.top_scores(sessions.state, FROM_MODEL)
    logp = (scores - log_totals).float().clamp_(min=math.log(_MIN_PROB))
    items = items.int()
    return Candidates(items, logp, items[:, None][:, :0], logp[:, :0])


class CandidateGenerator:
    """Counts the signals of a `model` and of everyone's events in `log`, on the CPU."""

    def __init__(self, model: FrozenModel, log: Log) -> None:
        self.events = CrowdEvents(log, log.sessions(model.split))
        self._unit_vectors = model.derived(unit_embeddings, log)
        self._model = model.catalogue.weights.numpy(force=True)
        self._families = np.array(list(FAMILIES.values()))
        *_, windows, scales, near, tallied = self._families.T[..., None]
        self._weights = np.hstack([near * NEIGHBOUR_VOTES, tallied * TALLY_VOTES], dtype=np.float32)
        self._fadings = ((1 + np.arange(windows.max()) / scales) ** -2).astype(np.float32)

    def generate(self, sessions: SessionBatch, extended: bool = False) -> Candidates:
        """Return the candidates, on the model's device."""
        model, rows = sessions.source.model, len(sessions)
        outputs: tuple[np.ndarray, ...] = (
            np.empty((rows, CANDIDATES), np.int32),
            np.empty((rows, CANDIDATES), np.float32),
            np.empty((rows, len(RANKER_SIGNALS if extended else SIGNALS), CANDIDATES), np.uint8),
            np.empty((rows, len(FEATURES)), np.float32),
        )
        # What several threads will read is made first.
        stream_of(sessions.source.histories)
        self.events.grow(sessions.source.histories.n_items)
        if extended:
            _ = sessions.source.log.content

        def fill_blocks(starts: range) -> None:
            for block in (slice(start, start + _BLOCK_ROWS) for start in starts):
                part = sessions.take(block) if rows > _BLOCK_ROWS else sessions
                self._fill(part, extended, *(whole[block] for whole in outputs))

        shared_out(fill_blocks, range(0, rows, _BLOCK_ROWS))
        return Candidates(*map(model.tensor, outputs))

    def _fill(self, sessions: SessionBatch, extended: bool, *outputs: np.ndarray) -> None:
        items, logp, levels, summary = outputs
        log = sessions.source.log
        known = len(self._model)
        reader = FamilyReader(sessions, self.events)
        # `boost` agents were trained on the exact softmax, so only the ranker takes an estimate.
        top = sessions.source.model.catalogue.top_scores(sessions.state, CONTENDERS, not extended)
        leaders, scores, log_totals, states = (x.numpy(force=True) for x in (*top, sessions.state))
        suggested = np.zeros((len(items), 0), np.int32), np.zeros((len(items), 0), np.float32)
        signals: Columns = dict.fromkeys(CATALOGUE_SIGNALS, np.zeros(items.shape, np.float32))
        is_listed = extended and (log.item_values is not None or not log.content.is_empty)
        anchors = anchors_of(sessions) if is_listed else None
        if anchors is not None and not log.content.is_empty:
            suggested = suggested_candidates(sessions, anchors, self.events)
        found, totals = select_candidates(
            *(reader.indexes, reader.ranges, self._families, self._weights, self._fadings),
            *suggested,
            *(leaders, np.exp(scores - log_totals), log_totals.astype(np.float32)),
            *(np.ascontiguousarray(states), self._model, reader.context, items),
            scratch(self._weights.size + EXTRA_ROWS, self.events.live.n_items + 2),
        )
        mixed, probs = np.maximum(found[-2:, :, :CANDIDATES], _MIN_PROB)
        counted, features = reader.measure(items, mixed, found[:-2], totals, self._weights)
        signals |= counted | reader.activity(items, extended)
        if anchors is not None:
            signals |= catalogue_signals(log, anchors, items)

        logp[:], unknown = np.log(probs), items >= known
        signals["mixture"] = scaled_prob(mixed)
        signals["model_part"] = found[-1, :, :CANDIDATES] / mixed
        signals["model_unknown"] = unknown
        similarities = _similarities(self._unit_vectors, reader.context, items)
        signals["model_like_last"], signals["model_like_context"] = similarities
        features["model_doubt"] = logp[:, 0] / -_DOUBT_UNIT
        features["model_lacks_last"] = reader.context[:, 0] >= known
        # An unknown item starts below all of the model's top items.
        floor = np.minimum(logp[:, min(FROM_MODEL, known) - 1, None] - 1, -math.log(known))
        np.copyto(logp, floor, where=unknown | (items < 0))
        _quantise(
            np.array(
                [signals[name] for name in (RANKER_SIGNALS if extended else SIGNALS)], np.float32
            ),
            np.array([features[name] for name in _OWN_FEATURES], np.float32),
            *(mixed, levels, summary),
        )


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _similarities(units: np.ndarray, context: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return [2, rows, n] the items' cosines with the last item and the latest ones, if positive.

    Padding, and an item that the model does not know, have zeros.
    """
    found, (known, size) = np.zeros((2, *items.shape), np.float32), units.shape
    for row in range(len(items)):
        last, latest = np.zeros(size, np.float32), np.zeros(size, np.float32)
        for lag, item in enumerate(context[row]):
            if 0 <= item < known:
                for axis in range(size):
                    last[axis] += np.float32(lag == 0) * units[item, axis]
                    latest[axis] += np.float32(LAG_DECAY**lag / 2) * units[item, axis]
        for place, item in enumerate(items[row]):
            if 0 <= item < known:
                near = far = np.float32(0)
                for axis in range(size):
                    near += last[axis] * units[item, axis]
                    far += latest[axis] * units[item, axis]
                found[0, row, place], found[1, row, place] = near * (near > 0), far * (far > 0)
    return found


@compiled(nogil=True, fastmath=True)
def _quantise(
    signals: np.ndarray,
    features: np.ndarray,
    mixed: np.ndarray,
    levels: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Write `signals` [signals, rows, n] into `levels`, and fill in `summary` [rows, FEATURES].

    That holds the peak of each of `SIGNALS`, its mean under the mixture, and then `features`
    [features, rows].
    """
    count = (summary.shape[1] - len(features)) // 2
    for row in range(len(mixed)):
        shares = mixed[row] / mixed[row].sum()
        for signal in range(len(signals)):
            values, stored = signals[signal, row], levels[row, signal]
            peak, mean = np.int32(0), np.float32(0)
            for place in range(len(values)):
                value = min(values[place], np.float32(HIGHEST_SIGNAL))
                level = np.int32(np.rint(value * np.float32(LEVELS)))
                stored[place], peak, mean = level, max(peak, level), mean + value * shares[place]
            if signal < count:
                summary[row, signal], summary[row, count + signal] = peak / LEVELS, mean
        for feature in range(len(features)):
            summary[row, 2 * count + feature] = min(max(features[feature, row], 0), HIGHEST_FEATURE)

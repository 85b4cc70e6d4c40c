"""Generates candidates for a batch of sessions, with the table of their signals."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hgru_gym._support.compiled import compiled
from hgru_gym._support.devices import shared_out
from hgru_gym.data.log import Log
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals import families
from hgru_gym.signals.content import (
    CATALOGUE_SIGNALS,
    anchors_of,
    catalogue_signals,
    suggested_candidates,
    unit_embeddings,
)
from hgru_gym.signals.families import (
    CLOCK_SIGNALS,
    CONTEXT,
    CrowdEvents,
    clock_signals,
    scaled_prob,
    stream_of,
)
from hgru_gym.signals.kernels import LAG_DECAY
from hgru_gym.signals.selection import CANDIDATES, FROM_MODEL, select_candidates

FAMILIES = (families.Past, families.Session, families.Crowd, families.Live)
# The meaning of each signal, by name. Each lies in [0, 2].
SIGNALS = {
    "mixture": "its probability in the mixture of the model and the families",
    "model_part": "how much of that is the model's",
    "model_unknown": "the model never learnt it",
    "model_like_last": "its embedding is like the last item's",
    "model_like_context": "its embedding is like those of the latest items",
} | {f"{family.name}_{name}": text for family in FAMILIES for name, text in family.signals.items()}
# `boost` has an action for each of `SIGNALS`, so those stay as they are, and new ones go here.
RANKER_SIGNALS = SIGNALS | CLOCK_SIGNALS | CATALOGUE_SIGNALS
_FEATURE_NAMES = [family.feature_names() for family in FAMILIES]
# The names of the features, which summarise all candidates. Each lies in [0, 4].
FEATURES = (
    *(f"{name}_{summary}" for summary in ("peak", "expected") for name in SIGNALS),
    *("model_doubt", "model_lacks_last"),
    *(f"{family.name}_{name}" for family in FAMILIES for name in family.feature_names()),
)
HIGHEST_SIGNAL, HIGHEST_FEATURE = 2, 4
LEVELS = 127  # a signal is quantised to one byte, with this many levels per unit
_MIN_PROB = 1e-12
_DOUBT_UNIT = 5
_BLOCK_ROWS, _BLOCK_SCORES = 96, 1 << 25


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


def _block_rows(model: FrozenModel) -> int:
    return min(_BLOCK_ROWS, _BLOCK_SCORES // model.n_items + 1)


def _probabilities(
    model: FrozenModel, states: Tensor, starts: range, size: int
) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of rows with the model's probabilities, which all share one buffer."""
    buffer = model.empty(min(size, len(states)), model.n_items)
    for block in (slice(start, start + size) for start in starts):
        part = states[block].detach()
        yield block, model.catalogue.probs(part, buffer[: len(part)])


class CandidateGenerator:
    """Counts the signals of a `model` and of everyone's events in `log`, on the CPU."""

    def __init__(self, model: FrozenModel, log: Log) -> None:
        self.events = CrowdEvents(log, log.sessions(model.split))
        self._unit_vectors = unit_embeddings(model, log)

    def generate(self, sessions: SessionBatch, extended: bool = False) -> Candidates:
        """Return the candidates, on the model's device."""
        model, rows = sessions.source.model, len(sessions)
        outputs: tuple[np.ndarray, ...] = (
            np.empty((rows, CANDIDATES), np.int32),
            np.empty((rows, CANDIDATES), np.float32),
            np.empty((rows, len(RANKER_SIGNALS if extended else SIGNALS), CANDIDATES), np.uint8),
            np.empty((rows, len(FEATURES)), np.float32),
        )
        size = _block_rows(model)
        # What several threads will read is made first.
        stream_of(sessions.source.histories)
        self.events.grow(sessions.source.histories.n_items)
        if extended:
            _ = sessions.source.log.content

        def fill_blocks(starts: range) -> None:
            for block, probs in _probabilities(model, sessions.state, starts, size):
                part = sessions.take(block) if rows > size else sessions
                own = [whole[block] for whole in outputs]
                self._fill(part, probs.numpy(force=True), extended, *own)

        shared_out(fill_blocks, range(0, rows, size))
        return Candidates(*map(model.tensor, outputs))

    def _fill(
        self, sessions: SessionBatch, probs: np.ndarray, extended: bool, *outputs: np.ndarray
    ) -> None:
        items, logp, levels, summary = outputs
        log, context = sessions.source.log, sessions.latest_items(CONTEXT)
        counted = [family(sessions, context, self.events) for family in FAMILIES]
        votes = [vote for family in counted for vote in family.votes]
        if extended:
            anchors = anchors_of(sessions)
            if not log.content.is_empty:
                votes.append(suggested_candidates(sessions, anchors, self.events))
        items[:], mixed = select_candidates(probs, votes, sessions.source.histories.n_items)
        mixed = np.maximum(mixed, _MIN_PROB)
        logp[:], signals, features = self._model_signals(context, items, probs, mixed)
        for family, names in zip(counted, _FEATURE_NAMES, strict=True):
            own_signals, own_features = family.measure(items, mixed)
            signals += [own_signals[name] for name in family.signals]
            features += [own_features[name] for name in names]
        if extended:
            signals += clock_signals(sessions, items, self.events)
            signals += catalogue_signals(log, anchors, items)
        stacked = np.array(signals, np.float32), np.array(features, np.float32)
        _quantise(*stacked, mixed, levels, summary)

    def _model_signals(
        self, context: np.ndarray, items: np.ndarray, probs: np.ndarray, mixed: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
        """Return the log-probabilities, and the signals and features that come from the model."""
        size = probs.shape[1]
        own, *similarities = _look_up_model(probs, self._unit_vectors, context, items, LAG_DECAY)
        logp = np.log(np.maximum(own, _MIN_PROB))
        # An unknown item starts below all of the model's top items.
        floor = np.minimum(logp[:, min(FROM_MODEL, size) - 1, None] - 1, -math.log(size))
        unknown = items >= size
        signals = [scaled_prob(mixed), own / mixed, unknown, *similarities]
        features = [-logp[:, 0] / _DOUBT_UNIT, context[:, 0] >= size]
        return np.where(unknown | (items < 0), floor, logp), signals, features


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _look_up_model(
    probs: np.ndarray, units: np.ndarray, context: np.ndarray, items: np.ndarray, decay: float
) -> np.ndarray:
    """Return [3, rows, n] the items' probabilities, and two cosine similarities, if positive.

    The similarities are to the last item and to the latest items. Padding, and an item that the
    model does not know, have zeros.
    """
    found, (known, size) = np.zeros((3, *items.shape), np.float32), units.shape
    for row in range(len(items)):
        last, latest = np.zeros(size, np.float32), np.zeros(size, np.float32)
        for lag, item in enumerate(context[row]):
            if 0 <= item < known:
                for axis in range(size):
                    last[axis] += np.float32(lag == 0) * units[item, axis]
                    latest[axis] += np.float32(decay**lag / 2) * units[item, axis]
        for place, item in enumerate(items[row]):
            if 0 <= item < known:
                near = far = np.float32(0)
                for axis in range(size):
                    near += last[axis] * units[item, axis]
                    far += latest[axis] * units[item, axis]
                found[0, row, place] = probs[row, item]
                found[1, row, place], found[2, row, place] = near * (near > 0), far * (far > 0)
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

"""Candidates for many moments, with every signal of each, and features that sum them up."""

import math
import weakref
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from hgru_gym._support.compiled import compiled
from hgru_gym._support.devices import on_host
from hgru_gym._support.threads import shared_out
from hgru_gym.data.log import Log, Split
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.signals.candidates import CANDIDATES, FROM_MODEL, choose
from hgru_gym.signals.families.base import scaled_chance
from hgru_gym.signals.families.crowd import Archive, Crowd
from hgru_gym.signals.families.live import Live
from hgru_gym.signals.families.past import Past
from hgru_gym.signals.families.session import Session
from hgru_gym.signals.loops import LAG_DECAY
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.stream import Stream

FAMILIES = (Past, Session, Crowd, Live)
# Name: meaning. Each lies in [0, 2].
SIGNALS = {
    "mixture": "its chance when the model's and the families' beliefs are added",
    "model_part": "how much of that is the model's",
    "model_unknown": "the model never learnt it",
    "model_like_last": "its embedding is like the last item's",
    "model_like_context": "its embedding is like those of the latest items",
} | {f"{family.name}_{name}": text for family in FAMILIES for name, text in family.signals.items()}
# The names of the features, each of which lies in [0, 4].
FEATURES = (
    *(f"{name}_{summary}" for summary in ("peak", "expected") for name in SIGNALS),
    *("model_doubt", "model_lacks_last"),
    *(f"{family.name}_{name}" for family in FAMILIES for name in family.feature_names()),
)
_FEATURE_NAMES = [family.feature_names() for family in FAMILIES]
HIGHEST_SIGNAL, HIGHEST_FEATURE = 2, 4
LEVELS = 127  # per unit: a signal is stored in one byte
_LEAST_CHANCE = 1e-12
_DOUBT_UNIT = 5
_BLOCK_ROWS, _BLOCK_SCORES = 96, 1 << 25


class Table(NamedTuple):
    candidates: Tensor  # [rows, CANDIDATES] items, or -1
    logp: Tensor  # [rows, CANDIDATES] the model's log-probabilities
    signals: Tensor  # [rows, SIGNALS, CANDIDATES] uint8, in `LEVELS`
    features: Tensor  # [rows, FEATURES]


def readable(log: Log, sessions: np.ndarray) -> Log:
    """Everyone's events, for `sessions`. Under `last-session`, test events can be earlier than
    those that an agent learns from."""
    return log if log.is_forward or Split.TEST in log.session_splits[sessions] else log.without_test


class Signals:
    """Reads the signals of a `model` and of everyone's events in `log`. The counting runs on the
    CPU, once for each moment, and its results go to the model's device.

    `_beliefs` and `_store` are compiled, which saves a tenth of a reading at 5k items.
    """

    def __init__(self, model: FrozenModel, log: Log) -> None:
        # The model holds this object, and a cycle would keep both after their last use.
        self._model = weakref.proxy(model)
        self._own: weakref.WeakKeyDictionary[Log, Stream] = weakref.WeakKeyDictionary()
        self.archive = Archive(log, log.sessions(model.split))
        embeddings = model.network.output_embeddings
        self._units = normalize(embeddings - embeddings.mean(0), dim=1).numpy(force=True)

    def read(self, moments: Moments, states: Tensor) -> Table:
        """`states` are the model's at `moments`, which may lie in another log of the same items."""
        log, rows, model = moments.log, len(states), self._model
        if (own := self._own.get(log)) is None:
            own = self._own[log] = Stream(log, np.arange(len(log.items)))
        table = (
            np.empty((rows, CANDIDATES), np.int32),
            np.empty((rows, CANDIDATES), np.float32),
            np.empty((rows, len(SIGNALS), CANDIDATES), np.uint8),
            np.empty((rows, len(FEATURES)), np.float32),
        )
        size = min(_BLOCK_ROWS, _BLOCK_SCORES // model.n_items + 1)

        def read_blocks(starts: range) -> None:
            room = states.new_empty(min(size, rows), model.n_items)
            for block in (slice(start, start + size) for start in starts):
                part = states[block].detach()
                chances = on_host(model.catalogue.chances(part, room[: len(part)]))
                self._fill(own, moments[block], chances, *(whole[block] for whole in table))

        shared_out(read_blocks, range(0, rows, size))
        return Table(*map(model.tensor, table))

    def _fill(self, own: Stream, moments: Moments, chances: np.ndarray, *table: np.ndarray) -> None:
        n_items, archive = moments.log.n_items, self.archive
        items, logp, levels, summary = table
        families = (
            Past(own, moments),
            Session(moments.present(own), moments),
            Crowd(archive, moments),
            Live(archive.timetable, moments),
        )
        items[:], mixed = choose(chances, [vote for one in families for vote in one.votes], n_items)
        mixed = np.maximum(mixed, _LEAST_CHANCE)
        logp[:], signals, features = self._of_model(moments.context, items, chances, mixed)
        for family, names in zip(families, _FEATURE_NAMES, strict=True):
            found, facts = family.measure(items, mixed, n_items)
            signals += [found[name] for name in family.signals]
            features += [facts[name] for name in names]
        _store(
            np.array(signals, np.float32), np.array(features, np.float32), mixed, levels, summary
        )

    def _of_model(
        self, context: np.ndarray, items: np.ndarray, chances: np.ndarray, mixed: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
        """The log-probabilities, and the first of `SIGNALS` and of the plain `FEATURES`."""
        size = chances.shape[1]
        own, like_last, like_context = _beliefs(chances, self._units, context, items)
        logp = np.log(np.maximum(own, _LEAST_CHANCE))
        # An unknown item starts below all of the model's best.
        floor = np.minimum(logp[:, min(FROM_MODEL, size) - 1, None] - 1, -math.log(size))
        unknown = items >= size
        signals = [scaled_chance(mixed), own / mixed, unknown, like_last, like_context]
        features = [-logp[:, 0] / _DOUBT_UNIT, context[:, 0] >= size]
        return np.where(unknown | (items < 0), floor, logp), signals, features


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _beliefs(
    chances: np.ndarray, units: np.ndarray, context: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """[3, rows, n] Of `items`: the model's chances, and their cosines with the last item and with
    the latest ones, if positive. Padding, and an item that the model does not know, have zeros."""
    found, (known, size) = np.zeros((3, *items.shape), np.float32), units.shape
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
                found[0, row, place] = chances[row, item]
                found[1, row, place], found[2, row, place] = near * (near > 0), far * (far > 0)
    return found


@compiled(nogil=True, fastmath=True)
def _store(
    signals: np.ndarray,
    features: np.ndarray,
    mixed: np.ndarray,
    levels: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Turn `signals` [SIGNALS, rows, n] into `levels`, and fill in `summary` [rows, FEATURES]: each
    signal's peak, its mean under the mixture, and then the plain `features` [features, rows]."""
    count = len(signals)
    for row in range(len(mixed)):
        shares = mixed[row] / mixed[row].sum()
        for signal in range(count):
            values, stored = signals[signal, row], levels[row, signal]
            peak, mean = np.int32(0), np.float32(0)
            for place in range(len(values)):
                value = min(values[place], np.float32(HIGHEST_SIGNAL))
                level = np.int32(np.rint(value * np.float32(LEVELS)))
                stored[place], peak, mean = level, max(peak, level), mean + value * shares[place]
            summary[row, signal], summary[row, count + signal] = peak / LEVELS, mean
        for feature in range(len(features)):
            summary[row, 2 * count + feature] = min(max(features[feature, row], 0), HIGHEST_FEATURE)

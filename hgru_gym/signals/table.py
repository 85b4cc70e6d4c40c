"""Candidates for many moments, with every signal of each, and features that sum them up."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize, pad

from hgru_gym.data.log import Log, Split
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.signals.candidates import CANDIDATES, FROM_MODEL, choose
from hgru_gym.signals.crowd import Archive, Crowd
from hgru_gym.signals.family import Columns, scaled_chance
from hgru_gym.signals.live import Live
from hgru_gym.signals.loops import LAG_DECAY
from hgru_gym.signals.moments import CONTEXT, Moments
from hgru_gym.signals.past import Past
from hgru_gym.signals.session import Session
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
HIGHEST_SIGNAL, HIGHEST_FEATURE = 2, 4
LEVELS = 127  # per unit: a signal is stored in one byte
_LEAST_CHANCE = 1e-12
_DOUBT_UNIT = 5
_BLOCK_ROWS, _BLOCK_SCORES = 124, 1 << 24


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
    CPU, once for each moment, and its results go to the model's device."""

    def __init__(self, model: FrozenModel, log: Log) -> None:
        # The model holds this object, and a cycle would keep both after their last use.
        self._model = weakref.proxy(model)
        self._own: weakref.WeakKeyDictionary[Log, Stream] = weakref.WeakKeyDictionary()
        self.archive = Archive(log, log.sessions(model.split))
        embeddings = model.network.output_embeddings
        # A row of zeros stands for padding, and for items that the model does not know.
        self._units = pad(normalize(embeddings - embeddings.mean(0), dim=1), (0, 0, 0, 1))

    def read(self, moments: Moments, states: Tensor) -> Table:
        """`states` are the model's at `moments`, which may lie in another log of the same items."""
        log, rows = moments.log, len(states)
        if (own := self._own.get(log)) is None:
            own = self._own[log] = Stream(log, np.arange(len(log.items)))
        table = Table(
            states.new_empty(rows, CANDIDATES, dtype=torch.int32),
            states.new_empty(rows, CANDIDATES),
            states.new_empty(rows, len(SIGNALS), CANDIDATES, dtype=torch.uint8),
            states.new_empty(rows, len(FEATURES)),
        )
        size = min(_BLOCK_ROWS, _BLOCK_SCORES // self._model.n_items + 1)
        for block in (slice(start, start + size) for start in range(0, rows, size)):
            for whole, part in zip(
                table, self._block(own, moments[block], states[block]), strict=True
            ):
                whole[block] = torch.from_numpy(part)
        return table

    def _block(self, own: Stream, moments: Moments, states: Tensor) -> tuple[np.ndarray, ...]:
        n_items, archive = moments.log.n_items, self.archive
        families = (
            Past(own, moments),
            Session(moments.present(own), moments),
            Crowd(archive, moments),
            Live(archive.timetable, moments),
        )
        chances = self._model.catalogue.scores(states).softmax(1).numpy(force=True)
        items, mixed = choose(chances, [vote for one in families for vote in one.votes()], n_items)
        mixed = mixed.clip(min=_LEAST_CHANCE)
        logp, signals, features = self._of_model(moments.context, items, chances, mixed)
        for family in families:
            for columns, found in zip(
                (signals, features), family.measure(items, mixed, n_items), strict=True
            ):
                columns.update({f"{family.name}_{name}": x for name, x in found.items()})
        values = np.stack([signals[name] for name in SIGNALS], 1, dtype=np.float32)
        np.minimum(values, np.float32(HIGHEST_SIGNAL), out=values)
        expected = (values @ (mixed / mixed.sum(1, keepdims=True))[..., None])[..., 0]
        levels = np.rint(np.multiply(values, LEVELS, out=values), out=values).astype(np.uint8)
        others = (features[name] for name in FEATURES[2 * len(SIGNALS) :])
        summary = np.column_stack([levels.max(2) / LEVELS, expected, *others])
        return items, logp, levels, summary.clip(0, HIGHEST_FEATURE).astype(np.float32)

    def _of_model(
        self, context: np.ndarray, items: np.ndarray, chances: np.ndarray, mixed: np.ndarray
    ) -> tuple[np.ndarray, Columns, Columns]:
        size = self._model.n_items
        known = (items >= 0) & (items < size)
        own = np.take_along_axis(chances, items * known, 1) * known
        logp = np.log(own.clip(min=_LEAST_CHANCE))
        # An unknown item starts below all of the model's best.
        floor = np.minimum(
            logp[:, min(FROM_MODEL, size) - 1, None] - 1, -np.log(size, dtype=np.float32)
        )
        units, latest = (
            embedding(self._model.tensor(np.where(x < 0, size, x.clip(max=size))), self._units)
            for x in (items, context)
        )
        decays = self._model.tensor(LAG_DECAY ** np.arange(CONTEXT, dtype=np.float32) / 2)
        cosines = (
            (torch.stack([latest[:, 0], decays @ latest], 1) @ units.mT).relu_().numpy(force=True)
        )
        signals = {
            "mixture": scaled_chance(mixed),
            "model_part": own / mixed,
            "model_unknown": items >= size,
            "model_like_last": cosines[:, 0],
            "model_like_context": cosines[:, 1],
        }
        features = {
            "model_doubt": -logp[:, 0] / _DOUBT_UNIT,
            "model_lacks_last": context[:, 0] >= size,
        }
        return np.where(known, logp, floor), signals, features

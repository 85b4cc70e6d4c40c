"""Matrix factorisation in which a session is the sum of its items' features."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import softmax

from hgru_gym.baselines.base import Baseline, Watcher
from hgru_gym.baselines.history import Context
from hgru_gym.data.log import Log
from hgru_gym.model.rules import from_rows
from hgru_gym.ranking import CUTOFF, Catalogue

_BATCH_TARGETS = 1024
_NEGATIVES = 128


@dataclass(frozen=True)
class FactorisationSettings:
    factors: int = 64
    window: int = 8
    decay: float = 0.3
    learning_rate: float = 0.1
    epochs: int = 5
    max_steps: int = 10_000  # so that a large log stays affordable
    seed: int = 0


class Factorisation(Baseline):
    """Item i scores `q_i . sum_j y_j + b_i`, over the weighted items j of the context.

    q and y are fitted to the next item by sampled softmax. b is the log of the rate at which an
    item is drawn as a negative, so the sampling needs no other correction. An item that the fit
    does not know adds nothing to a session, and is a miss.
    """

    ranks_openings = False

    def __init__(self, log: Log, sessions: np.ndarray, settings: FactorisationSettings) -> None:
        super().__init__(log)
        self._context = Context(settings.window, settings.decay)
        generator = np.random.default_rng(settings.seed)
        shape = (max(self.n_known, 1), settings.factors)
        self._in_session = _Features(shape, settings.learning_rate, generator)
        self._as_target = _Features(shape, settings.learning_rate, generator)
        rates = np.sqrt(log.support(sessions)[: shape[0]] + 1)
        cumulative_rates = rates.cumsum()
        targets = log.targets(sessions)
        steps_left = settings.max_steps
        for _ in range(settings.epochs):
            generator.shuffle(targets)
            for start in range(0, len(targets), _BATCH_TARGETS)[:steps_left]:
                draws = generator.random(_NEGATIVES) * cumulative_rates[-1]
                batch = np.sort(targets[start : start + _BATCH_TARGETS])
                self._step(batch, np.searchsorted(cumulative_rates, draws))
                steps_left -= 1
        self.catalogue = Catalogue(
            torch.from_numpy(self._as_target.values), torch.from_numpy(np.log(rates)).float()
        )

    def states(self, targets: np.ndarray) -> torch.Tensor:
        """[targets, factors]: the features of each session so far."""
        return torch.from_numpy(self._known_context(targets) @ self._in_session.values)

    def _known_context(self, targets: np.ndarray) -> csr_array:
        return self._context.rows(self.log, targets)[:, : len(self._in_session.values)]

    def _rank_chunk(self, targets: np.ndarray, cutoff: int, watch: Watcher | None) -> torch.Tensor:
        states, items = self.states(targets), torch.from_numpy(self.log.items[targets]).long()
        if watch:
            watch(self.catalogue.best(states, CUTOFF).numpy())
        return self.catalogue.rank(states, items, cutoff)

    def _step(self, targets: np.ndarray, negatives: np.ndarray) -> None:
        context, positives = self._known_context(targets), self.log.items[targets]
        states = context @ self._in_session.values
        right, wrong = self._as_target.values[positives], self._as_target.values[negatives]
        logits = np.column_stack([(states * right).sum(1), states @ wrong.T])
        logits[:, 1:][positives[:, None] == negatives] = -np.inf
        errors = softmax(logits, axis=1)
        right_errors, wrong_errors = errors[:, :1] - 1, errors[:, 1:]
        self._in_session.descend(context, right_errors * right + wrong_errors @ wrong)
        scored = np.concatenate([positives, negatives])
        one_each = np.ones(len(scored), np.int64)
        self._as_target.descend(
            from_rows(one_each.astype(np.float32), scored, one_each, self.log.n_items),
            np.concatenate([right_errors * states, wrong_errors.T @ states]),
        )


class _Features:
    """A table [items, factors] under Adagrad, with one step size per item."""

    def __init__(
        self, shape: tuple[int, int], learning_rate: float, generator: np.random.Generator
    ) -> None:
        self.values = 0.05 * generator.standard_normal(shape, np.float32)
        self._squares = np.full(shape[0], 1e-6, np.float32)
        self._learning_rate = learning_rate

    def descend(self, lookups: csr_array, output_gradients: np.ndarray) -> None:
        """One step on the items that `lookups @ values` read, given that product's gradient."""
        items, columns = np.unique(lookups.indices, return_inverse=True)
        touched = from_rows(lookups.data, columns, np.diff(lookups.indptr), len(items))
        gradients = touched.T @ output_gradients
        self._squares[items] += np.square(gradients).mean(1)
        gradients *= self._learning_rate / np.sqrt(self._squares[items, None])
        self.values[items] -= gradients

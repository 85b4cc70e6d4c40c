"""Goes on from a final model's weights, on the events that it has not learnt from."""

import numpy as np

from hgru_gym.model.carrying import carry
from hgru_gym.model.frozen import FrozenModel
from lightning_modules.stages.model_module import HGRU4RECModule

# Chosen on held-out days: see docs/training.md.
EPOCHS = 6  # or the model's own, if those are fewer
OLDER_PER_NEW = 0.3  # older events that are rehearsed, for each new one
INERTIA = 2.0  # the old weights move as slowly as after this many epochs over the whole log
_FEWEST_OLDER = 5000


class UpdateModule(HGRU4RECModule):
    """Trains `start` on the sessions with an `unlearnt` event, and on a sample of the others."""

    def __init__(self, run: str, start: FrozenModel, unlearnt: np.ndarray, seed: int) -> None:
        super().__init__(run, start.network.settings, "train", seed=seed)
        self.epochs, self._start = min(EPOCHS, self.epochs), start
        if (learners := self.run.log.event_learners) is not None:
            unlearnt = unlearnt[learners > 0]
        self._chosen = self._with_older(np.unique(self.learnt.session_of_event[unlearnt]))

    def _with_older(self, new: np.ndarray) -> np.ndarray:
        lengths = self.learnt.session_lengths
        # The log's size makes each update of a series draw another sample.
        rng = np.random.default_rng([self.seed, len(self.learnt.items)])
        older = rng.permutation(np.setdiff1d(self.sessions, new))
        wanted = max(OLDER_PER_NEW * lengths[new].sum(), _FEWEST_OLDER)
        return np.union1d(new, older[: np.searchsorted(np.cumsum(lengths[older]), wanted) + 1])

    def training_sessions(self) -> np.ndarray:
        return self._chosen

    def take_weights(self) -> None:
        carry(self._start.network, self.network)

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.restored:
            passes = INERTIA * len(self.learnt.targets(self.sessions)) / self.targets
            self.scheme.settle(self.trainer.optimizers[0], self._start.n_items, passes)

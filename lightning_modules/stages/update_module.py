"""Goes on from a final model's weights, on the events that it has not learnt from."""

import numpy as np
import torch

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
        super().__init__(run, start.network.settings, "train", seed=seed)  # type: ignore[arg-type]
        self.epochs, self._known = min(EPOCHS, self.epochs), start.n_items
        weights = start.network.state_dict()
        weights["items"] = torch.cat([weights["items"], self.network.items.data[self._known :]])
        self.network.load_state_dict(weights)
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

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.restored:
            self._restore_inertia()

    def _restore_inertia(self) -> None:
        """A run stores no Adagrad sums, and from zero every weight would take a full step,
        however little is new. So estimate them from one pass. New items keep the full rate."""
        state = self.trainer.optimizers[0].state
        scale = INERTIA * len(self.learnt.targets(self.sessions)) / self.targets
        sums = state[self.network.items]["sum"]
        fresh = sums[self._known :].clone()
        for step in range(self.steps_per_epoch):
            batch = self.batches.get(self.epochs, step, self.device)
            assert batch is not None
            self._backward(batch)
            for weight in self.network.parameters():
                assert weight.grad is not None
                state[weight]["sum"].add_(weight.grad.square(), alpha=scale)
        sums[self._known :] = fresh
        self.network.zero_grad()

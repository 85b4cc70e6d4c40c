"""Goes on from a final model's weights, on the events that it has not learnt from."""

import numpy as np

from hgru_gym.model.settings import ModelSettings
from hgru_gym.runs import Run
from hgru_gym.runs.methods import FINAL
from lightning_modules.stages.model_module import HGRU4RECModule

# Chosen on held-out days: see docs/training.md.
EPOCHS = 6  # or the model's own, if those are fewer
OLDER_PER_NEW = 0.3  # older events that are rehearsed, for each new one
_FEWEST_OLDER = 5000


class UpdateModule(HGRU4RECModule):
    """Trains `origin`'s final model on the sessions with an `unlearnt` event, and some others."""

    def __init__(
        self, run: str, origin: Run, settings: ModelSettings, unlearnt: np.ndarray
    ) -> None:
        seed = origin.facts(f"models/{FINAL}")["seed"]
        super().__init__(run, settings, "train", seed=seed, start=FINAL)
        self.epochs, self.origin = min(EPOCHS, self.epochs), origin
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

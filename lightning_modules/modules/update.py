"""The LightningModule that warm-starts from a run's final model, and trains on new events."""

import numpy as np

from hgru_gym.models.settings import ModelSettings
from hgru_gym.runs import Run
from hgru_gym.runs.methods import FINAL
from lightning_modules.modules.model import HGRU4RECModule

# These were chosen on held-out days: see docs/training.md.
EPOCHS = 6  # or the model's own, if those are fewer
OLDER_PER_NEW = 0.3  # how many older events are rehearsed for each new one
_MIN_OLDER_EVENTS = 5000


class UpdateModule(HGRU4RECModule):
    """Trains `origin`'s final model on the sessions with an `unlearnt` event, and older ones."""

    def __init__(
        self, run: str, origin: Run, settings: ModelSettings, unlearnt: np.ndarray
    ) -> None:
        seed = origin.metadata(f"models/{FINAL}")["seed"]
        super().__init__(run, settings, "train", seed=seed, start=FINAL)
        self.epochs = min(EPOCHS, self.epochs)
        self.origin = origin
        if (learners := self.run.log.event_learners) is not None:
            unlearnt = unlearnt[learners > 0]
        self._new_sessions = np.unique(self.training_log.session_of_event[unlearnt])

    def training_sessions(self) -> np.ndarray:
        """Return the new sessions, and a random sample of the older ones."""
        new = self._new_sessions
        lengths = self.training_log.session_lengths
        # The log's size makes each update of a series draw another sample.
        rng = np.random.default_rng([self.seed, len(self.training_log.items)])
        older = rng.permutation(np.setdiff1d(self.sessions, new))
        wanted = max(OLDER_PER_NEW * lengths[new].sum(), _MIN_OLDER_EVENTS)
        return np.union1d(new, older[: np.searchsorted(np.cumsum(lengths[older]), wanted) + 1])

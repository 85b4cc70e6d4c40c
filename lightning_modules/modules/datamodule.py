"""The LightningDataModule of a run folder."""

from collections import UserList
from typing import Any

import numpy as np
from lightning import LightningDataModule

from hgru_gym.errors import require
from hgru_gym.runs import Run


class RunDataModule(LightningDataModule):
    """Provides the sessions of a prepared run.

    A training batch is only a step number: the model builds its batch from it, and the agent
    collects its own. A validation or test batch is this rank's share of the split's sessions.

    Args:
        run: A folder made by `hgru prepare` or `hgru run`.
        valid_events: A larger `valid` split is thinned evenly to about this many events.

    Examples:
        ```python
        from lightning import Trainer
        from lightning_modules.modules.datamodule import RunDataModule
        from lightning_modules.modules.model import HGRU4RECModule

        data = RunDataModule("runs/shop", valid_events=10_000)
        Trainer(logger=False).validate(HGRU4RECModule("runs/shop"), data)  # the stored model
        ```
    """

    trainer: Any

    def __init__(self, run: str, valid_events: int = 50_000) -> None:
        super().__init__()
        self.run = Run(run)
        self.valid_events = valid_events

    def setup(self, stage: str) -> None:
        run = self.trainer.lightning_module.run
        if run.path == self.run.path:  # so that the log is loaded once
            self.run = run

    def train_dataloader(self) -> range:
        return range(self.trainer.lightning_module.steps_per_epoch)

    def val_dataloader(self) -> UserList:
        return self._own_share(self.run.log.thin(self._scorable("valid"), self.valid_events))

    def test_dataloader(self) -> UserList:
        self.run.require_held_out()
        return self._own_share(self._scorable("test"))

    def _scorable(self, split: str) -> np.ndarray:
        """Return the sessions of `split` that have a target."""
        sessions = self.run.log.with_targets(self.run.log.sessions(split))
        require(len(sessions) > 0, f"The {split} split has no target: bring a larger log.")
        return sessions

    def _own_share(self, sessions: np.ndarray) -> UserList:
        """Return a loader of one batch, which holds this rank's share of `sessions`.

        A DataLoader would pad it under DDP, and Lightning would take a list for several loaders.
        """
        return UserList([sessions[self.trainer.global_rank :: self.trainer.world_size]])

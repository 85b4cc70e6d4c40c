"""What the model's and the agent's LightningModules share."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from hgru_gym.errors import require
from hgru_gym.runs import Run
from lightning_modules.stages.resuming import ResumableModule


class StageModule(ResumableModule):
    """Trains for some epochs, judges each on `valid`, and stores the best in the run folder."""

    folder: str
    steps_per_epoch: int
    save_to_run: Callable[[], None]
    load_from_run: Callable[[], None]

    def __init__(self, run: str | Run, name: str, epochs: int, seed: int, store: bool) -> None:
        super().__init__(name)
        require(seed >= 0, f"The seed must be at least 0; it is {seed}.")
        require(
            not store or re.fullmatch(r"\w[\w.-]*", name) is not None,
            f"The name {name!r} must be made of letters, digits, dots and dashes.",
        )
        # Stages that are given one `Run` share its log.
        self.run = run if isinstance(run, Run) else Run(run)
        self.epochs, self.seed, self.store = epochs, seed, store
        self.automatic_optimization = self._finished = False

    def setup(self, stage: str) -> None:
        require(
            self.trainer.precision in ("32-true", "bf16-mixed"),
            f"Precision {self.trainer.precision} is not supported: use 32-true or bf16-mixed.",
        )
        self.store = self.store and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
        path = self.run.file(f"{self.folder}/{self.name}")
        require(
            not (self.fitting and self.store and path.exists()),
            f"{path} exists: delete it, choose another --model.name, or pass --model.store=false.",
        )

    def on_fit_start(self) -> None:
        config = {"stage": self.name, "seed": self.seed, "settings": asdict(self.settings)}
        for logger in self.loggers:
            logger.log_hyperparams(config)

    def on_validation_start(self) -> None:
        if not self.fitting and not self.restored:
            self.load_from_run()

    on_test_start = on_validation_start

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        self._finished = self.trainer.is_last_batch and self.finished()
        self.trainer.should_stop |= self._finished

    def on_train_end(self) -> None:
        if self.store and not any(row["epoch"] for row in self.history):
            rank_zero_warn(f"{self.name} was not stored, as it trained for less than an epoch.")
        elif self.store and self.trainer.is_global_zero:
            self.save_to_run()

    def finished(self) -> bool:
        return self.current_epoch + 1 >= self.epochs

    def facts(self) -> dict[str, Any]:
        whole = self._finished and self.trainer.num_training_batches == self.steps_per_epoch
        progress = {"best_epoch": self.best_epoch, "history": self.history, "cut_short": not whole}
        return {"seed": self.seed, "sessions": self.split, **progress}

"""A stage's checkpoints and CSV logs."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from hgru_gym._support.files import atomic_write, is_remote, reserve
from hgru_gym.errors import InputError
from hgru_gym.runs.ownership import LOGGER_FILES

_UNREADABLE = (RuntimeError, EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile)


class SafeCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint atomically, and loads nothing but tensors and plain values."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if is_remote(path):
            return super().save_checkpoint(checkpoint, path)
        reserve(Path(path))
        with atomic_write(Path(path)) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch reports a failed write, such as a full disk, as the failure to close.
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return super().load_checkpoint(path, weights_only=True)
        except _UNREADABLE as error:
            raise InputError(
                f"{path} is missing, damaged or not a checkpoint: delete it to train this stage "
                "from its start."
            ) from error


class StageLogger(CSVLogger):
    """CSV logs, in a new `version_N` folder, that count among the run's own files."""

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._experiment is None and not is_remote(self.log_dir):
            for name in LOGGER_FILES:
                reserve(Path(self.log_dir, name))
        return super().experiment


class ResumePoint(Checkpoint):
    """Keeps the last whole epoch of an unfinished stage."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A finished stage is stored in the run instead; resuming it would train one epoch more.
        if not trainer.should_stop:
            trainer.save_checkpoint(self.path)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.path.unlink(missing_ok=True)

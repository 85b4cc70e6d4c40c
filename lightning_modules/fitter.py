"""Fitting one stage with Lightning's Trainer: its checkpoints, its logs and its progress."""

import pickle
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from tqdm import tqdm

from hgru_gym._support.devices import resolve_device
from hgru_gym._support.files import atomic_write, is_remote, reserve
from hgru_gym.errors import InputError, require
from hgru_gym.runs.ownership import LOGGER_FILES
from lightning_modules.isolation import (
    NO_ROOT,
    isolated_from_host,
    local_environment,
    signal_exits,
)
from lightning_modules.modules.base import StageModule
from lightning_modules.modules.datamodule import RunDataModule

# A stage stops itself, after the epochs in its settings.
TRAINER_DEFAULTS: dict[str, Any] = {
    "max_epochs": -1,
    "num_sanity_val_steps": 0,
    "inference_mode": False,
}
_BAR_FORMAT = "{desc:<19} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"
_LINE_FORMAT = "{desc}: {percentage:.0f}% after {elapsed}{postfix}"
_UNREADABLE = (RuntimeError, EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Fitter:
    """Where stages train (`auto`, `cpu`, `cuda` or `gpu`), and whether they print progress."""

    accelerator: str = "auto"
    progress: bool = True

    @property
    def device(self) -> torch.device:
        """The device that `accelerator` names."""
        require(
            self.accelerator in ("auto", "cpu", "cuda", "gpu"),
            f"--accelerator {self.accelerator} cannot be used: choose auto, cpu or cuda. Training "
            "needs float64, which Apple's MPS lacks.",
        )
        return resolve_device(self.accelerator.replace("gpu", "cuda"))

    def say(self, text: str) -> None:
        """Print a line of progress."""
        if self.progress:
            print(text, file=sys.stderr)

    @isolated_from_host()
    def fit(
        self,
        module: StageModule,
        loggers: Sequence[Logger] = (),
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Train `module`. One that stores its result also writes CSV logs, and can be resumed."""
        run = module.run
        checkpoint = run.path / "checkpoints" / f"{module.folder}-{module.name}.ckpt"
        if module.store:
            loggers = [*loggers, StageLogger(run.path / "logs", name=module.name)]
            callbacks = [*callbacks, ResumeCheckpoint(checkpoint)]
        if self.progress:
            is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
            callbacks = [*callbacks, StageProgress(is_interactive)]
        device = self.device
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            logger=loggers or False,
            callbacks=list(callbacks),
            enable_checkpointing=module.store,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=[SafeCheckpointIO(), local_environment()],
            default_root_dir=NO_ROOT,
            **TRAINER_DEFAULTS,
        )
        resumes = module.store and checkpoint.exists()
        data = RunDataModule(str(run.path))
        # glibc keeps twice the largest freed block of up to 32 MB. With less, it can return a
        # step's tensors to the system every time, and page faults add 60% to the agent's stage.
        np.empty(31 << 20, np.uint8)
        with signal_exits(trainer):
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resumes else None)


class SafeCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint atomically, and loads nothing but tensors and plain values."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if is_remote(path):
            return super().save_checkpoint(checkpoint, path)
        path = Path(path)
        reserve(path)
        with atomic_write(path) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch reports a failed write, such as a full disk, as a failure to close.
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
    """Writes CSV logs to a new `version_N` folder, and enters them in the run's inventory."""

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._experiment is None and not is_remote(self.log_dir):
            for name in LOGGER_FILES:
                reserve(Path(self.log_dir, name))
        return super().experiment


class ResumeCheckpoint(Checkpoint):
    """Keeps a checkpoint of the last whole epoch until the stage has finished."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        # A finished stage is stored in the run instead. Resuming it would train one epoch more.
        if not trainer.should_stop:
            trainer.save_checkpoint(self.path)

    def on_fit_end(self, *_: Any) -> None:  # type: ignore[override]
        self.path.unlink(missing_ok=True)


class StageProgress(Callback):
    """Shows a stage's progress as a bar that is redrawn, or else as a plain line each minute."""

    def __init__(self, redraw: bool) -> None:
        self._redraw = redraw

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar = tqdm(
            desc=pl_module.name,
            total=pl_module.epochs * pl_module.steps_per_epoch,
            initial=trainer.global_step,
            disable=not trainer.is_global_zero,
            file=sys.stderr if self._redraw else _PlainLines(),
            mininterval=1 if self._redraw else 60,
            miniters=1,
            bar_format=_BAR_FORMAT if self._redraw else _LINE_FORMAT,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self._bar.update()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        text = f"epoch {trainer.current_epoch + 1}"
        if (recall := trainer.callback_metrics.get("valid/recall@5")) is not None:
            text += f", valid Recall@5 {recall:.3f}"
        self._bar.set_postfix_str(text, refresh=False)

    def on_train_end(self, *_: Any) -> None:  # type: ignore[override]
        self._bar.total = self._bar.n  # stopping early is finishing
        self._bar.close()

    def on_exception(self, *_: Any) -> None:  # type: ignore[override]
        if hasattr(self, "_bar"):
            self._bar.close()


class _PlainLines:
    """A file for tqdm that prints each redraw on a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr)

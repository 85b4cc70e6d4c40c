"""Experiment tracking. Only `wandb_tracker` and `dashboard` import wandb."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_modules.modules.base import StageModule


class Tracker:
    """The base of experiment trackers, which tracks nothing. CSV logs do not depend on it."""

    takes_turns = False  # whether it can follow only one stage at a time

    @contextmanager
    def stage(self, module: StageModule) -> Iterator[list[Logger]]:
        """Yield the extra loggers to use while `module` trains."""
        yield []

    def results(self, folder: Path, results: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Record the results of the finished run or study in `folder`."""

"""What a job tells an experiment tracker, and under which keys. This does not import wandb."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_modules.stages.stage import StageModule

RESULTS_TABLE = "results"
SUBSETS_TABLE = "subsets"
METHOD_KEY = "test/{method}/{metric}"
SERVED_KEY, GAIN_KEY = "served/{metric}", "served/{metric}_gain"
SLICE_KEY = "slices/{kind}/{metric}"


def slice_title(kind: str, metric: str) -> str:
    return f"{metric} by {kind.replace('_', ' ')}"


def slice_fields(metric: str) -> dict[str, Any]:
    """The columns that a slice chart draws: a line per method, over each slice's lower bound."""
    return {"x": "low", "y": metric, "stroke": "method"}


class Tracker:
    """Tracks nothing. The CSV logs do not depend on a tracker."""

    takes_turns = False  # whether it can follow only one stage at a time

    @contextmanager
    def stage(self, module: StageModule) -> Iterator[list[Logger]]:
        """More loggers for as long as `module` trains."""
        yield []

    def results(self, folder: Path, results: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Told when the run or the study in `folder` is whole."""

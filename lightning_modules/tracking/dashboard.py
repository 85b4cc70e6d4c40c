"""The Weights & Biases dashboard, over the keys that `--wandb` logs."""

from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace

from hgru_gym.errors import require
from hgru_gym.evaluation.statistics import HEADLINE, METRICS
from lightning_modules.modules.agent import TRAIN_KEYS
from lightning_modules.tracking.wandb_tracker import (
    GAIN_KEY,
    RESULTS_TABLE,
    SERVED_KEY,
    SUBSETS_TABLE,
    is_online,
    project_name,
    require_login,
    slice_chart,
    wandb_errors,
)

SLICES = ("session_length", "user_mean_session_length", "history_length", "position")
_VALID = tuple(f"valid/{metric}" for metric in METRICS)


def build(entity: str, project: str) -> Workspace:
    """Return the dashboard, without saving it."""
    sections: dict[str, list[Any]] = {
        "Results on test": [
            _bars("The served method", SERVED_KEY),
            _bars("The agent's gain", GAIN_KEY),
            panels.WeavePanelSummaryTable(table_name=RESULTS_TABLE),
            panels.WeavePanelSummaryTable(table_name=SUBSETS_TABLE),
        ],
        "Agents, by environment step": _curves("env_steps", *_VALID, *TRAIN_KEYS),
        "All stages, by epoch": _curves("epoch", *_VALID, "train/loss"),
        "Slices of test": [_slice_panel(kind, metric) for kind in SLICES for metric in HEADLINE],
    }
    return Workspace(
        entity=entity,
        project=project,
        name="hgru-gym",
        sections=[Section(name=name, panels=own, is_open=True) for name, own in sections.items()],
    )


def publish(entity: str | None = None, project: str | None = None) -> str:
    """Save the dashboard as a new view of a project, and return its address."""
    with wandb_errors():
        require(is_online(), "W&B is set to offline: unset WANDB_MODE, or run `wandb online`.")
        require_login()
        entity = entity or wandb.setup().settings.entity or wandb.Api().default_entity
        require(bool(entity), "The W&B login has no default entity: name one with --entity.")
        return build(str(entity), project or project_name()).save().url


def _bars(title: str, key: str) -> panels.BarPlot:
    return panels.BarPlot(title=title, metrics=[key.format(name) for name in HEADLINE])


def _curves(axis: str, *keys: str) -> list[panels.LinePlot]:
    return [panels.LinePlot(title=key, x=axis, y=[key]) for key in keys]


def _slice_panel(kind: str, metric: str) -> panels.CustomChart:
    key, title, fields = slice_chart(kind, metric)
    return panels.CustomChart(
        # W&B logs a chart's data under the chart's key, with this ending.
        query={"summaryTable": {"tableKey": f"{key}_table"}},
        chart_name="wandb/line/v0",
        chart_fields=fields,
        chart_strings={"title": title},
    )

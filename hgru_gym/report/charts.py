"""The report's line charts, as SVG images. No id from the log appears in them."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hgru_gym.evaluation.statistics import HEADLINE
from hgru_gym.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ("#1f62b8", "#c9700a", "#7d4fb0", "#12827a")
_GREY = "#5b6572"
_VALID = "valid/mrr@20"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.usetex": False,
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9c0c9",
    "axes.labelcolor": _GREY,
    "axes.formatter.useoffset": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "grid.color": "#e6e9ed",
}


class Chart(NamedTuple):
    """An image as a data URI, and the legend to show beside it."""

    uri: str
    legend: Mapping[str, str]  # from method to colour


def position_charts(gains: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, Chart]:
    """Return a chart for each headline metric, of each method's `gains_by_position`."""
    legend = dict(zip(gains, cycle(_COLOURS)))

    def draw(metric: str, axes: "Axes") -> None:
        for number, (method, rows) in enumerate(gains.items()):
            places = np.arange(len(rows)) + 0.14 * (number - (len(gains) - 1) / 2)
            gain, low, high = (
                np.array([row[metric][key] for row in rows], float)
                for key in ("gain", "low", "high")
            )
            axes.vlines(places, low, high, color=legend[method], alpha=0.5, linewidth=2)
            axes.plot(places, gain, "o-", color=legend[method], markersize=4, linewidth=1.2)
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.set_xticks(range(len(rows)), [row["label"] for row in rows], fontsize=8.5)
        axes.set_xlabel("position of the target in its session")

    return {metric: Chart(_image(partial(draw, metric)), legend) for metric in HEADLINE if gains}


def learning_charts(runs: Sequence[Run], agents: Sequence[str]) -> dict[str, Chart]:
    """Return the learning curves of the environment model and the `agents`, by their titles."""
    wanted = [
        ("Environment model: training loss", "models/environment", "epoch", "train/loss"),
        ("Environment model: MRR@20 on valid", "models/environment", "epoch", _VALID),
    ]
    for name in agents:
        stored = f"agents/{name}"
        title = name.capitalize()
        wanted.append((f"{title}: MRR@20 on valid", stored, "env_steps", _VALID))
        if runs[0].metadata(stored).get("choice", _VALID) != _VALID:
            wanted.append((f"{title}: its reward on valid", stored, "env_steps", "valid/reward"))
    charts = {}
    for title, name, x, y in wanted:
        metadata = [run.metadata(name) for run in runs]
        if any(y in row for one in metadata for row in one["history"]):
            charts[title] = Chart(_image(partial(_draw_curves, metadata, x, y)), {})
    return charts


def _draw_curves(metadata: Sequence[Mapping[str, Any]], x: str, y: str, axes: "Axes") -> None:
    """Draw a line for each seed, with the epoch-0 level dashed and the best epoch marked."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    line: dict[str, Any] = {"color": _COLOURS[0], "alpha": 1 if len(metadata) == 1 else 0.65}
    for one in metadata:
        rows = [row for row in one["history"] if y in row]
        axes.plot([row[x] for row in rows], [row[y] for row in rows], ".-", markersize=4, **line)
        for row in rows:
            if row["epoch"] == 0:
                axes.axhline(row[y], color=_GREY, linestyle="--", linewidth=0.8)
            if row["epoch"] == one["best_epoch"]:
                axes.plot(row[x], row[y], "o", color=_COLOURS[1], markersize=7, zorder=3)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel({"env_steps": "environment steps"}.get(x, x))


def _image(draw: Callable[["Axes"], None]) -> str:
    """Return the data URI of a chart that is narrow enough to read on a phone."""
    # matplotlib is slow to import. A bare Figure leaves pyplot and its backend alone.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.6, 2.7))
        # Fixed margins: a layout engine would draw everything twice.
        axes = figure.add_axes((0.135, 0.17, 0.835, 0.8))
        axes.grid(axis="y")
        axes.locator_params(axis="y", nbins=5)
        draw(axes)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

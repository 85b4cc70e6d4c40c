"""Gathers the report's parts and fills in its templates."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hgru_gym._support.files import write_bytes
from hgru_gym.envs.faces.render import printable
from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.evaluation.exposure import LIST_METRICS
from hgru_gym.evaluation.results import base_of, split_text, verdict_text
from hgru_gym.evaluation.sample import Sample
from hgru_gym.evaluation.statistics import HEADLINE, RANK_METRICS
from hgru_gym.evaluation.targets import LATE_POSITION, TYPE_PREFIX, Targets
from hgru_gym.ranking import CUTOFF
from hgru_gym.report.actions import mean_actions
from hgru_gym.report.charts import learning_charts, position_charts
from hgru_gym.report.comparisons import Comparisons, gains_by_position
from hgru_gym.report.dataset import dataset_statistics
from hgru_gym.report.tables import title
from hgru_gym.report.walkthrough import DEEPEST_RANK, walkthrough
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT

_NO_IDS = '<meta name="ids" content="none">'


def write_report(
    path: Path,
    runs: Sequence[Run],
    results: Mapping[str, Any],
    ranks: Mapping[str, np.ndarray],
    targets: Targets,
    samples: Mapping[str, Sample],
    show_ids: bool = False,
) -> None:
    """`results` is the `results.json` of one run, or the `study.json` of several.
    `samples` are of the first run's agents.

    Only with `show_ids`, or for a synthetic log, does the page hold anything that can quote an id.
    """
    run = runs[0]
    data = run.read_json("data.json")
    holds_ids = show_ids and not data.get("synthetic")
    detailed = show_ids or bool(data.get("synthetic"))
    ablated = {
        name: run.facts(f"agents/{name}")["settings"]["ablate"] for name in results["agents"]
    }
    agents = [name for name, part in ablated.items() if name == AGENT or not part]
    comparisons = Comparisons(results, ablations=ablated.keys() - agents)
    gains = {
        method: gains_by_position(ranks[method], ranks[base_of(method)], targets)
        for method in comparisons.featured
        if method != base_of(method)
    }
    shown = [samples[name] for name in agents if name in samples]
    falls = (
        abs(fall)
        for figures in results["worth"].values()
        for kind in ("signals", "families")
        for fall in figures[kind].values()
    )
    page = _template().render(
        results=results,
        served=results["served"],
        base=base_of(results["served"]),
        seeds=results.get("seeds"),
        verdict=verdict_text(results),
        forward=run.log.is_forward,
        split_text=split_text(results),
        comparisons=comparisons,
        data=data,
        detailed=detailed,
        ids_mark="" if holds_ids else _NO_IDS,
        dataset=dataset_statistics(run.log),
        position_gains=gains,
        position_charts=position_charts(gains),
        learning_charts=learning_charts(runs, agents),
        strategy=samples[AGENT].agent.settings.env.acting if AGENT in samples else None,
        largest_fall=max(falls, default=0) or 1,
        agents_shown=shown,
        mean_actions=[mean_actions(agent) for agent in shown],
        walkthroughs=[walkthrough(agent) for agent in shown if detailed],
    )
    write_bytes(path, page.encode(errors="backslashreplace"))


def holds_no_ids(report: Path) -> bool:
    """Whether `write_report` marked this page as holding no real id."""
    return _NO_IDS.encode() in report.read_bytes()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hgru_gym.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shown=_shown, printable=printable, base_of=base_of, metric_title=title
    )
    environment.globals.update(
        ACCURACY=ACCURACY,
        DEEPEST_RANK=DEEPEST_RANK,
        HEADLINE=HEADLINE,
        RANK_METRICS=RANK_METRICS,
        LIST_METRICS=LIST_METRICS,
        CUTOFF=CUTOFF,
        LATE_POSITION=LATE_POSITION,
        TYPE_PREFIX=TYPE_PREFIX,
    )
    return environment.get_template("page.html.jinja")


def _shown(value: float | None, spec: str = ".4f") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec).replace("-", "\N{MINUS SIGN}")

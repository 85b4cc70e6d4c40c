"""Gathers the parts of `report.html`, and fills in its templates."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hgru_gym._support.files import write_bytes
from hgru_gym.data.log import SPLITS, Log
from hgru_gym.envs.render import printable
from hgru_gym.evaluation.exposure import SLATE, SLATE_METRICS, SPREAD_METRICS, dormant_days
from hgru_gym.evaluation.results import (
    base_of,
    display_name,
    metric_title,
    split_text,
    verdict_sentences,
)
from hgru_gym.evaluation.sample import Sample
from hgru_gym.evaluation.simulated import by_impatience, stored_experiments, stored_simulation
from hgru_gym.evaluation.statistics import HEADLINE, RANK_METRICS, side
from hgru_gym.evaluation.targets import LATE_POSITION, TYPE_PREFIX, Targets
from hgru_gym.models.ranking import CUTOFF
from hgru_gym.report.charts import learning_charts, position_charts
from hgru_gym.report.comparisons import Comparisons, gains_by_position
from hgru_gym.report.walkthrough import DEEPEST_RANK, mean_actions, walkthrough
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL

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
    """Write the report of one run, or of a study's seeds, to `path`.

    Args:
        path: The file to write.
        runs: The run, or a run for each seed.
        results: The contents of `results.json` or `study.json`.
        ranks: Each method's ranks of the test `targets`.
        targets: The next-item targets of the test sessions.
        samples: The first run's agents at work, by name.
        show_ids: Add the parts that can quote an id. A synthetic log always gets them.
    """
    run = runs[0]
    data = run.read_json("data.json")
    detailed = show_ids or data.get("synthetic")
    agents = [
        name
        for name in results["agents"]
        if name == AGENT or not run.metadata(f"agents/{name}")["settings"]["ablate"]
    ]
    comparisons = Comparisons(results, ablations=results["agents"].keys() - agents)
    gains = {
        method: gains_by_position(ranks[method], ranks[base_of(method)], targets)
        for method in comparisons.featured
        if method != base_of(method)
    }
    shown = [samples[name] for name in agents if name in samples]
    page = _template(results["backbone"]["class_path"]).render(
        results=results,
        verdict=verdict_sentences(results),
        split_text=split_text(results),
        comparisons=comparisons,
        data=data,
        detailed=detailed,
        ids_mark="" if show_ids and not data.get("synthetic") else _NO_IDS,
        dataset=_dataset_statistics(run.log),
        dormant_days=dormant_days(run.log),
        commonest=_commonest_answers(run, results["served"], targets),
        position_gains=gains,
        position_charts=position_charts(gains),
        learning_charts=learning_charts(runs, agents),
        strategy=samples[AGENT].agent.settings.env.action_strategy if AGENT in samples else None,
        agents_shown=shown,
        mean_actions=list(map(mean_actions, shown)),
        simulation=None if results.get("seeds") else stored_simulation(run),
        experiments={} if results.get("seeds") else stored_experiments(run),
        walkthroughs=[walkthrough(agent) for agent in shown if detailed],
    )
    write_bytes(path, page.encode(errors="backslashreplace"))


def holds_no_ids(report: Path) -> bool:
    """Return whether `write_report` marked this page as holding no real id."""
    return _NO_IDS.encode() in report.read_bytes()


def _commonest_answers(run: Run, method: str, targets: Targets) -> list[tuple[str, list[float]]]:
    """Return the method's commonest first items, with how often each is first, shown and taken."""
    return [
        (run.log.label(item), [*shares, np.mean(targets.items == item)])
        for item, *shares in run.current_metadata(f"ranks/{method}").get("commonest", ())
    ]


def _dataset_statistics(log: Log) -> dict[str, Any]:
    """Return the thesis's Table 1, each split's size and dates, and what each model learns from."""
    counts = {
        "Events per item": np.bincount(log.items),
        "Events per session": log.session_lengths,
        "Sessions per user": np.diff(log.user_offsets),
    }
    splits = {}
    for split in SPLITS:
        sessions = log.sessions(split)
        starts = np.sort(log.session_times[sessions] // 60).astype("datetime64[m]")
        dates = starts[[0, -1]] if len(starts) else ["\N{EN DASH}"] * 2
        splits[split] = len(sessions), log.session_lengths[sessions].sum(), dates
    learnt = {}
    for model, split in ((ENVIRONMENT, "environment"), (FINAL, "train")):
        filtered, sessions = log.learnt(split)
        support = filtered.support(sessions)
        learnt[model] = len(sessions), np.count_nonzero(support), support.sum()
    spreads = {name: (x.mean(), np.median(x), x.std()) for name, x in counts.items()}
    return {"spreads": spreads, "splits": splits, "learnt": learnt}


@cache
def _template(class_path: str) -> jinja2.Template:
    """Return the page's template, in which methods are named after the backbone `class_path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hgru_gym.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shown=_format_number,
        printable=printable,
        by_impatience=by_impatience,
        base_of=base_of,
        side=side,
        metric_title=metric_title,
        display_name=partial(display_name, backbone={"class_path": class_path}),
    )
    environment.globals.update(
        DEEPEST_RANK=DEEPEST_RANK,
        HEADLINE=HEADLINE,
        RANK_METRICS=RANK_METRICS,
        SLATE=SLATE,
        SLATE_METRICS=SLATE_METRICS,
        SPREAD_METRICS=SPREAD_METRICS,
        CUTOFF=CUTOFF,
        LATE_POSITION=LATE_POSITION,
        TYPE_PREFIX=TYPE_PREFIX,
    )
    return environment.get_template("page.html.jinja")


def _format_number(value: float | None, spec: str = ".4f") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec).replace("-", "\N{MINUS SIGN}")

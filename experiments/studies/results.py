"""Train what is missing, and rebuild the tables of docs/results.md."""

import argparse
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from hgru_gym.data.settings import DataSettings
from hgru_gym.evaluation.comparison import compare, seeds_in
from hgru_gym.evaluation.results import gain_text, metric_title
from hgru_gym.evaluation.scoring import Scorer
from hgru_gym.evaluation.statistics import HEADLINE, paired
from hgru_gym.evaluation.stored import seed_ranks
from hgru_gym.evaluation.targets import Targets
from hgru_gym.recommender import Query, Recommender
from hgru_gym.recommender.queries import as_datetime
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed
from hgru_gym.runs.prepared import Prepared
from lightning_modules.baseline_search import METHODS
from lightning_modules.fitter import Fitter
from lightning_modules.pipeline import Stages, run_pipeline
from lightning_modules.presets import PRESETS, RunSettings
from lightning_modules.tracking import Tracker

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
MODEL, AGENT = "hgru4rec", "hgru4rec+agent"
SUBSETS = ("all", "new", "cold_items", "cold_users", "opening")
POLICIES = {
    AGENT: "**The ranker** (the default)",
    "hgru4rec+boost": "`boost`, from rewards alone",
    "hgru4rec+constant": "Its best constant action",
    "hgru4rec+plain": "Plain DDPG (`group` 1)",
    MODEL: "HGRU4REC alone",
}
# For each folder of runs: its title, the log's file, its catalogue's, the split and the seeds.
LOGS = {
    "retail": ("Retail", "online_retail.csv.gz", "online_retail_items.parquet", "time", 3),
    "globo": ("Globo", "globo.parquet", None, "time", 1),
    "ifdb": ("IFDB", "ifdb.parquet", "ifdb_items.parquet", "time", 3),
    "music": ("Music", "music_sample.parquet", "music_items.parquet", "last-session", 3),
}
STRONGEST = ("rules-boosted", "vstan-boosted")  # of the optional baselines, which take minutes


def train(data: Path, runs: Path, name: str, seed: int) -> None:
    """Make one run. The first seed gets the optional baselines, and on Retail the other agents."""
    _, file, catalogue, split, _ = LOGS[name]
    settings = RunSettings(seed, DataSettings(split=split).resolved())
    items = catalogue and pl.read_parquet(data / catalogue)
    methods, agents, boost = [], {}, PRESETS["boost"].agent
    if not seed and catalogue:
        methods += STRONGEST
    if not seed and name == "retail":
        methods += ["constant"]
        agents = {"boost": boost, "plain": replace(boost, group=1)}
    out = runs / name / f"seed-{seed}"
    run_pipeline(data / file, out, settings, items=items, methods=methods, extra_agents=agents)
    if catalogue:
        shuffled = items.with_columns(pl.first().shuffle(seed))
        for kind, own in {"none": None, "shuffled": shuffled}.items():
            prepared = Prepared.of(data / file, settings.data, own)
            train_placebo(Run(out), prepared, runs / f"{name}-{kind}" / out.name, settings)


def train_placebo(donor: Run, prepared: Prepared, out: Path, settings: RunSettings) -> None:
    """Train and score an agent with another catalogue, on the models of `donor`."""
    with claimed(out, prepared) as run:
        for model in ("models/environment", "models/hgru4rec"):
            run.save(model, *donor.load(model))
        Stages(run, settings, Fitter(), Tracker()).agent("agent", settings.agent)
        Scorer(run, Fitter().device, print).networks()
        write_outputs(run)


def figures(folder: Path) -> dict[str, str]:
    """Return a log's column of the accuracy table."""
    frame = compare(folder)
    column = {"Targets": f"{frame['targets'][0]:,}", "Seeds": str(frame["seeds"].max())}
    for (method,), rows in frame.group_by("method"):
        column[POLICIES.get(method, f"`{method}`")] = " / ".join(f"{x:.4f}" for x in rows["mean"])
    return column


def leads(folder: Path) -> dict[str, str]:
    """Return the agent's MRR@5 gain over its model, by subset."""

    def lead(subset: str) -> dict:
        frame = compare(folder, methods=AGENT, against=MODEL, metrics="mrr@5", subset=subset)
        return frame.filter(method=AGENT).row(0, named=True)

    test = seeds_in(folder)[0].read_json("results.json")["test"]
    subsets = (name for name in SUBSETS if test[AGENT][name]["targets"])
    return {f"`{name}`": gain_text(lead(name)) for name in subsets}


def agent_ranks(folder: Path) -> np.ndarray:
    """Return the agent's ranks [seeds, targets]. Each seed may have another catalogue."""
    return np.concatenate([seed_ranks([run])[AGENT] for run in seeds_in(folder)])


def catalogue_gains(folder: Path) -> dict[str, str]:
    """Return the agent's figures with no catalogue, and what a shuffled and a true one add."""
    none, shuffled = (folder.with_name(f"{folder.name}-{kind}") for kind in ("none", "shuffled"))
    if not none.exists():
        return {}
    first = seeds_in(none)[0]
    users, plain = Targets.of(first.log, first.test_sessions).users, agent_ranks(none)
    column = {"No catalogue": figures(none)[POLICIES[AGENT]]}
    for title, runs in {"Shuffled": shuffled, "True": folder}.items():
        gains = paired(agent_ranks(runs), plain, users)
        column |= {f"{title}: gain in {metric_title(x)}": gain_text(gains[x]) for x in HEADLINE}
    return column


def table(first: str, columns: list[dict[str, str]], order: Iterable[str] = ()) -> str:
    found = dict.fromkeys(name for column in columns for name in column)
    names = [name for name in order if name in found] or found
    header = [first, *(title for title, *_ in LOGS.values())]
    rows = ([name, *(column.get(name, "") for column in columns)] for name in names)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])


def empty_session_precision(run: Run) -> dict[str, float]:
    """Return Precision@10 on each test session, before any of it is seen."""
    log, recommender, sessions = run.log, Recommender.load(run.path), run.log.sessions("test")
    users = log.user_id_array[log.session_users[sessions]]
    starts = map(as_datetime, log.times[log.session_offsets[sessions]])
    queries = [Query(user, [], at=start) for user, start in zip(users, starts, strict=True)]
    answers = {
        "the agent": recommender.recommend_batch(queries, 10),
        "the model alone": recommender.recommend_batch(queries, 10, agent=False),
    }
    tops = {name: [[item for item, _ in row] for row in rows] for name, rows in answers.items()}
    counts = (log.support(np.arange(*bounds)) for bounds in zip(*log.past(sessions), strict=True))
    tops["the user's own most-bought items"] = [
        [log.item_ids[item] for item in np.argsort(-own, kind="stable")[:10]] for own in counts
    ]
    bought = [{log.item_ids[item] for item in log.session_items(one)} for one in sessions]
    return {
        name: float(
            np.mean([len(held & set(top)) / 10 for held, top in zip(bought, rows, strict=True)])
        )
        for name, rows in tops.items()
    }


def tables(runs: Path) -> dict[str, str]:
    def columns(column: Callable[[Path], dict[str, str]]) -> list[dict[str, str]]:
        return [column(runs / name) for name in LOGS]

    methods = ["Targets", "Seeds", *POLICIES.values(), *(f"`{name}`" for name in METHODS)]
    precisions = empty_session_precision(seeds_in(runs / "retail")[0])
    return {
        "accuracy": table("Recall@5 / MRR@5", columns(figures), methods),
        "catalogue": table("The ranker", columns(catalogue_gains)),
        "leads": table("MRR@5 gain over the model", columns(leads)),
        "empty": "\n".join(f"- {value:.3f} for {name}" for name, value in precisions.items()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="The real logs. Without it, nothing is trained.")
    options = parser.parse_args()
    for name, (*_, seeds) in LOGS.items():
        for seed in range(seeds if options.data else 0):
            train(options.data, options.runs, name, seed)
    parts = tables(options.runs)
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", PAGE.read_text()))


if __name__ == "__main__":
    main()

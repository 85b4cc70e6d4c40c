"""Train what is missing, and rebuild the tables of docs/results.md."""

import argparse
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from hgru_gym.agent.settings import AgentSettings
from hgru_gym.data.settings import DataSettings
from hgru_gym.evaluation.results import gain_text
from hgru_gym.evaluation.scoring import stored_ranks
from hgru_gym.evaluation.statistics import HEADLINE, compare, summarise
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.recommender import Query, Recommender
from hgru_gym.runs import Run
from lightning_modules.baseline_search import METHODS, TUNED
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import RunSettings

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
MODEL, AGENT = "hgru4rec", "hgru4rec+agent"
POLICIES = {
    AGENT: "**With the agent**",
    "hgru4rec+backprop": "The same actor by backpropagation",
    "hgru4rec+constant": "The best constant action",
    "hgru4rec+plain": "Plain DDPG (`group` 1)",
    MODEL: "HGRU4REC alone",
}
# Folder: title, file, split, seeds.
LOGS = {
    "retail": ("Retail, forward", "online_retail.csv.gz", "time", 3),
    "globo": ("Globo, forward", "globo.parquet", "time", 1),
    "tmall": ("Tmall, forward", "tmall_2014.csv.gz", "time", 3),
    "retail-last": ("Retail, last session", "online_retail.csv.gz", "last-session", 3),
    "music-last": ("Music, last session", "music_sample.parquet", "last-session", 3),
}


def train(data: Path, runs: Path, name: str, seed: int) -> None:
    """The tuned baselines and plain DDPG get the first seed alone."""
    _, file, split, _ = LOGS[name]
    run_pipeline(
        data / file,
        runs / name / f"seed-{seed}",
        replace(RunSettings(seed), data=DataSettings(split=split)),
        methods=["constant", "backprop", *(() if seed else TUNED)],
        extra_agents={} if seed else {"plain": AgentSettings(group=1)},
    )


class LogResults:
    """One log's ranks [seeds, targets], over the finished seeds that have each method."""

    def __init__(self, folder: Path) -> None:
        self.runs = [Run(file.parent) for file in sorted(folder.glob("seed-*/results.json"))]
        log = self.runs[0].log
        self.ranks, self.targets = self._ranks("ranks"), Targets.of(log, log.sessions("test"))
        self.openings = self._ranks(OPENING), Targets.openings(log, log.sessions("test"))

    def _ranks(self, key: str) -> dict[str, np.ndarray]:
        by_run = [stored_ranks(run, key) for run in self.runs]
        methods = {method for ranks in by_run for method in ranks}
        return {m: np.stack([ranks[m] for ranks in by_run if m in ranks]) for m in methods}

    def figures(self, method: str) -> str:
        if method not in self.ranks:
            return ""
        means = summarise(self.ranks[method], self.targets)["all"]
        return " / ".join(f"{means[name]:.4f}" for name in HEADLINE)

    def closest_baseline(self) -> str:
        """The one whose interval of the agent's MRR@5 lead reaches lowest."""
        leads = {
            name: compare(self.ranks[AGENT], self.ranks[name], self.targets)["all"]["mrr@5"]
            for name in METHODS
            if name in self.ranks
        }
        closest = min(leads, key=lambda name: leads[name]["low"])
        return f"`{closest}` {judged(leads[closest])}"

    def gains(self) -> dict[str, str]:
        """By subset, the agent's MRR@5 gain over its model."""
        found = {}
        for ranks, targets in ((self.ranks, self.targets), self.openings):
            found |= compare(ranks[AGENT], ranks[MODEL], targets)
        return {subset: judged(gains["mrr@5"]) for subset, gains in found.items()}


def judged(gain: dict) -> str:
    return f"**loss** {gain_text(gain)}" if (gain["high"] or 0) < 0 else gain_text(gain)


def table(first: str, rows: dict[str, list]) -> str:
    header = [first, *(title for title, *_ in LOGS.values())]
    lines = [header, ["---"] * len(header), *([name, *row] for name, row in rows.items())]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def empty_session_precision(run: Run) -> dict[str, float]:
    """Precision@10 on each user's held-out session, before any of it is seen."""
    log, recommender, sessions = run.log, Recommender.load(run.path), run.log.sessions("test")
    users = log.user_id_array[log.session_users[sessions]]
    epoch = datetime.fromtimestamp(0, UTC)
    starts = [
        epoch + timedelta(microseconds=int(t)) for t in log.times[log.session_offsets[sessions]]
    ]
    queries = [Query(user, at=start) for user, start in zip(users, starts, strict=True)]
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
    logs = [LogResults(runs / name) for name in LOGS]
    methods = POLICIES | {name: f"`{name}`" for name in METHODS}
    accuracy = {
        "Targets": [f"{len(log.targets.users):,}" for log in logs],
        "Seeds": [len(log.runs) for log in logs],
        **{title: [log.figures(method) for log in logs] for method, title in methods.items()},
    }
    gains = [log.gains() for log in logs]
    subsets = dict.fromkeys(name for found in gains for name in found)
    leads = {"Over the closest baseline": [log.closest_baseline() for log in logs]} | {
        f"Over its model, on `{name}`": [found.get(name, "") for found in gains] for name in subsets
    }
    by_seed = [empty_session_precision(run) for run in LogResults(runs / "retail-last").runs]
    empty = (f"- {np.mean([one[name] for one in by_seed]):.3f} for {name}" for name in by_seed[0])
    return {
        "accuracy": table("Recall@5 / MRR@5", accuracy),
        "leads": table("The agent's MRR@5 lead", leads),
        "empty": "\n".join(empty),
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

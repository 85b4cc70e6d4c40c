"""Train what is missing, and rebuild the tables of docs/results.md."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from hgru_gym.agent.controls import CONTROL_NAMES
from hgru_gym.data.settings import DataSettings
from hgru_gym.evaluation.results import base_of, gain_text
from hgru_gym.evaluation.scoring import stored_ranks
from hgru_gym.evaluation.statistics import HEADLINE, compare, summarise
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs import Run
from lightning_modules.baseline_search import TUNED
from lightning_modules.pipeline import OPTIONAL_METHODS, run_pipeline
from lightning_modules.presets import RunSettings
from lightning_modules.study import run_study

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
AGENT, SEEDS = "hgru4rec+agent", 3
# Folder: title, file, split.
LOGS = {
    "retail": ("Online Retail", "online_retail.csv.gz", "last-session"),
    "music": ("Music sample", "music_sample.parquet", "last-session"),
    "globo": ("Globo", "globo.parquet", "last-session"),
    "retail-time": ("Online Retail, time split", "online_retail.csv.gz", "time"),
    "globo-time": ("Globo, time split", "globo.parquet", "time"),
}


def train(data: Path, runs: Path) -> None:
    for name, (_, file, split) in LOGS.items():
        for seed in range(SEEDS):
            settings = replace(RunSettings(seed), data=DataSettings(split=split))
            # Tuning is slow, so the tuned baselines get one seed.
            methods = [*CONTROL_NAMES, *(() if seed else TUNED)]
            run_pipeline(data / file, runs / name / f"seed-{seed}", settings, methods=methods)
    run_study(data / LOGS["retail"][1], runs / "retail", seeds=5)


class LogResults:
    """One log's ranks [seeds, targets], over the finished seeds that have each method."""

    def __init__(self, folder: Path, seeds: int) -> None:
        folders = [folder / f"seed-{seed}" for seed in range(seeds)]
        self.runs = [Run(one) for one in folders if (one / "results.json").exists()]
        by_run = [stored_ranks(run) for run in self.runs]
        methods = dict.fromkeys(method for ranks in by_run for method in ranks)
        self.ranks = {m: np.stack([ranks[m] for ranks in by_run if m in ranks]) for m in methods}
        log = self.runs[0].log
        self.targets = Targets.of(log, log.sessions("test"))

    def figures(self, method: str, subset: str = "all") -> str:
        means = summarise(self.ranks[method], self.targets)[subset]
        return " / ".join(f"{means[name]:.4f}" for name in HEADLINE)

    def lead(self, method: str, other: str, subset: str = "all") -> list[dict]:
        gains = compare(self.ranks[method], self.ranks[other], self.targets)[subset]
        return [gains[name] for name in HEADLINE]

    def fallbacks(self, agent: str) -> str:
        name = f"agents/{agent}"
        neutral = [run.facts(name)["neutral"] for run in self.runs if run.has(name)]
        return f"{sum(neutral)} of {len(neutral)}"


def table(header: list[str], rows: list[list]) -> str:
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


def judged(gain: dict) -> str:
    word = "win" if gain["low"] > 0 else "**loss**" if gain["high"] < 0 else "tie"
    return f"{word} {gain_text(gain)}"


def log_tables(title: str, outcome: LogResults) -> str:
    methods = [
        m
        for m in outcome.ranks
        if base_of(m) != "environment" or m in ("environment", "environment+agent")
    ]
    rows = [
        [f"`{m}`", len(outcome.ranks[m]), outcome.figures(m)]
        + (["", ""] if m == AGENT else list(map(judged, outcome.lead(AGENT, m))))
        for m in methods
    ]
    subsets = [
        [
            name,
            f"{chosen.sum():,}",
            outcome.figures("hgru4rec", name),
            outcome.figures(AGENT, name),
            *list(map(judged, outcome.lead(AGENT, "hgru4rec", name))),
        ]
        for name, chosen in outcome.targets.subsets().items()
        if name != "all"
    ]
    leads = ["Agent's Recall@5 lead", "Agent's MRR@5 lead"]
    return "\n\n".join(
        [
            f"### {title}",
            f"{len(outcome.targets.users):,} targets. Seeds that fell back to the neutral policy: "
            f"{outcome.fallbacks('agent')}.",
            table(["Method", "Seeds", "Recall@5 / MRR@5", *leads], rows),
            table(["Targets", "Count", "`hgru4rec`", f"`{AGENT}`", *leads], subsets),
        ]
    )


def study_table(outcome: LogResults) -> str:
    rows = []
    for method in outcome.ranks:
        base, _, agent = method.partition("+")
        if base not in ("environment", "hgru4rec", "gru4rec") or agent in OPTIONAL_METHODS:
            continue
        gains = list(map(judged, outcome.lead(method, base))) if agent else ["", ""]
        fell_back = outcome.fallbacks(agent) if agent and not agent.endswith("-last") else ""
        rows.append([f"`{method}`", outcome.figures(method), *gains, fell_back])
    return table(["Method", "Recall@5 / MRR@5", "Recall@5 gain", "MRR@5 gain", "Fell back"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="The real logs. Without it, nothing is trained.")
    options = parser.parse_args()
    if options.data:
        train(options.data, options.runs)
    logs = (
        log_tables(title, LogResults(options.runs / name, SEEDS))
        for name, (title, *_) in LOGS.items()
    )
    parts = {
        "logs": "\n\n".join(logs),
        "study": study_table(LogResults(options.runs / "retail", 5)),
    }
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", PAGE.read_text()))


if __name__ == "__main__":
    main()

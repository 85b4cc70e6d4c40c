"""A run for each seed, and their results together. The thesis's chapter 5 is one such study."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hgru_gym._support.files import require_unused, write_json
from hgru_gym.agents.settings import Ablation, AgentSettings
from hgru_gym.errors import require
from hgru_gym.evaluation.results import POLICIES, seed_results, verdict_text
from hgru_gym.evaluation.sample import samples_of
from hgru_gym.evaluation.slices import slice_results
from hgru_gym.evaluation.statistics import means
from hgru_gym.evaluation.stored import seed_ranks
from hgru_gym.evaluation.targets import Targets
from hgru_gym.report import write_report
from hgru_gym.runs import Run
from hgru_gym.runs.claim import free_folder, locked
from hgru_gym.runs.ownership import STUDY
from lightning_modules.isolation import isolated_from_host
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import STUDY_SEEDS, RunSettings, thesis_agent
from lightning_modules.tracking import Tracker


def thesis_agents(base: AgentSettings, ablations: bool) -> dict[str, AgentSettings]:
    """Return the thesis's `noise` and `gate` agents (Table 4), and their ablations (Table 5)."""
    agents = {}
    for strategy in ("noise", "gate"):
        agents[strategy] = agent = replace(base, env=replace(base.env, strategy=strategy))
        for part in get_args(Ablation) if ablations else ():
            agents[f"{strategy}-no-{part}"] = replace(agent, ablate=part)
    return agents


def run_study(
    source: Any,
    out: str | Path,
    settings: RunSettings = RunSettings(),
    *,
    thesis: AgentSettings | None = None,
    ablations: bool = True,
    methods: Collection[str] = (),
    **options: Any,
) -> dict[str, Any]:
    """Call `run_seeds` with GRU4Rec and the thesis's agents, as `hgru study` does.

    Args:
        source, out, settings, methods, options: As for `run_seeds`.
        thesis: The settings of the `noise` and `gate` agents, apart from the strategy.
        ablations: Also train Table 5's agents.
    """
    agents = thesis_agents(thesis or thesis_agent("noise"), ablations)
    methods = ("gru4rec", *methods)
    return run_seeds(source, out, settings, methods=methods, extra_agents=agents, **options)


@isolated_from_host()
def run_seeds(
    source: Any,
    out: str | Path,
    settings: RunSettings = RunSettings(),
    *,
    seeds: int = STUDY_SEEDS,
    tracker: Tracker | None = None,
    show_ids: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Make a run for each seed as `hgru run --seeds` does, and return `study.json`.

    Args:
        source: As for `run_pipeline`.
        out: The study's folder. It gets a run folder `seed-N` for each seed.
        settings: The first seed's settings.
        seeds: How many seeds.
        tracker, show_ids, options: As for `run_pipeline`, in each seed's run.
    """
    out = free_folder(out, STUDY)
    tracker = tracker or Tracker()
    require(seeds >= 1, f"--seeds must be at least 1; it is {seeds}.")
    folders = {seed: out / f"seed-{seed}" for seed in range(settings.seed, settings.seed + seeds)}
    with locked(out, STUDY):
        require_unused(out / "report.html")
        for seed, folder in folders.items():
            own = replace(settings, seed=seed)
            run_pipeline(source, folder, own, tracker=tracker, show_ids=show_ids, **options)
            # Later seeds take the prepared log from this one.
            source = folder
            options["items"] = None
        results = write_study(out, [Run(folder) for folder in folders.values()], show_ids)
        tracker.results(out, results, {**asdict(settings), "seeds": list(folders)})
        return results


def write_study(out: Path, runs: Sequence[Run], show_ids: bool = False) -> dict[str, Any]:
    """Write a study's results and its report, and return the results.

    They cover the methods that every seed has: means over the seeds, with intervals that include
    the spread between them.
    """
    log = runs[0].log
    singles = [run.read_json("results.json") for run in runs]
    ranks = {method: x for method, x in seed_ranks(runs).items() if len(x) == len(runs)}
    targets = Targets.of(log, runs[0].test_sessions)
    results = seed_results(runs, ranks, targets, singles[0]["served"])
    results["seeds"] = [run.read_json("config.json")["seed"] for run in runs]
    results["by_seed"] = {
        method: [means(one) | {"targets": len(one)} for one in values]
        for method, values in ranks.items()
    }
    results["agents"] = {}
    for name in singles[0]["agents"]:
        kinds = [one["agents"][name]["serves"] for one in singles if name in one["agents"]]
        results["agents"][name] = {
            **{kind: set(kinds) == {kind} for kind in ("neutral", "constant")},
            **{f"{kind}_seeds": kinds.count(kind) for kind in POLICIES},
        }
    results["verdict_text"] = verdict_text(results)
    results["slices"] = slice_results(ranks, targets, log)
    for key in ("worth", "candidates"):
        results[key] = _mean([one[key] for one in singles])
    write_json(out / "study.json", results)
    samples = samples_of(runs[0], list(results["agents"]))
    write_report(out / "report.html", runs, results, ranks, targets, samples, show_ids)
    return results


def _mean(values: Sequence[Any]) -> Any:
    """Average the seeds' figures, key by key for dicts. Counts are the same in every seed."""
    if isinstance(values[0], dict):
        return {key: _mean([one[key] for one in values]) for key in values[0]}
    return values[0] if isinstance(values[0], int) else float(np.mean(values))

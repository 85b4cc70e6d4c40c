"""What a run leaves for people and programs to read."""

from typing import Any

from hgru_gym._support.files import write_json
from hgru_gym.agent.stored import served
from hgru_gym.evaluation.earnings import reward_results
from hgru_gym.evaluation.results import (
    add_subsets,
    agent_results,
    results_of,
    verdict_text,
    write_ranks,
)
from hgru_gym.evaluation.sample import candidate_coverage, samples_of, signal_worth
from hgru_gym.evaluation.scoring import stored_ranks
from hgru_gym.evaluation.slices import slice_results
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.report import write_report
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT


def write_outputs(run: Run, show_ids: bool = False) -> dict[str, Any]:
    """Write `ranks.parquet`, `results.json` and `report.html` from the stored ranks."""
    sessions = run.log.sessions("test")
    ranks, targets = stored_ranks(run), Targets.of(run.log, sessions)
    results = results_of(ranks, targets, str(served(run)))
    add_subsets(results, stored_ranks(run, OPENING), Targets.openings(run.log, sessions))
    results["split"] = "time" if run.log.is_forward else "last-session"
    agents = run.names("agents")
    results["agents"] = {name: agent_results(run.facts(f"agents/{name}")) for name in agents}
    results["rewards"] = reward_results([run], list(ranks), targets.users)
    results["verdict_text"] = verdict_text(results)
    chosen = {method: run.facts(f"ranks/{method}")["chosen"] for method in ranks}
    results["chosen"] = {method: values for method, values in chosen.items() if values}
    results["slices"] = slice_results(ranks, targets, run.log)
    samples = samples_of(run, agents)
    for key, measure in (("worth", signal_worth), ("candidates", candidate_coverage)):
        results[key] = measure(samples[AGENT]) if AGENT in samples else {}
    write_ranks(run.path / "ranks.parquet", ranks, targets, run.log)
    write_json(run.path / "results.json", results)
    write_report(run.path / "report.html", [run], results, ranks, targets, samples, show_ids)
    return results

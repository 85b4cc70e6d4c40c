"""What a run leaves for people and programs to read."""

from typing import Any

from hgru_gym._support.files import write_json
from hgru_gym.agent.stored import served
from hgru_gym.evaluation.results import (
    agent_results,
    seed_results,
    verdict_text,
    write_ranks,
)
from hgru_gym.evaluation.sample import candidate_coverage, samples_of, signal_worth
from hgru_gym.evaluation.slices import slice_results
from hgru_gym.evaluation.stored import stored_facts, stored_ranks
from hgru_gym.evaluation.targets import Targets
from hgru_gym.report.page import write_report
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT


def write_outputs(run: Run, show_ids: bool = False) -> dict[str, Any]:
    """Write `ranks.parquet`, `results.json` and `report.html` from the stored ranks."""
    ranks, targets = stored_ranks(run), Targets.of(run.log, run.log.sessions("test"))
    results = seed_results([run], ranks, targets, str(served(run)))
    agents = run.names("agents")
    results["agents"] = {name: agent_results(run.facts(f"agents/{name}")) for name in agents}
    results["verdict_text"] = verdict_text(results)
    chosen = {method: facts["chosen"] for method, facts in stored_facts(run).items()}
    results["chosen"] = {method: values for method, values in chosen.items() if values}
    results["slices"] = slice_results(ranks, targets, run.log)
    samples = samples_of(run, agents)
    for key, measure in (("worth", signal_worth), ("candidates", candidate_coverage)):
        results[key] = measure(samples[AGENT]) if AGENT in samples else {}
    write_ranks(run.path / "ranks.parquet", ranks, targets, run.log)
    write_json(run.path / "results.json", results)
    write_report(run.path / "report.html", [run], results, ranks, targets, samples, show_ids)
    return results

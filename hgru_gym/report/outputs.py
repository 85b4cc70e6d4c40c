"""Writes a run's `ranks.parquet`, `results.json` and `report.html`."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from hgru_gym._support.files import write_bytes, write_json
from hgru_gym.agents.stored import replay_agents, served
from hgru_gym.data.log import Log
from hgru_gym.evaluation.results import agent_results, seed_results, verdict_text
from hgru_gym.evaluation.sample import candidate_coverage, samples_of, signal_importance
from hgru_gym.evaluation.slices import slice_results
from hgru_gym.evaluation.stored import stored_metadata, stored_ranks
from hgru_gym.evaluation.targets import Targets
from hgru_gym.models.ranking import CUTOFF, DEPTH
from hgru_gym.report.page import write_report
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT


def write_outputs(run: Run, show_ids: bool = False) -> dict[str, Any]:
    """Write the three files from the stored ranks, and return the contents of `results.json`."""
    log = run.log
    ranks = stored_ranks(run)
    targets = Targets.of(log, run.test_sessions)
    results = seed_results([run], ranks, targets, str(served(run)))
    agents = replay_agents(run)
    results["agents"] = {name: agent_results(run.metadata(f"agents/{name}")) for name in agents}
    results["verdict_text"] = verdict_text(results)
    results["chosen"] = {
        method: metadata["chosen"]
        for method, metadata in stored_metadata(run).items()
        if metadata.get("chosen")
    }
    results["slices"] = slice_results(ranks, targets, log)
    samples = samples_of(run, agents)
    for key, measure in (("worth", signal_importance), ("candidates", candidate_coverage)):
        results[key] = measure(samples[AGENT]) if AGENT in samples else {}
    # Through memory, because polars would report a full disk as a malformed file.
    parquet = io.BytesIO()
    _ranks_frame(ranks, targets, log).write_parquet(parquet)
    write_bytes(run.path / "ranks.parquet", parquet.getvalue())
    write_json(run.path / "results.json", results)
    write_report(run.path / "report.html", [run], results, ranks, targets, samples, show_ids)
    return results


def _ranks_frame(ranks: Mapping[str, np.ndarray], targets: Targets, log: Log) -> pl.DataFrame:
    """Return a row for each method and target. A rank beyond a column's cutoff is null."""
    shared = pl.DataFrame(
        {
            "user": pl.Series(log.user_ids).gather(targets.users),
            "session": log.session_numbers[targets.sessions] + 1,
            "position": targets.positions,
            "item": pl.Series(log.item_ids).gather(targets.items),
        }
    )
    frame = pl.concat(
        shared.select(pl.lit(method).alias("method"), pl.all(), rank=values)
        for method, values in ranks.items()
    ).cast({pl.Int64: pl.Int32})
    rank = pl.col("rank")
    return frame.with_columns(
        rank=pl.when(rank <= CUTOFF).then(rank), deep_rank=pl.when(rank <= DEPTH).then(rank)
    )

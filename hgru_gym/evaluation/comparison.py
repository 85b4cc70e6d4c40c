"""Compares the methods of several runs, in pairs wherever their targets are the same."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hgru_gym._support.files import local_path
from hgru_gym.errors import InputError, require, require_choice
from hgru_gym.evaluation.exposure import LIST_METRICS
from hgru_gym.evaluation.results import PRETRAINED, baseline_text, display_name
from hgru_gym.evaluation.rewards import gain_over_best_baseline
from hgru_gym.evaluation.simulated import NEUTRAL, SIMULATED, simulated_comparisons
from hgru_gym.evaluation.statistics import HEADLINE, RANK_METRICS, Gain, holm, means, paired, side
from hgru_gym.evaluation.stored import NEXT_ITEMS, list_metric, seed_metadata, seed_ranks
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.runs import Run
from hgru_gym.runs.ownership import RUN, STUDY
from hgru_gym.runs.run import read_json

Row = dict[str, Any]  # of the frame that `compare` returns, by column
Folder = str | Path | Run
LEVEL = 0.05
_SCHEMA: dict[str, Any] = {
    "table": pl.Int32,
    **dict.fromkeys(("run", "method", "subset"), str),
    **dict.fromkeys(("seeds", "targets"), int),
    "metric": str,
    **dict.fromkeys(("mean", "sd"), float),
    **dict.fromkeys(("against_run", "against"), str),
    **dict.fromkeys(("gain", "low", "high", "p", "p_holm"), float),
    "significant": bool,
}


def compare(
    runs: Folder | Iterable[Folder],
    *,
    methods: str | Iterable[str] | None = None,
    against: str | None = None,
    metrics: str | Iterable[str] = HEADLINE,
    subset: str = "all",
) -> pl.DataFrame:
    """Return what `hgru compare` prints, with a row for each run, method and metric.

    Runs with the same targets share a `table`. In it, each method's `gain` over one reference has
    a 95% interval from `low` to `high`. `p_holm` is Wilcoxon's `p`, corrected for all comparisons
    in the frame. A gain is `significant` if that is under 0.05 and its interval excludes zero.

    A run's simulated results follow in tables of their own, whose `subset` starts with `simulated`.
    Their `targets` are episodes, and their gains are over `neutral` and have no `p`.

    Args:
        runs: Run folders, or folders of seeds, whose figures are then means over the seeds.
        methods: Show only these and the reference.
        against: The reference, in the first run of each table that has it. By default it is the
            first run's best baseline, or its served method if it has no baseline.
        metrics: Such as `ndcg@10`, `recall@100` or `coverage@20`.
        subset: Which test targets count.

    Examples:
        ```python
        import hgru_gym

        table = hgru_gym.compare("runs/shop", against="hgru4rec", metrics="ndcg@10")
        print(table.select("method", "mean", "gain", "low", "high", "significant"))
        ```
    """
    metrics = _listed(metrics)
    for metric in metrics:
        require_choice("metric", metric, (*RANK_METRICS, *LIST_METRICS))
    folders = {_path(folder): folder for folder in _listed(runs)}
    require(bool(folders and metrics), "Give at least one run and one metric to compare.")
    tables: dict[str, list[_ScoredRun]] = {}
    known: dict[str, str] = {}
    for folder in folders.values():
        run = _ScoredRun(folder, subset)
        tables.setdefault(run.digest, []).append(run)
        known |= run.keys
    wanted = None if methods is None else _listed(methods)
    seeds = [one for table in tables.values() for run in table for one in run.runs]
    simulated = [name for run in seeds for _, one in simulated_comparisons(run) for name in one]
    for method in wanted or ():
        require_choice("method", method, dict.fromkeys([*known, *simulated]))
    if against:
        require_choice("method", against, known)
    rows = [
        {"table": number, "subset": subset, **row}
        for number, table in enumerate(tables.values(), 1)
        for row in _rows(table, wanted, against, metrics)
    ]
    tested = [row for row in rows if "p" in row]
    for row, corrected in zip(tested, holm([row["p"] for row in tested]).tolist(), strict=True):
        row |= {"p_holm": corrected, "significant": corrected < LEVEL and side(row) != "level"}
    if subset == "all":
        for number, table in enumerate(_simulated_tables(seeds, wanted), len(tables) + 1):
            rows += [{"table": number, **row} for row in table]
    return pl.DataFrame(rows, _SCHEMA)


def headline(folder: Folder) -> str:
    """Return the sentence on a run's gain over its best baseline, or "" if it has no baseline."""
    runs = seeds_in(folder)
    served, gain = _served_and_gain(runs)
    return baseline_text(gain, display_name(served, runs[0].backbone()))


def seeds_in(folder: Folder) -> list[Run]:
    """Return the run in `folder`, or its study's runs, or else its scored `seed-N` runs."""
    folder = _path(folder)
    if (folder / RUN).exists():
        paths = []
    elif (folder / STUDY).is_file():
        paths = [folder / f"seed-{seed}" for seed in read_json(folder / STUDY)["seeds"]]
    else:
        paths = sorted(file.parent for file in folder.glob("seed-*/results.json"))
    runs = [Run(path) for path in paths or [folder]]
    for run in runs:
        run.require_scored()
    return runs


def _served_and_gain(runs: Sequence[Run]) -> tuple[str, Gain | None]:
    served = runs[0].read_json("results.json")["served"]
    ranks = seed_ranks(runs)
    return served, gain_over_best_baseline(runs, ranks, served) if served in ranks else None


class _ScoredRun:
    """One run, or all seeds of one, on a subset of the test targets."""

    def __init__(self, folder: Folder, subset: str) -> None:
        self.label = str(folder.path if isinstance(folder, Run) else folder)
        self.runs = seeds_in(folder)
        backbone = self.runs[0].backbone()
        if backbone["pretrained"]:
            warnings.warn(f"{self.label}: {PRETRAINED}", stacklevel=1)
        log, sessions = self.runs[0].log, self.runs[0].test_sessions
        targets = (Targets.openings if subset == OPENING else Targets.of)(log, sessions)
        require_choice("subset", subset, dict.fromkeys([*targets.subsets, OPENING]))
        mask = targets.subsets[subset]
        ranks = seed_ranks(self.runs, OPENING if subset == OPENING else NEXT_ITEMS)
        self.ranks = {method: values[:, mask] for method, values in ranks.items()}
        self.names = {method: display_name(method, backbone) for method in ranks}
        # A method may be asked for by its key, or by the name that is shown.
        self.keys = {name: method for method in ranks for name in (self.names[method], method)}
        self.users = targets.users[mask]
        self._metadata = seed_metadata(self.runs) if subset == "all" else {}
        # By ids and times, since other filters or another training part number things otherwise.
        identity = (
            log.user_id_array[self.users],
            np.array(log.item_ids, object)[targets.items[mask]],
            log.session_times[targets.sessions[mask]],
            targets.positions[mask],
        )
        self.digest = hashlib.sha256(json.dumps(np.array(identity).tolist()).encode()).hexdigest()

    def row(self, method: str, metric: str) -> Row:
        """Return a method's mean and its standard deviation over the seeds, where they exist."""
        ranks = self.ranks[method]
        values: list[Any] = list_metric(self._metadata.get(method, []), metric)
        if metric in RANK_METRICS:
            values = [means(one, [metric])[metric] for one in ranks]
        row: Row = {"run": self.label, "method": self.names[method], "metric": metric}
        row |= {"seeds": len(ranks), "targets": len(self.users)}
        if not values or None in values:
            return row
        return row | {"mean": np.mean(values), "sd": np.std(values, ddof=1) if values[1:] else None}


def _rows(
    table: Sequence[_ScoredRun], wanted: list[str] | None, against: str | None, metrics: list[str]
) -> Iterator[Row]:
    if against is None:
        served, best = _served_and_gain(table[0].runs)
        against = best["name"] if best else served
    if (home := next((run for run in table if against in run.keys), None)) is None:
        raise InputError(
            f"No run with the targets of {table[0].label} has {against!r}, so there is nothing to "
            "pair it with: leave it out, or compare against another method."
        )
    against = home.keys[against]
    for run in table:
        shown = run.ranks if wanted is None else [run.keys.get(name) for name in wanted]
        for method, ranks in run.ranks.items():
            is_reference = run is home and method == against
            if not (is_reference or method in shown):
                continue
            gains = {}
            if len(run.users) and not is_reference:
                gains = paired(ranks, home.ranks[against], run.users, metrics)
            for metric in metrics:
                row = run.row(method, metric) | gains.get(metric, {})
                yield row | {"against_run": home.label, "against": home.names[against]}


def _simulated_tables(runs: list[Run], wanted: list[str] | None) -> list[list[Row]]:
    """Return the rows of the runs' simulated results. Those of the same episodes share a table."""
    tables: dict[str, dict[tuple[str, str], Row]] = {}
    for run in runs:
        for settings, policies in simulated_comparisons(run):
            if wanted is not None and not policies.keys() & wanted:
                continue
            neutral = policies[NEUTRAL]
            table = tables.setdefault(json.dumps([str(run.path), neutral]), {})
            shared = {
                "run": str(run.path),
                "subset": f"{SIMULATED} at impatience {settings['impatience']:g}",
                "seeds": 1,
                "targets": settings["episodes"],
                "against_run": str(run.path),
                "against": NEUTRAL,
            }
            for name, measure in product(policies, neutral):
                own, unit = policies[name][measure], abs(neutral[measure]["mean"])
                row = shared | {"method": name, "metric": measure, "mean": own["mean"]}
                if name != NEUTRAL:
                    ends = {end: own[end] and own[end] * unit for end in ("low", "high")}
                    row |= {"gain": own["difference"], **ends}
                if wanted is None or name in (NEUTRAL, *wanted):
                    table[name, measure] = row
    return [list(table.values()) for table in tables.values()]


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, Folder) else list(dict.fromkeys(values))


def _path(folder: Folder) -> Path:
    return folder.path if isinstance(folder, Run) else local_path(folder).resolve()

"""The methods of any runs, side by side, and paired wherever their targets are the same."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hgru_gym._support.files import local_path
from hgru_gym.errors import InputError, require, require_choice
from hgru_gym.evaluation.exposure import LIST_METRICS
from hgru_gym.evaluation.results import PRETRAINED
from hgru_gym.evaluation.statistics import HEADLINE, RANK_METRICS, holm, means, paired, side
from hgru_gym.evaluation.stored import NEXT_ITEMS, by_seed, seed_ranks, stored_facts
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.runs import Run
from hgru_gym.runs.ownership import RUN, STUDY
from hgru_gym.runs.run import read_json

Folder = str | Path | Run
LEVEL = 0.05
_SCHEMA: dict[str, Any] = {
    "table": pl.Int32,
    **dict.fromkeys(("run", "method", "subset"), pl.String),
    **dict.fromkeys(("seeds", "targets"), pl.Int64),
    "metric": pl.String,
    **dict.fromkeys(("mean", "sd"), pl.Float64),
    **dict.fromkeys(("against_run", "against"), pl.String),
    **dict.fromkeys(("gain", "low", "high", "p", "p_holm"), pl.Float64),
    "significant": pl.Boolean,
}


def compare(
    runs: Folder | Iterable[Folder],
    *,
    methods: str | Iterable[str] | None = None,
    against: str | None = None,
    metrics: str | Iterable[str] = HEADLINE,
    subset: str = "all",
) -> pl.DataFrame:
    """What `hgru compare` prints: a row for each run, method and metric.

    Runs with the same targets share a `table`, in which each method's `gain` over one of them has
    a 95% interval, `low` to `high`. A gain is `significant` if that excludes zero, and `p_holm`,
    which is Wilcoxon's `p` corrected for all the comparisons in the frame, is under 0.05.

    Args:
        runs: Run folders, or folders of seeds, whose figures are then means over the seeds.
        methods: Show only these, beside `against`.
        against: What the others are paired with, in the first run of each table that has it. By
            default, that run's served method.
        metrics: Such as `ndcg@10`, `recall@100` or `coverage@20`.
        subset: Of the test targets.
    """
    metrics, wanted = _listed(metrics), None if methods is None else _listed(methods)
    for metric in metrics:
        require_choice("metric", metric, (*RANK_METRICS, *LIST_METRICS))
    folders = {_path(one): one for one in _listed(runs)}
    require(bool(folders and metrics), "Give at least one run and one metric to compare.")
    found = [_Seeds(path, given, subset) for path, given in folders.items()]
    known = dict.fromkeys(method for one in found for method in one.ranks)
    for method in (*(wanted or ()), *([] if against is None else [against])):
        require_choice("method", method, known)
    tables: dict[str, list[_Seeds]] = {}
    for one in found:
        tables.setdefault(one.digest, []).append(one)
    rows = [
        {"table": number, "subset": subset, **row}
        for number, table in enumerate(tables.values(), 1)
        for row in _rows(table, wanted, against, metrics)
    ]
    tested = [row for row in rows if "p" in row]
    for row, corrected in zip(tested, holm([row["p"] for row in tested]).tolist(), strict=True):
        row |= {"p_holm": corrected, "significant": corrected < LEVEL and side(row) != "level"}
    return pl.DataFrame(rows, _SCHEMA)


class _Seeds:
    """One run, or the seeds of one, on a subset of the targets."""

    def __init__(self, path: Path, given: Folder, subset: str) -> None:
        self.label = str(given.path if isinstance(given, Run) else given)
        runs = seeds_in(path)
        if runs[0].backbone()["pretrained"]:
            warnings.warn(f"{self.label}: {PRETRAINED}", stacklevel=1)
        log, opens = runs[0].log, subset == OPENING
        targets = (Targets.openings if opens else Targets.of)(log, log.sessions("test"))
        require_choice("subset", subset, dict.fromkeys([*targets.subsets, OPENING]))
        chosen = targets.subsets[subset]
        ranks = seed_ranks(runs, OPENING if opens else NEXT_ITEMS)
        self.ranks = {method: x[:, chosen] for method, x in ranks.items()}
        self.users, self.served = targets.users[chosen], runs[0].read_json("results.json")["served"]
        self._facts = by_seed([stored_facts(run) for run in runs]) if subset == "all" else {}
        # By ids and times, since other filters or another training part number things otherwise.
        names = log.user_id_array[self.users], np.array(log.item_ids, object)[targets.items[chosen]]
        places = log.session_times[targets.sessions[chosen]], targets.positions[chosen]
        content = json.dumps([x.tolist() for x in (*names, *places)])
        self.digest = hashlib.sha256(content.encode()).hexdigest()

    def figures(self, method: str, metric: str) -> dict[str, Any]:
        ranks = self.ranks[method]
        if metric in RANK_METRICS:
            values: list[Any] = [means(one, [metric])[metric] for one in ranks]
        else:
            values = [one.get("lists", {}).get(metric) for one in self._facts.get(method, [{}])]
        row = {"run": self.label, "method": method, "metric": metric}
        row |= dict(zip(("seeds", "targets"), ranks.shape, strict=True))
        if None in values:
            return row
        return row | {"mean": np.mean(values), "sd": np.std(values, ddof=1) if values[1:] else None}


def seeds_in(folder: Path) -> list[Run]:
    """The run at `folder`, or its study's runs, or else its `seed-N` runs that have results."""
    if (folder / STUDY).is_file() and not (folder / RUN).exists():
        paths = [folder / f"seed-{seed}" for seed in read_json(folder / STUDY)["seeds"]]
    else:
        paths = sorted(file.parent for file in folder.glob("seed-*/results.json"))
    runs = [Run(path) for path in ([folder] if (folder / RUN).exists() or not paths else paths)]
    for run in runs:
        run.require_scored()
    return runs


def _rows(
    table: Sequence[_Seeds], wanted: list[str] | None, against: str | None, metrics: list[str]
) -> Iterator[dict[str, Any]]:
    against = table[0].served if against is None else against
    if (home := next((one for one in table if against in one.ranks), None)) is None:
        raise InputError(
            f"No run with the targets of {table[0].label} has {against!r}, so there is nothing to "
            "pair it with: leave it out, or compare against another method."
        )
    for seeds in table:
        for method, ranks in seeds.ranks.items():
            is_reference = seeds is home and method == against
            if not (is_reference or wanted is None or method in wanted):
                continue
            gains = {}
            if len(seeds.users) and not is_reference:
                gains = paired(ranks, home.ranks[against], seeds.users, metrics)
            for metric in metrics:
                row = seeds.figures(method, metric) | gains.get(metric, {})
                yield row | {"against_run": home.label, "against": against}


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, Folder) else list(dict.fromkeys(values))


def _path(folder: Folder) -> Path:
    return folder.path if isinstance(folder, Run) else local_path(folder).resolve()

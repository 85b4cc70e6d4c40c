"""Chooses which methods each of the report's tables shows, and what they are compared with."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hgru_gym.evaluation.results import base_of, gains_over_base
from hgru_gym.evaluation.slices import bins
from hgru_gym.evaluation.statistics import HEADLINE, paired
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs.methods import AGENT, MODELS, Method


class Row(NamedTuple):
    """One method in a table."""

    method: str
    figures: Mapping[str, Any]
    spread: Mapping[str, float] | None  # the standard deviation over seeds
    gains: Mapping[str, Any] | None  # over the table's reference


class Comparisons:
    """The tables of `results.json` or `study.json`. `ablations` names the ablated agents."""

    def __init__(self, results: Mapping[str, Any], ablations: Collection[str]) -> None:
        self._results = results
        self._served = results["served"]
        # The thesis's Table 4 and Table 5, and the controls. Each row is paired with its model.
        self.networks: list[Row] = []
        self.ablations: list[Row] = []
        self.controls: list[Row] = []
        self._standing = []
        for method in results["test"]:
            policy = Method.parse(method).policy
            row = self._row(method, "all", gains_over_base(results, method))
            if policy in ablations:
                self.ablations.append(row)
                continue
            self._standing.append(method)
            if method in MODELS or policy in results["agents"]:
                self.networks.append(row)
            elif policy:
                self.controls.append(row)

    def standings(self, subset: str) -> list[Row]:
        """Return all methods but the ablations, best first, each paired with the served one."""
        gains = self._results["paired"].get(self._served, {})
        rows = [
            self._row(method, subset, _negated(gains[method][subset]) if method in gains else None)
            for method in self._standing
            if subset in self._results["test"][method]
        ]
        return sorted(rows, key=lambda row: [-row.figures[name] for name in HEADLINE])

    @property
    def added_policies(self) -> dict[str, list[Row]]:
        """For each model, our agent on it (or else the model), and then users' policies on it."""
        found: dict[str, list[Row]] = {}
        for name, metadata in self._results["added"].items():
            if (model := metadata["model"]) in self._results["test"]:
                ours = str(Method(model, AGENT))
                ours = ours if ours in self._results["test"] else model
                rows = found.setdefault(model, [self._row(ours, "all", None)])
                rows.append(self._row(name, "all", self._results["paired"][name][ours]["all"]))
        return found

    @property
    def featured(self) -> list[str]:
        """The methods in the charts: the served one and the last checkpoints, with their models."""
        policies = [self._served, *(name for name in self._standing if Method.parse(name).last)]
        return list(dict.fromkeys(name for one in policies for name in (base_of(one), one)))

    def fallback(self, method: str) -> str:
        """Return a note if the method's agent is neutral or constant, in a run or in some seeds."""
        _, policy, last = Method.parse(method)
        agent = {} if last else self._results["agents"].get(policy, {})
        seeds = len(self._results.get("seeds", ()))
        return ", ".join(
            f"{kind} in {count} of {seeds} seeds" if seeds else kind
            for kind in ("neutral", "constant")
            if (count := agent.get(f"{kind}_seeds" if seeds else kind))
        )

    @staticmethod
    def scale(rows: Iterable[Row]) -> float:
        """Return how far from zero the gains and intervals of a table reach."""
        gains = [row.gains[name] for row in rows if row.gains for name in HEADLINE]
        ends = (abs(gain[key] or 0) for gain in gains for key in ("gain", "low", "high"))
        return max(ends, default=0) or 1

    def _row(self, method: str, subset: str, gains: Mapping[str, Any] | None) -> Row:
        seeds = self._results.get("by_seed", {}).get(method, ())
        spread = None
        if subset == "all" and len(seeds) > 1:
            spread = {name: np.std([seed[name] for seed in seeds], ddof=1) for name in HEADLINE}
        return Row(method, self._results["test"][method][subset], spread, gains)


def gains_by_position(
    ranks: np.ndarray, reference: np.ndarray, targets: Targets
) -> list[dict[str, Any]]:
    """Return a row for each bin of positions, with the headline metrics' paired gains."""
    return [
        row | paired(ranks[..., inside], reference[..., inside], targets.users[inside], HEADLINE)
        for row, inside in bins(targets.positions)
    ]


def _negated(gains: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the same paired gains as the other method sees them."""
    opposites = {"gain": "gain", "low": "high", "high": "low"}
    return {
        name: gain | {new: gain[old] and -gain[old] for new, old in opposites.items()}
        for name, gain in gains.items()
    }

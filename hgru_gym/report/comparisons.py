"""Which methods each of the report's tables shows, and against what."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hgru_gym.evaluation.results import base_of, gains_over_base
from hgru_gym.evaluation.slices import bins
from hgru_gym.evaluation.statistics import HEADLINE, METRICS, paired, side
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs.methods import AGENT, MODELS, Method


@dataclass(frozen=True)
class Row:
    """A method's `figures`, their `spread` over seeds, and its paired `gains` over another."""

    method: str
    figures: Mapping[str, Any]
    spread: Mapping[str, float] | None
    gains: Mapping[str, Mapping[str, Any]] | None


class Comparisons:
    """Views of `results.json` or `study.json`. `ablations` names the agents of Table 5."""

    side = staticmethod(side)

    def __init__(self, results: Mapping[str, Any], ablations: Collection[str]) -> None:
        self._results, self._served = results, results["served"]
        self._ablations = [
            method for method in results["test"] if Method.parse(method).policy in ablations
        ]
        self._others = [method for method in results["test"] if method not in self._ablations]

    def standings(self, subset: str) -> list[Row]:
        """All but the ablations, best first, each with its gain over the served method."""
        leads = self._results["paired"].get(self._served, {})
        rows = [
            self._row(method, subset, _reversed(leads[method][subset]) if method in leads else None)
            for method in self._others
            if subset in self._results["test"][method]
        ]
        return sorted(rows, key=lambda row: [-row.figures[name] for name in HEADLINE])

    def ahead(self, metric: str) -> list[str]:
        """The methods that clearly beat the served one on all targets."""
        leads = self._results["paired"].get(self._served, {})
        return [method for method, lead in leads.items() if side(lead["all"][metric]) == "below"]

    @property
    def level(self) -> list[str]:
        """The methods that neither headline metric tells apart from the served one."""
        return [
            row.method
            for row in self.standings("all")
            if row.gains and all(side(row.gains[name]) == "level" for name in HEADLINE)
        ]

    @property
    def networks(self) -> list[Row]:
        """Table 4: the models and their agents."""
        agents = self._results["agents"]
        return self._over_base(
            m for m in self._others if m in MODELS or Method.parse(m).policy in agents
        )

    @property
    def ablations(self) -> list[Row]:
        """Table 5."""
        return self._over_base(self._ablations)

    @property
    def controls(self) -> list[Row]:
        known = ("", *self._results["agents"])
        return self._over_base(
            method for method in self._others if Method.parse(method).policy not in known
        )

    @property
    def added_policies(self) -> dict[str, list[Row]]:
        """By model: our agent on it, or else the model, and then users' policies against that."""
        found: dict[str, list[Row]] = {}
        for name, facts in self._results["added"].items():
            if (model := facts["model"]) in self._results["test"]:
                ours = str(Method(model, AGENT))
                ours = ours if ours in self._results["test"] else model
                rows = found.setdefault(model, [self._row(ours, "all", None)])
                rows.append(self._row(name, "all", self._results["paired"][name][ours]["all"]))
        return found

    @property
    def featured(self) -> list[str]:
        """The few methods that charts show: the served one, and the last checkpoints."""
        policies = [self._served, *(method for method in self._others if Method.parse(method).last)]
        return list(
            dict.fromkeys(name for method in policies for name in (base_of(method), method))
        )

    @property
    def best_baseline(self) -> str | None:
        methods = (row.method for row in self.standings("all"))
        others = (*MODELS, *self._results["added"])
        return next((method for method in methods if base_of(method) not in others), None)

    def fallback(self, method: str) -> str | None:
        """Whether the method is neutral or constant, or in how many of a study's seeds."""
        _, policy, last = Method.parse(method)
        agent = {} if last else self._results["agents"].get(policy, {})
        seeds = len(self._results.get("seeds", ()))
        notes = (
            f"{kind} in {count} of {seeds} seeds" if seeds else kind
            for kind in ("neutral", "constant")
            if (count := agent.get(f"{kind}_seeds" if seeds else kind))
        )
        return ", ".join(notes) or None

    @staticmethod
    def reach(rows: Iterable[Row]) -> float:
        """The farthest that a gain or its interval lies from zero: a table's common scale."""
        gains = [row.gains[name] for row in rows if row.gains for name in HEADLINE]
        ends = (abs(gain[key] or 0) for gain in gains for key in ("gain", "low", "high"))
        return max(ends, default=0) or 1

    def _over_base(self, methods: Iterable[str]) -> list[Row]:
        return [self._row(one, "all", gains_over_base(self._results, one)) for one in methods]

    def _row(self, method: str, subset: str, gains: Mapping[str, Any] | None) -> Row:
        seeds, spread = self._results.get("by_seed", {}).get(method, ()), None
        if subset == "all" and len(seeds) > 1:
            spread = {name: float(np.std([x[name] for x in seeds], ddof=1)) for name in HEADLINE}
        return Row(method, self._results["test"][method][subset], spread, gains)


def gains_by_position(
    ranks: np.ndarray, base_ranks: np.ndarray, targets: Targets
) -> list[dict[str, Any]]:
    """A row per bin of the `position` slice, with each metric's `paired` figures."""
    return [
        row | paired(ranks[..., chosen], base_ranks[..., chosen], targets.users[chosen], METRICS)
        for row, chosen in bins(targets.positions)
    ]


def _reversed(lead: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The same paired comparison, seen from the other method."""

    def negated(value: float | None) -> float | None:
        return value and -value

    opposites = {"gain": "gain", "low": "high", "high": "low"}
    return {
        name: {"p": figures["p"]} | {new: negated(figures[old]) for new, old in opposites.items()}
        for name, figures in lead.items()
    }

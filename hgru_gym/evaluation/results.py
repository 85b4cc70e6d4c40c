"""`results.json` and `ranks.parquet`: every method's test ranks, summed up and compared."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hgru_gym._support.files import write_bytes
from hgru_gym._support.imports import OWN_BACKBONE
from hgru_gym.data.log import Log
from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.evaluation.earnings import reward_results, reward_text
from hgru_gym.evaluation.exposure import LIST_METRICS
from hgru_gym.evaluation.statistics import HEADLINE, compare, side, summarise, verdict
from hgru_gym.evaluation.stored import by_seed, seed_ranks, stored_facts
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.ranking import CUTOFF, DEPTH
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL, Method

SPLIT_TEXTS = {
    "time": "Split by time: every test session starts after all training has ended, as it would "
    "in service. All are scored, those of new users and new items too.",
    "last-session": "Split by each user's last session: test sessions overlap training in time, "
    "and the filters saw them, so these figures flatter. --data.split time judges on the future.",
}
PRETRAINED = (
    "The model was brought already trained, and may have seen the valid and test sessions: its "
    "figures, and its agents', are held out only if whoever trained it kept those out."
)
# What an agent may serve, as the results name it and as a sentence does.
POLICIES = {
    "actor": "the actor",
    "constant": "the best constant action",
    "neutral": "the neutral policy",
}
_TITLES = dict(zip(HEADLINE, ("Recall@5", "MRR@5"), strict=True))


def split_text(results: Mapping[str, Any]) -> str:
    """What the test figures can be trusted for, and the backbone if it is not HGRU4REC."""
    backbone = results.get("backbone", {})
    path = backbone.get("class_path", OWN_BACKBONE)
    named = f" {FINAL} and {ENVIRONMENT} stand for {path}." * (path != OWN_BACKBONE)
    return (PRETRAINED if backbone.get("pretrained") else SPLIT_TEXTS[results["split"]]) + named


def base_of(method: str) -> str:
    """`hgru4rec` for `hgru4rec+agent`. A method with no plus sign is its own base."""
    return Method.parse(method).base


def gains_over_base(
    results: Mapping[str, Any], method: str, subset: str = "all"
) -> Mapping[str, Any]:
    """By metric, the lead of `method` over its base. A base has none."""
    return results["paired"].get(method, {}).get(base_of(method), {}).get(subset, {})


def agent_results(facts: Mapping[str, Any]) -> dict[str, Any]:
    """What a stored agent serves. One of format 1 had no constant to choose."""
    neutral, constant = facts["neutral"], facts.get("constant", False)
    return {
        "serves": "neutral" if neutral else "constant" if constant else "actor",
        "neutral": neutral,
        "constant": constant,
        "best_epoch": facts["best_epoch"],
    }


def seed_results(
    runs: Sequence[Run], ranks: Mapping[str, np.ndarray], targets: Targets, served: str
) -> dict[str, Any]:
    """What the results of one run and of several seeds share, for the methods in `ranks`."""
    log, facts = runs[0].log, by_seed([stored_facts(run) for run in runs])
    added = {name: facts[name][0]["added"] for name in ranks if "added" in facts[name][0]}
    results = results_of(ranks, targets, served, added)
    for name in ranks:
        results["test"][name]["all"] |= list_means(facts[name])
    openings = {name: x for name, x in seed_ranks(runs, OPENING).items() if name in ranks}
    add_subsets(results, openings, Targets.openings(log, log.sessions("test")))
    results["rewards"] = reward_results(runs, list(ranks), targets.users)
    results["backbone"] = runs[0].backbone()
    return results | {"split": "time" if log.is_forward else "last-session"}


def list_means(facts: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """The `LIST_METRICS` over a method's seeds. One is null unless they all have it."""
    found = {name: [one.get("lists", {}).get(name) for one in facts] for name in LIST_METRICS}
    return {name: None if None in x else float(np.mean(x)) for name, x in found.items()}


def results_of(
    ranks: Mapping[str, np.ndarray],
    targets: Targets,
    served: str,
    added: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`paired[a][b]` is a's lead over b: every method over its base, and `served` and those that
    users `added` over all."""
    results: dict[str, Any] = {"served": served, "verdict": None, "test": {}, "paired": {}}
    results["added"] = added or {}
    add_subsets(results, ranks, targets)
    if served != base_of(served):
        results["verdict"] = verdict(results["paired"][served][base_of(served)])
    return results


def add_subsets(results: dict[str, Any], ranks: Mapping[str, np.ndarray], targets: Targets) -> None:
    """Add the subsets of `targets` to the figures and the comparisons of each method in `ranks`."""
    for method, own in ranks.items():
        results["test"].setdefault(method, {}).update(summarise(own, targets))
        meets_all = method == results["served"] or method in results["added"]
        for other in ranks:
            if other != method and (meets_all or other == base_of(method)):
                lead = results["paired"].setdefault(method, {}).setdefault(other, {})
                lead.update(compare(own, ranks[other], targets))


def write_ranks(path: Path, ranks: Mapping[str, np.ndarray], targets: Targets, log: Log) -> None:
    shared = pl.DataFrame(
        {
            "user": pl.Series(log.user_ids, dtype=pl.String).gather(targets.users),
            "session": log.session_numbers[targets.sessions].astype(np.int32) + 1,
            "position": targets.positions.astype(np.int32),
            "item": pl.Series(log.item_ids, dtype=pl.String).gather(targets.items),
        }
    )
    frames = [
        shared.select(
            pl.lit(method).alias("method"),
            pl.all(),
            rank=_told(values, CUTOFF),
            deep_rank=_told(values, DEPTH),
        )
        for method, values in ranks.items()
    ]
    # Through memory, because polars would report a full disk as a malformed file.
    content = io.BytesIO()
    pl.concat(frames).write_parquet(content)
    write_bytes(path, content.getvalue())


def _told(ranks: np.ndarray, cutoff: int) -> pl.Series:
    return pl.Series(ranks.clip(max=cutoff + 1), dtype=pl.Int32).replace(cutoff + 1, None)


def verdict_text(results: Mapping[str, Any]) -> str:
    """Whether the agent helped, what is served and whether a baseline is ahead."""
    leads = filter(None, (_rival_text(results, metric) for metric in HEADLINE))
    if ahead := "; ".join(leads):
        rival = "Another method" if results.get("added") else "A baseline"
        ahead = f"{rival} is ahead of {results['served']}: {ahead}."
    agent = _agent_text(results)
    if reward := reward_text(results):
        agent = f"{reward} On accuracy, {agent[0].lower()}{agent[1:]}"
    return " ".join(filter(None, (agent, _serving_text(results), ahead)))


def _serving_text(results: Mapping[str, Any]) -> str | None:
    if (agent := results["agents"].get(AGENT)) is None:
        return None
    if seeds := results.get("seeds"):
        parts = (
            f"{text} in {count} of {len(seeds)} seeds"
            for kind, text in POLICIES.items()
            if (count := agent[f"{kind}_seeds"])
        )
        return f"The runs serve {' and '.join(parts)}."
    reason = {
        "actor": f"as it was after epoch {agent['best_epoch']}",
        "constant": "which the actor did not beat on valid",
        "neutral": f"which is {base_of(results['served'])} unchanged",
    }
    return f"The run serves {POLICIES[agent['serves']]}, {reason[agent['serves']]}."


def _rival_text(results: Mapping[str, Any], metric: str) -> str | None:
    """The best method ahead of the served one that is not one of its own models or agents."""
    served = results["served"]
    leads = {
        method: subsets["all"][metric]
        for method, subsets in results["paired"].get(served, {}).items()
        if method not in (ENVIRONMENT, FINAL)
        and Method.parse(method).policy not in results["agents"]
        and round(subsets["all"][metric]["gain"], 12) < 0
    }
    if not leads:
        return None
    clear = [method for method, lead in leads.items() if side(lead) == "below"]
    best = min(clear or leads, key=lambda method: leads[method]["gain"])
    theirs, ours = (results["test"][method]["all"][metric] for method in (best, served))
    doubt = "" if clear else ", which may be noise"
    return f"{best} on {_TITLES[metric]} ({theirs:.4f} against {ours:.4f}{doubt})"


def _agent_text(results: Mapping[str, Any]) -> str:
    served, base = results["served"], base_of(results["served"])
    if served == base:
        return "No agent has been trained in this run."
    if results["agents"][AGENT]["neutral"]:
        reward = results.get("rewards", {}).get(served, {}).get("name")
        on = "" if reward in (None, *ACCURACY) else f", by the reward {reward}"
        return f"The agent did not help: no checkpoint beat the neutral policy on valid{on}."
    gains = results["paired"][served][base]["all"]
    recall, mrr = (f"{gains[name]['relative'] or 0:+.1%}" for name in HEADLINE)
    change = f"Recall@5 {recall} and MRR@5 {mrr} against {base}"
    if gains[HEADLINE[0]]["low"] is None:
        return f"There are too few test users to say whether the agent helped: {change}."
    return {
        "helped": f"The agent helped: {change}, and both 95% intervals lie above zero.",
        "hurt": f"The agent hurt: {change}, and a 95% interval lies below zero.",
        "unclear": f"No clear gain from the agent: {change}, but a 95% interval includes zero.",
    }[results["verdict"]]


def gain_text(figures: Mapping[str, Any]) -> str:
    if figures["low"] is None:
        return f"{figures['gain']:+.4f}"
    return f"{figures['gain']:+.4f} [{figures['low']:+.4f}, {figures['high']:+.4f}]"


def results_table(results: Mapping[str, Any]) -> str:
    """The methods, and each one's paired gain over its base, as plain text."""
    width = max(map(len, results["test"]))
    lines = [
        f"{'method':<{width}}  Recall@5   MRR@5  {'Recall@5 gain [95%]':<26}  MRR@5 gain [95%]"
    ]
    for method, subsets in results["test"].items():
        recall, mrr = (subsets["all"][name] for name in HEADLINE)
        gains = gains_over_base(results, method)
        cells = [f"{gain_text(gains[name]):<26}" for name in HEADLINE] if gains else []
        lines.append("  ".join([f"{method:<{width}}  {recall:8.4f}  {mrr:6.4f}", *cells]).rstrip())
    subsets = results["test"][results["served"]]
    note = (
        f"{subsets['all']['targets']:,} test targets. A gain is over the model before the plus "
        "sign, paired by user."
    )
    return "\n".join([*lines, note, split_text(results), "", verdict_text(results)])

"""The contents of `results.json`, and the verdict and the table that people read of it."""

import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from hgru_gym._support.imports import OWN_BACKBONE
from hgru_gym.envs.rewards import ACCURACY
from hgru_gym.evaluation.exposure import LIST_METRICS
from hgru_gym.evaluation.rewards import gain_over_best_baseline, reward_results
from hgru_gym.evaluation.statistics import HEADLINE, Gain, compare, side, summarise, verdict
from hgru_gym.evaluation.stored import list_metric, seed_metadata, seed_ranks
from hgru_gym.evaluation.targets import OPENING, Targets
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL, Method

Results = Mapping[str, Any]  # what `results.json` or `study.json` holds
_SPLIT_TEXTS = {
    "time": "Split by time: every test session starts after all training has ended, as it would "
    "in service. Those of new users and new items are scored too.",
    "last-session": "Split by each user's last session: test sessions overlap training in time, "
    "and the filters saw them, so these figures flatter. --data.split time judges on the future.",
}
PRETRAINED = (
    "The model was brought already trained, and may have seen the valid and test sessions: its "
    "figures, and its agents', are held out only if whoever trained it kept those out."
)
# What a run may serve: its key in the results, and its name in a sentence.
POLICIES = {
    "actor": "the actor",
    "constant": "the best constant action",
    "neutral": "the neutral policy",
}
_INTERVALS = {
    "helped": "a gain whose 95% interval lies above zero",
    "hurt": "a loss whose 95% interval lies below zero",
    "unclear": "and the 95% interval includes zero",
}


def base_of(method: str) -> str:
    """Return the model that a method acts on, such as `hgru4rec` for `hgru4rec+agent`."""
    return Method.parse(method).base


def display_name(method: str, backbone: Mapping[str, Any]) -> str:
    """Return a method's name for people, with a custom backbone's class in place of `hgru4rec`."""
    path = backbone.get("class_path", OWN_BACKBONE)
    if path == OWN_BACKBONE or base_of(method) != FINAL:
        return method
    return re.split("[.:]", path)[-1] + method.removeprefix(FINAL)


def metric_title(metric: str) -> str:
    """Return a metric's name for people, such as `NDCG@10` for `ndcg@10`."""
    return metric.replace("_", " ").capitalize().replace("Mrr", "MRR").replace("Ndcg", "NDCG")


def gains_over_base(results: Results, method: str, subset: str = "all") -> dict[str, Gain]:
    """Return each metric's gain of `method` over its base model. A base model has none."""
    return results["paired"].get(method, {}).get(base_of(method), {}).get(subset, {})


def agent_results(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return which policy a stored agent serves, and from which epoch."""
    neutral = metadata["neutral"]
    constant = metadata.get("constant", False)
    return {
        "serves": "neutral" if neutral else "constant" if constant else "actor",
        "neutral": neutral,
        "constant": constant,
        "best_epoch": metadata["best_epoch"],
    }


def seed_results(
    runs: Sequence[Run], ranks: Mapping[str, np.ndarray], targets: Targets, served: str
) -> dict[str, Any]:
    """Return what `results.json` and `study.json` share, for the methods in `ranks`."""
    log = runs[0].log
    metadata = seed_metadata(runs)
    added = {name: metadata[name][0]["added"] for name in ranks if "added" in metadata[name][0]}
    results = results_of(ranks, targets, served, added)
    for name in ranks:
        for metric in LIST_METRICS:
            values = list_metric(metadata[name], metric)
            results["test"][name]["all"][metric] = float(np.mean(values)) if values else None
    openings = {name: x for name, x in seed_ranks(runs, OPENING).items() if name in ranks}
    _add_subsets(results, openings, Targets.openings(log, runs[0].test_sessions))
    return results | {
        "best_baseline": gain_over_best_baseline(runs, ranks, served),
        "rewards": reward_results(runs, list(ranks), targets.users),
        "backbone": runs[0].backbone(),
        "split": "time" if log.is_forward else "last-session",
        "all_test_targets": len(log.targets(log.sessions("test"))),
    }


def results_of(
    ranks: Mapping[str, np.ndarray],
    targets: Targets,
    served: str,
    added: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return each method's metrics under `test`, and under `paired[a][b]` the gain of a over b.

    Each method is paired with its base model. `served`, and those that users `added`, are paired
    with every method.
    """
    results: dict[str, Any] = {"served": served, "test": {}, "paired": {}, "added": added or {}}
    _add_subsets(results, ranks, targets)
    gains = gains_over_base(results, served)
    return results | {"verdict": verdict({"all": gains}) if gains else None}


def _add_subsets(results: Results, ranks: Mapping[str, np.ndarray], targets: Targets) -> None:
    for method, own in ranks.items():
        results["test"].setdefault(method, {}).update(summarise(own, targets))
        meets_all = method == results["served"] or method in results["added"]
        for other in ranks:
            if other != method and (meets_all or other == base_of(method)):
                gains = results["paired"].setdefault(method, {}).setdefault(other, {})
                gains.update(compare(own, ranks[other], targets))


def split_text(results: Results) -> str:
    """Return what the test figures can be trusted for, and the class of a custom backbone."""
    backbone = results.get("backbone", {})
    text = PRETRAINED if backbone.get("pretrained") else _SPLIT_TEXTS[results["split"]]
    total = results.get("all_test_targets", 0)  # earlier releases scored them all
    if results["test"][results["served"]]["all"]["targets"] < total:
        text += (
            f" Of the {total:,} test targets, only those of an evenly spaced sample of users were "
            "scored; --data.max_test_targets null scores them all."
        )
    if (name := display_name(FINAL, backbone)) != FINAL:
        text += f" {name} and {ENVIRONMENT} are models of the class {backbone['class_path']}."
    return text


def verdict_text(results: Results) -> str:
    """Return the verdict in sentences, which start with the gain over the best baseline."""
    return " ".join(verdict_sentences(results))


def verdict_sentences(results: Results) -> list[str]:
    """Return the gain over the best baseline and over the model, what is served, and any rival."""
    served = _name(results, results["served"])
    sentences = [baseline_text(results.get("best_baseline"), served)]
    if AGENT in results["agents"]:
        sentences += [_agent_text(results), _serving_text(results)]
    else:
        sentences.append("No agent has been trained in this run.")
    if rivals := "; ".join(filter(None, (_rival_text(results, name) for name in HEADLINE))):
        sentences.append(f"On accuracy, another method is ahead of {served}: {rivals}.")
    return list(filter(None, sentences))


def baseline_text(gain: Gain | None, served: str) -> str:
    """Return a sentence on the result of `gain_over_best_baseline`, or "" if there is none."""
    if not gain:
        return ""
    claim = {"helped": "beats", "hurt": "loses to", "unclear": "shows no clear gain over"}
    negation = "" if gain["trained_for"] else "not "
    return (
        f"{served} {claim[gain['verdict']]} the best baseline, {gain['name']}, on "
        f"{gain['reward']}, a reward that it was {negation}trained for: "
        f"{_change(gain, 'reference')}."
    )


def _change(gain: Gain, reference: str) -> str:
    relative = "" if gain["relative"] is None else f" ({gain['relative']:+.1%})"
    interval = "with too few users to judge" if gain["low"] is None else _INTERVALS[gain["verdict"]]
    return f"{gain['mean']:.4g} a target against {gain[reference]:.4g}{relative}, {interval}"


def _agent_text(results: Results) -> str:
    served = results["served"]
    model = _name(results, base_of(served))
    reward = results.get("rewards", {}).get(served)
    if results["agents"][AGENT]["neutral"]:
        return "The agent did not help: no checkpoint beat the neutral policy on valid."
    gains = gains_over_base(results, served)
    changes = (f"{metric_title(name)} {gains[name]['relative'] or 0:+.1%}" for name in HEADLINE)
    outcome = {
        "helped": "and both 95% intervals lie above zero",
        "hurt": "and a 95% interval lies below zero",
        "unclear": "which is no clear gain",
    }[results["verdict"]]
    text = f"Against {model} alone, the agent has {' and '.join(changes)}, {outcome}."
    if reward is None or reward["name"] in ACCURACY:
        return text
    earns = f"earns {_change(reward, 'neutral')}" if "mean" in reward else "has not been scored"
    return f"{text} It was trained for the reward {reward['name']}, on which it {earns}."


def _serving_text(results: Results) -> str:
    agent = results["agents"][AGENT]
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
        "neutral": f"which is {_name(results, base_of(results['served']))} unchanged",
    }
    return f"The run serves {POLICIES[agent['serves']]}, {reason[agent['serves']]}."


def _rival_text(results: Results, metric: str) -> str:
    """Name the best method that is ahead of the served one, but for its own models and agents."""
    served = results["served"]
    rivals = [
        (side(gain := subsets["all"][metric]) != "below", gain["gain"], method)
        for method, subsets in results["paired"].get(served, {}).items()
        if method not in (ENVIRONMENT, FINAL)
        and Method.parse(method).policy not in results["agents"]
        and round(subsets["all"][metric]["gain"], 12) < 0
    ]
    if not rivals:
        return ""
    is_doubtful, _, best = min(rivals, key=itemgetter(0, 1))
    theirs, ours = (results["test"][method]["all"][metric] for method in (best, served))
    figures = f"{theirs:.4f} against {ours:.4f}" + ", which may be noise" * is_doubtful
    return f"{_name(results, best)} on {metric_title(metric)} ({figures})"


def _name(results: Results, method: str) -> str:
    return display_name(method, results.get("backbone", {}))


def gain_text(gain: Gain) -> str:
    """Return a gain as text, with its interval if it has one."""
    interval = "" if gain["low"] is None else " [{low:+.4f}, {high:+.4f}]"
    return ("{gain:+.4f}" + interval).format_map(gain)


def results_table(results: Results) -> str:
    """Return the table of methods and the verdict, for the terminal."""
    served = results["served"]
    width = max(len(_name(results, method)) for method in results["test"])
    lines = [
        f"{'method':<{width}}  Recall@5   MRR@5  {'Recall@5 gain [95%]':<26}  MRR@5 gain [95%]"
    ]
    for method, subsets in results["test"].items():
        recall, mrr = (subsets["all"][name] for name in HEADLINE)
        gains = results["paired"].get(served, {}).get(method)
        cells = [f"{gain_text(gains['all'][name]):<26}" for name in HEADLINE if gains]
        line = f"{_name(results, method):<{width}}  {recall:8.4f}  {mrr:6.4f}"
        lines.append("  ".join([line, *cells]).rstrip())
    note = (
        f"{results['test'][served]['all']['targets']:,} test targets. A gain is that of "
        f"{_name(results, served)} over the row's method, paired by user."
    )
    return "\n".join([*lines, note, split_text(results), "", verdict_text(results)])

"""The verdict leads with the gain over the best baseline, and calls a model by its own name."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import hgru_gym
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.results import results_table
from hgru_gym.evaluation.scoring import Scorer
from hgru_gym.evaluation.stored import stored_ranks
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from lightning_modules.baseline_search import CHEAP, fitter, score_baselines
from lightning_modules.cli import main
from lightning_modules.pipeline import run_pipeline
from tests.support import BOOST, QUIET, tiny_log

SERVED = "hgru4rec+agent"


@pytest.fixture
def run(boost_run, tmp_path):
    return Run(shutil.copytree(boost_run.path, tmp_path / "run"))


def page_text(run):
    return re.sub("<[^>]*>", "", (run.path / "report.html").read_text(encoding="utf-8"))


def retrained(run, env):
    for path in (run.file("agents/agent"), run.path / "config.json"):
        path.unlink()
    agent = replace(BOOST.agent, env=env, epochs=2, steps=1024)
    return run_pipeline(run.path, run.path, replace(BOOST, agent=agent), fitter=QUIET)


def test_the_best_baseline_is_the_one_that_earns_most_of_the_reward(boost_run):
    results = boost_run.read_json("results.json")
    best = results["best_baseline"]
    name = max(CHEAP, key=lambda name: results["test"][name]["all"]["ndcg@20"])
    assert (best["name"], best["reward"], best["trained_for"]) == (name, "ndcg@20", True)
    expected = results["paired"][SERVED][name]["all"]["ndcg@20"]
    for key in ("gain", "low", "high", "relative"):
        assert best[key] == pytest.approx(expected[key], abs=1e-6)


@pytest.mark.parametrize(
    ("rank", "words"), [(1, "loses to"), (None, "shows no clear gain over"), (101, "beats")]
)
def test_every_verdict_opens_with_the_best_baseline(run, capsys, rank, words):
    """Whatever the agent gains over its model, a baseline may be as good or better."""
    served = stored_ranks(run)[SERVED]
    for name in CHEAP:
        ranks = np.full_like(served, 101)
        if name == "markov":
            ranks[:] = served if rank is None else rank
        run.save(f"ranks/{name}", {"ranks": ranks}, run.metadata(f"ranks/{name}"))
    results = write_outputs(run)
    opening = f"{SERVED} {words} the best baseline, markov, on ndcg@20"
    assert results["verdict"] == "helped" and results["verdict_text"].startswith(opening)
    assert main(["compare", str(run.path)]) == 0
    for text in (results_table(results), page_text(run)):
        assert text.index(opening) < text.index("Against hgru4rec alone")
    assert opening in capsys.readouterr().out.splitlines()[0]
    assert set(hgru_gym.compare(run)["against"]) == {"markov"}


def test_a_built_in_reward_is_computed_from_the_baselines_ranks(run):
    best = retrained(run, EnvSettings(reward="novelty", cutoff=3))["best_baseline"]
    log = run.log
    counts = log.support(log.sessions("environment"))
    novelty = 1 - np.log1p(counts) / np.log1p(counts.sum())
    worth = novelty[log.items[log.targets(log.sessions("test"))]]
    earned = {name: np.mean((ranks <= 3) * worth) for name, ranks in stored_ranks(run).items()}
    assert (best["name"], best["reward"]) == (max(CHEAP, key=earned.get), "novelty@3")
    assert best["gain"] == pytest.approx(earned[SERVED] - earned[best["name"]], abs=1e-6)


def test_a_users_reward_is_scored_on_the_baselines_slates(run):
    def popular(outcome):
        return (outcome.slate < 20).sum(1)

    env, log = EnvSettings(reward=popular), run.log
    retrained(run, env)
    scorer = Scorer(run, torch.device("cpu"), print)
    score_baselines(scorer, CHEAP, 0, env)
    results = write_outputs(run)
    best = results["best_baseline"]
    baseline = fitter("popularity", log, log.sessions("train"))(results["chosen"]["popularity"])
    slates = np.argsort(-baseline.scores(log.targets(log.sessions("test"))).toarray())[:, :5]
    assert best["name"] == "popularity" and best["reward"].endswith(".popular")
    assert best["reference"] == pytest.approx((slates < 20).sum(1).mean())
    assert best["mean"] == pytest.approx(results["rewards"][SERVED]["mean"])
    # Without the function, a new baseline cannot be scored on it, and the verdict says so.
    score_baselines(scorer, ["markov-mixture"], 0)
    assert "on ndcg@20, a reward that it was not trained for" in write_outputs(run)["verdict_text"]


@pytest.mark.parametrize("seed", range(2))
def test_no_gain_over_the_baselines_is_claimed_on_independent_random_items(tmp_path, seed):
    """The items differ in popularity, which is all that there is to learn."""
    events = tiny_log()
    probs = 1 / np.arange(1, 61)
    items = np.random.default_rng(seed).choice(60, len(events), p=probs / probs.sum())
    results = run_pipeline(events.with_columns(item=items), tmp_path, BOOST, fitter=QUIET)
    assert results["best_baseline"]["low"] <= 0 and " beats " not in results["verdict_text"]


def test_a_custom_backbone_is_shown_by_the_name_of_its_class(run, monkeypatch, capsys):
    backbone = {"class_path": "shop.models.MyNet", "pretrained": False}
    monkeypatch.setattr(Run, "backbone", lambda self: backbone)
    results = write_outputs(run)
    texts = [results_table(results), (run.path / "report.html").read_text(encoding="utf-8")]
    for kind in ("markdown", "csv", "latex"):
        assert main(["compare", str(run.path), "--format", kind, "--against", "hgru4rec"]) == 0
        texts.append(capsys.readouterr().out)
    for text in texts:
        assert "MyNet+agent" in text and "hgru4rec" not in text
    assert results["served"] == SERVED and SERVED in results["test"]
    by_key, by_name = (hgru_gym.compare(run, methods=name) for name in (SERVED, "MyNet+agent"))
    assert by_key.equals(by_name) and "MyNet+agent" in by_key["method"]

"""Results by subset, the openings among them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from hgru_gym.baselines.registry import CONTENT_METHODS
from hgru_gym.evaluation.scoring import Scorer
from hgru_gym.evaluation.stored import stored_ranks
from hgru_gym.evaluation.targets import MAX_TYPES, OPENING, Targets
from hgru_gym.models.trace import Trace
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from lightning_modules.baseline_search import CHEAP, score_baselines
from tests import references
from tests.baselines.small_logs import forward_log

FORMAT_1 = Path(__file__).parents[1] / "stored/format_1"


@pytest.mark.parametrize("seed", range(3))
def test_subsets_match_a_plain_loop(seed):
    log = forward_log(seed)
    test, train = log.sessions("test"), log.sessions("train")
    trained = set(log.items[log.events(train)])
    expected = {"repeat": [], "cold_items": [], "cold_users": []}
    for session in test:
        past = [item for one in range(*log.past(session)) for item in log.session_items(one)]
        items = log.session_items(session).tolist()
        for place, item in enumerate(items[1:], 1):
            expected["repeat"].append(item in past + items[:place])
            expected["cold_items"].append(item not in trained)
            expected["cold_users"].append(
                log.session_users[session] not in log.session_users[train]
            )
    subsets = Targets.of(log, test).subsets
    for name, flags in expected.items():
        assert 0 < sum(flags) < len(flags)
        assert subsets[name].tolist() == flags


@pytest.mark.parametrize(("types", "shown"), [(1, 0), (3, 3), (MAX_TYPES + 1, 0)])
def test_each_of_a_few_types_is_a_subset(types, shown):
    log = forward_log(0)
    codes = (np.arange(len(log.items)) % types).astype(np.int8)
    names = [f"t{code}" for code in range(types)]
    log = replace(log, type_names=names, event_types=codes * 0, event_outcomes=codes)
    subsets, events = (
        Targets.of(log, log.sessions("test")).subsets,
        log.targets(log.sessions("test")),
    )
    found = {name: mask.tolist() for name, mask in subsets.items() if name.startswith("type:")}
    assert found == {f"type:t{code}": (events % types == code).tolist() for code in range(shown)}


def test_openings_are_reported_apart(forward_run):
    log, results = forward_run.log, forward_run.read_json("results.json")
    test = log.sessions("test")
    ranks = references.opening_ranks(
        Trace(forward_run.load_model("hgru4rec", "cpu"), log), test
    ).numpy()
    assert results["test"]["hgru4rec"][OPENING]["recall@20"] == pytest.approx(np.mean(ranks <= 20))
    assert {one[OPENING]["targets"] for one in results["test"].values()} == {len(test)}
    served = results["served"]
    lead = results["test"][served][OPENING]["mrr@20"] - results["test"]["recent"][OPENING]["mrr@20"]
    assert results["paired"][served]["recent"][OPENING]["mrr@20"]["gain"] == pytest.approx(lead)
    assert pl.read_parquet(forward_run.path / "ranks.parquet")["position"].min() == 2


def test_a_run_of_format_1_gets_its_openings_and_deep_figures_and_keeps_its_ranks(tmp_path):
    run, said = Run(shutil.copytree(FORMAT_1, tmp_path / "run")), []
    before = stored_ranks(run)
    shallow = write_outputs(run)
    assert OPENING not in shallow["test"]["recent"]
    for figures in (subsets["all"] for subsets in shallow["test"].values()):
        assert figures["ndcg@20"] > 0
        assert figures["recall@50"] is figures["mrr@100"] is figures["coverage@5"] is None
    assert "recall@50" not in shallow["paired"]["hgru4rec+agent"]["recent"]["all"]
    assert pl.read_parquet(run.path / "ranks.parquet")["deep_rank"].max() == 20
    scorer = Scorer(run, torch.device("cpu"), said.append)
    scorer.networks()
    for method, ranks in stored_ranks(run).items():
        assert ranks.clip(max=21).tolist() == before[method].clip(max=21).tolist()
    score_baselines(scorer, ["trending"], seed=0)
    assert stored_ranks(run, OPENING).keys() == before.keys()
    (line,) = (line for line in said if "trending" in line)
    assert "hgru run LOG" in line
    for subsets in write_outputs(run)["test"].values():
        assert OPENING in subsets and subsets["all"]["recall@100"] >= subsets["all"]["recall@20"]


def test_an_earlier_releases_baselines_open_as_stored_and_are_scored_again_once(tmp_path):
    run, said = Run(shutil.copytree(FORMAT_1.with_name("format_2"), tmp_path / "run")), []
    stored = run.read_json("results.json")["test"]
    for name, subsets in write_outputs(run)["test"].items():
        assert subsets["all"]["mrr@20"] == pytest.approx(stored[name]["all"]["mrr@20"])
    for _ in range(2):
        score_baselines(Scorer(run, torch.device("cpu"), said.append), [], seed=0)
    assert said[0] == "Tuning the baselines on valid"
    assert sorted(said[1:]) == sorted(f"Scoring {name}" for name in (*CHEAP, *CONTENT_METHODS))
    assert write_outputs(run)["test"]["rules"]["all"]["mrr@20"] > stored["rules"]["all"]["mrr@20"]

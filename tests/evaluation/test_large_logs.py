"""On a large log, a run scores a sample of the test users."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

import hgru_gym
from hgru_gym.evaluation.results import split_text
from hgru_gym.runs import Run
from lightning_modules.cli import main


@pytest.fixture(scope="module")
def sampled(boost_run, tmp_path_factory):
    path = shutil.copytree(boost_run.path, tmp_path_factory.mktemp("sampled") / "run")
    shutil.rmtree(path / "ranks")
    manifest = boost_run.read_json("run.json")
    manifest["data"]["max_test_targets"] = 400
    (path / "run.json").write_text(json.dumps(manifest))
    assert main(["evaluate", str(path), "--device", "cpu"]) == 0
    return Run(path)


def test_whole_users_are_sampled_and_keep_their_ranks(sampled, boost_run):
    some, whole = (pl.read_parquet(run.path / "ranks.parquet") for run in (sampled, boost_run))
    assert some.equals(whole.filter(pl.col("user").is_in(some["user"].implode())))
    results, full = (run.read_json("results.json") for run in (sampled, boost_run))
    assert 300 < results["test"]["hgru4rec"]["all"]["targets"] < 500 < results["all_test_targets"]
    assert "sample of users" in split_text(results)
    assert "sample of users" not in split_text(full)


def test_methods_of_your_own_are_scored_on_the_same_sample(sampled):
    def neutral(observations):
        return np.zeros((len(observations), 16))

    hgru_gym.evaluate_policy(neutral, "HGRU4REC-v0", run=sampled.path, name="zero")
    hgru_gym.evaluate_ranker(lambda queries, k: [["item-1"]] * len(queries), sampled, "one")
    frame = hgru_gym.compare(sampled, against="environment")
    assert frame["targets"].n_unique() == 1
    assert frame.filter(method="zero")["gain"].to_list() == [0, 0]


def test_a_run_from_before_the_setting_is_scored_whole(sampled):
    older = Run(sampled)
    del older.manifest["data"]["max_test_targets"]
    assert np.array_equal(older.test_sessions, older.log.sessions("test"))

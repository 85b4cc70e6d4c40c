from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
import torch

from hgru_gym import InputError, Recommender
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.settings import default_settings
from hgru_gym.recommender import Query, UnknownItemsWarning, UnknownUsersWarning
from hgru_gym.runs import Run
from lightning_modules.cli import main
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.pipeline import run_pipeline
from tests.recommender.test_boost_serving import query_before
from tests.support import QUIET, TINY, tiny_log

SESSION = ["item-0", "item-1", "item-2"]


def assert_gives_stored_ranks(run, method, **options):
    log, recommender = run.log, Recommender.load(run.path, "cpu")
    table = pl.read_parquet(run.path / "ranks.parquet").filter(method=method)
    queries = [query_before(log, event) for event in log.targets(log.sessions("test"))]
    answers = recommender.recommend_batch(queries, 20, **options)
    tops = [[item for item, _ in answer] for answer in answers]
    ranks = [
        top.index(item) + 1 if item in top else None
        for top, item in zip(tops, table["item"], strict=True)
    ]
    assert ranks == table["rank"].to_list()
    for query, top in list(zip(queries, tops, strict=True))[::25]:
        alone = recommender.recommend(query.user, query.items, 20, at=query.at, **options)
        assert [item for item, _ in alone] == top


def test_it_gives_the_evaluators_ranks(tiny_run):
    assert not tiny_run.metadata("agents/agent")["neutral"]
    assert_gives_stored_ranks(tiny_run, "hgru4rec+agent")
    assert_gives_stored_ranks(tiny_run, "hgru4rec", agent=False)


@pytest.mark.parametrize("strategy", ["noise", "gate"])
def test_it_serves_a_thesis_agent_with_the_evaluators_ranks(run_copy, strategy):
    settings = replace(TINY.agent, env=default_settings(strategy))
    actor = DDPGModule(str(run_copy.path), settings).networks.actor
    torch.nn.init.normal_(actor.output.weight, std=0.5)
    torch.nn.init.zeros_(actor.output.bias)
    StoredAgent(settings, actor, actor).save(run_copy, "agent", {"best_epoch": 1, "history": []})
    assert main(["evaluate", str(run_copy.path), "--device", "cpu"]) == 0
    results = run_copy.read_json("results.json")
    assert results["served"] == "environment+agent"
    assert "hgru4rec+agent" not in results["test"]
    assert results["test"]["environment+agent"] != results["test"]["environment"]
    assert_gives_stored_ranks(run_copy, "environment+agent")


def test_the_env_gives_the_evaluators_ranks(tiny_run):
    agent = StoredAgent.load(tiny_run, "agent", "cpu")
    table = pl.read_parquet(tiny_run.path / "ranks.parquet").filter(method="hgru4rec+agent")
    stored = {
        (user, position): rank or 21
        for user, position, rank in table["user", "position", "rank"].iter_rows()
    }
    env = gym.make("HGRU4REC-Memory-v0", run=str(tiny_run.path), split="test", model="hgru4rec")
    for seed in range(10):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            features = observation[env.unwrapped.observation_slices["features"]]
            observation, _, ended, _, info = env.step(agent(torch.from_numpy(features)).numpy())
            assert info["ranks"][0] == stored[info["user"], info["position"]]


def test_odd_ids_come_back_as_written_under_the_time_split(tmp_path):
    odd = ["007", "7", str(2**53 + 1), str(2**53), "7.0"]
    renamed = {
        column: pl.col(column).replace([f"{column}-{i}" for i in range(5)], odd)
        for column in ("user", "item")
    }
    tiny_log().with_columns(**renamed).write_csv(tmp_path / "log.csv")
    settings = replace(TINY, data=replace(TINY.data, split="time", test_share=0.2))
    run_pipeline(tmp_path / "log.csv", tmp_path / "run", settings, fitter=QUIET)
    recommender = Recommender.load(tmp_path / "run")
    answers = [recommender.recommend(user, ["007"], k=1000) for user in odd]
    assert set(odd) <= {item for item, _ in answers[0]}
    assert len(set(map(tuple, answers))) == len(odd)
    assert_gives_stored_ranks(Run(tmp_path / "run"), "hgru4rec+agent")


@pytest.mark.filterwarnings("ignore::hgru_gym.recommender.UnknownUsersWarning")
def test_new_users_empty_sessions_and_later_sessions(tiny_run):
    recommender = Recommender.load(tiny_run.path)
    recommend = recommender.recommend
    scores = [score for _, score in recommend("user-3", k=7)]
    assert scores == sorted(scores, reverse=True)
    assert len(scores) == 7
    assert (
        recommend("stranger", SESSION) == recommend(None, SESSION) != recommend("user-3", SESSION)
    )
    assert recommend() != recommend("user-3")
    for user in ("stranger", "user-3"):
        before, with_history = (
            recommend(user, SESSION),
            recommend(user, SESSION, history=[["item-9", "item-8"]]),
        )
        assert before == recommend(user, SESSION) != with_history
        recommender.add_sessions(user, [["item-9", "item-8"]])
        assert recommend(user, SESSION) == with_history


def test_seen_items_can_be_left_out(tiny_run):
    recommend = Recommender.load(tiny_run.path).recommend
    everything = [item for item, _ in recommend("user-3", SESSION, k=999)]
    unseen = [item for item, _ in recommend("user-3", SESSION, k=999, exclude_seen=True)]
    assert len(everything) == tiny_run.log.n_items
    assert unseen == [item for item in everything if item not in SESSION]


def test_unknown_items_are_skipped_and_reported(tiny_run):
    recommend = Recommender.load(tiny_run.path).recommend
    with pytest.warns(UnknownItemsWarning) as caught:
        assert recommend("user-3", ["?", *SESSION, "!"]) == recommend("user-3", SESSION)
    assert caught[0].message.items == ["?", "!"]


@pytest.mark.parametrize("call", [{"items": "item-1"}, {"history": SESSION}, {"k": 0}])
def test_bad_calls_are_refused(tiny_run, call):
    with pytest.raises(InputError):
        Recommender.load(tiny_run.path).recommend("user-3", **call)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spell", [int, float, np.float32, np.int64, torch.tensor, "{} ".format, "{}.0".format]
)
def test_an_id_is_matched_as_the_reader_would_spell_it(tiny_run, spell):
    loaded = Recommender.load(tiny_run.path)
    ids = {
        name: [one.partition("-")[2] for one in getattr(loaded.log, name)]
        for name in ("user_ids", "item_ids")
    }
    recommend = Recommender(replace(loaded.log, **ids), loaded.model, loaded.agent).recommend
    assert recommend(spell(3), [spell(1)]) == recommend("3", ["1"]) != recommend(None, ["1"])
    with pytest.raises(InputError, match="too large"):
        recommend(2.0**53)


def test_an_unknown_user_is_reported(tiny_run):
    with pytest.warns(UnknownUsersWarning) as caught:
        Recommender.load(tiny_run.path).recommend_batch([Query("who"), Query("user-3"), Query()])
    assert caught[0].message.users == ["who"]


def test_threads_that_evict_each_others_users_get_one_threads_answers(tiny_run, monkeypatch):
    monkeypatch.setattr("hgru_gym.recommender.states._CACHED_USERS", 2)
    shared = Recommender.load(tiny_run.path)
    users = [f"user-{number}" for number in range(12)]
    expected = [shared.recommend(user, SESSION) for user in users]
    batches = [[-1, 0, 1, 2], [-2, 3, 4, 5]]
    with ThreadPoolExecutor(2) as threads:
        queries = ([Query(users[row], SESSION) for row in rows] for rows in batches)
        answers = list(threads.map(shared.recommend_batch, queries))
    for rows, batch in zip(batches, answers, strict=True):
        for row, answer in zip(rows, batch, strict=True):
            assert dict(answer) == pytest.approx(dict(expected[row]), abs=1e-4)

import shutil
from datetime import timedelta

import numpy as np
import pytest

from hgru_gym import Recommender
from hgru_gym.agents.networks import make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.settings import default_settings
from hgru_gym.models.trace import Trace
from hgru_gym.recommender.queries import as_datetime
from hgru_gym.recommender.states import final_user_states, load_states
from hgru_gym.runs import Run
from tests import references
from tests.baselines.small_logs import forward_log
from tests.support import random_model


def test_a_stored_state_follows_all_of_a_users_sessions_though_they_overlap():
    log = forward_log(0)
    model, users = random_model(log), np.arange(1, log.n_users, 2)
    assert (log.past_counts < log.session_numbers).any()
    for user, state in zip(users, final_user_states(model, log, users), strict=True):
        own = np.arange(*log.user_offsets[user : user + 2])
        sessions, pasts = [*map(log.session_items, own), [0]], [*log.past_counts[own], len(own)]
        expected = references.trace(model.network, sessions, pasts)[-1][1]
        np.testing.assert_allclose(state, expected, atol=1e-5)


def test_stored_states_spare_the_replay_and_change_no_answer(boost_run, monkeypatch):
    quick, log = Recommender.load(boost_run.path, "cpu"), boost_run.log
    plain, ran, run = Recommender(log, quick.model, quick.agent), [], Trace.states_of
    user = log.user_ids[np.diff(log.user_offsets).argmax()]
    middle, end = (as_datetime(time) for time in (np.median(log.times), log.times.max()))

    def assert_same(**options):
        ours, theirs = (dict(one.recommend(user, ["item-1"], **options)) for one in (quick, plain))
        assert ours == pytest.approx(theirs, abs=0.02) and list(ours) == list(theirs)

    with monkeypatch.context() as patch:
        patch.setattr(
            Trace, "states_of", lambda self, some, *rest: ran.extend(some) or run(self, some, *rest)
        )
        quick.recommend(user, ["item-1"])
    assert len(ran) == 1
    for options in ({}, {"at": middle}, {"history": [["item-2"], ["item-3"]]}, {"agent": False}):
        assert_same(**options)
    for hours in (1, 5):
        for recommender in (quick, plain):
            recommender.observe(user, "item-4", end + timedelta(hours=hours))
        assert_same()


def test_states_of_other_weights_or_of_no_use_are_not_read(boost_run, tiny_run, tmp_path):
    run = Run(shutil.copytree(boost_run.path, tmp_path / "run"))
    assert len(load_states(run, "hgru4rec")) == (np.diff(run.log.user_offsets) >= 3).sum() > 0
    run.save("models/hgru4rec", *run.load("models/environment"))
    assert not load_states(run, "hgru4rec")
    assert not tiny_run.names("states")  # `memory` reads every earlier state


def test_an_agent_that_reads_past_states_ignores_those_stored_for_another(boost_run, tmp_path):
    run = Run(shutil.copytree(boost_run.path, tmp_path / "run"))
    settings = AgentSettings(default_settings("memory"))
    actor = make_actor(settings, run.hidden_size)
    actor.offset.data += 0.3
    StoredAgent(settings, actor, actor).save(run, "agent", {})
    loaded, user = (
        Recommender.load(run.path),
        run.log.user_ids[np.diff(run.log.user_offsets).argmax()],
    )
    plain = Recommender(run.log, loaded.model, loaded.agent)
    assert loaded.recommend(user, ["item-1"]) == plain.recommend(user, ["item-1"])

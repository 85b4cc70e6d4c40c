"""A strategy and a backbone from outside the library go through the same code as ours."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

from hgru_gym import InputError, Recommender
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.envs.replay.rollout import rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import STRATEGIES, Strategy
from hgru_gym.model.backbone import Backbone
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run
from lightning_modules.pipeline import run_pipeline
from tests.recommender.test_recommender import assert_gives_stored_ranks
from tests.support import QUIET, TINY, log_of, random_users, tiny_log


class Echo(Strategy):
    """Pushes the state towards what most often followed the last item."""

    actions = {"echo": "the last item's usual successor"}
    features = {"evidence": (0.0, 10.0)}

    def precompute(self, trace, sessions, skipped):
        log, rules = trace.log, trace.model.rules
        last = np.concatenate(
            [log.session_items(s)[n:] for s, n in zip(sessions, skipped, strict=True)]
        )
        counts, best = rules.after_counts[last].max(1, keepdim=True)
        pushes = trace.model.directions[rules.after_items[last].gather(1, best)[:, 0]]
        return super().precompute(trace, sessions, skipped) | {
            "features": counts.log1p(),
            "push": pushes,
        }

    def apply(self, replay, cursor, action):
        return cursor.state + action * replay.table("push", cursor)


def test_a_toy_strategy_trains_scores_and_serves(tmp_path, monkeypatch):
    monkeypatch.setitem(STRATEGIES, "echo", Echo())
    settings = replace(TINY, agent=replace(TINY.agent, env=EnvSettings("echo")))
    results = run_pipeline(tiny_log(), tmp_path, settings, methods=["constant"], fitter=QUIET)
    assert results["paired"]["hgru4rec+agent"]["hgru4rec"]["all"]["mrr@5"]["gain"] > 0.01
    assert "usual successor" in (tmp_path / "report.html").read_text()
    assert_gives_stored_ranks(Run(tmp_path), "hgru4rec+agent")
    env = gym.make("HGRU4REC-v0", run=tmp_path, strategy="echo", observation="features")
    assert env.reset(seed=0)[0].shape == env.action_space.shape == (1,)


class LastItem(Backbone):
    """The state is the last item's embedding."""

    hidden_size, state_bound = 4, 5.0

    def __init__(self):
        super().__init__()
        self.output_embeddings = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
        self.output_bias = -self.output_embeddings.square().sum(1) / 2

    def encode(self, log, sessions):
        items = log.items[log.events(sessions)]
        return torch.zeros(len(sessions), 4), self.output_embeddings[items]


def test_a_backbone_with_no_recurrence_plays_and_serves_but_cannot_carry():
    log = log_of(random_users(0, users=30, n_items=4, lengths=(2, 9)), 40)
    trace, sessions = Trace(FrozenModel(LastItem()), log), log.sessions("test")
    replay = Replay(trace, sessions, EnvSettings("noise"))
    ranks, neutral, _ = rollout([replay], lambda replay, cursor: replay.observe(cursor)[:, :4] + 1)
    targets = log.targets(sessions)
    assert ((neutral == 1).numpy() == (log.items[targets] == log.items[targets - 1])).all()
    assert not ranks.equal(neutral)
    assert Recommender(log, trace.model, None).recommend("u1", ["i3", "i7"])[0][0] == "i7"
    for settings in (EnvSettings("noise", carry=True), EnvSettings("gate")):
        with pytest.raises(InputError, match="no state to carry"):
            Replay(trace, sessions, settings)

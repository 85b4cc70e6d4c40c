"""The simulator's dynamics, against plain references."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hgru_gym._support.seeding import uniforms
from hgru_gym._support.threads import using_threads
from hgru_gym.data.log import offsets
from hgru_gym.envs.simulator.dynamics import Simulation
from hgru_gym.envs.simulator.ends import Ends, fit_ends
from hgru_gym.envs.simulator.follower import Follower, Visits
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.user import Habits, fit_repeats
from hgru_gym.envs.simulator.world import World
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.settings import ModelSettings
from hgru_gym.model.trace import Trace
from hgru_gym.signals.candidates import likeliest
from hgru_gym.signals.moments import Imagined, Moments
from hgru_gym.signals.table import Signals
from tests.backbones import Transformer
from tests.support import log_of, random_model, random_trace

SHAPE = {"users": 12, "sessions": (3, 6), "lengths": (2, 14)}


def world_of(repeats=1.0, user_seed=1):
    own = random_trace(0, **SHAPE)
    user = Trace(random_model(own.log, user_seed), own.log)
    ends = Ends(torch.linspace(-1, 1, 8), torch.full((30,), -2.0))
    return World.of(own, user, Habits(ends, repeats), own.log.sessions("agent"), False), own, user


def state_after(trace, session, items):
    state, user = trace.starts(np.array([session]))
    for item in items:
        state = trace.model.network.step(torch.tensor([item]), state, user)
    return state


@pytest.mark.parametrize("pull", [0.5, 1, 5])
def test_episodes_are_those_of_a_plain_loop(pull):
    world, own, user = world_of(repeats=0.3)
    rows = Simulation.started(world, SimSettings(pull=pull, slate_size=3), 7, seed=0)
    sessions = world.sessions[rows.position.visits.slot.numpy()]
    so_far, ends = [[world.log.session_items(one)[0]] for one in sessions], 0
    for step in range(1, 12):
        draws = uniforms(rows.seeds, rows.numbers, torch.full((7,), step), 2)
        event = rows.step(torch.zeros(7, 32))
        for row, (session, items) in enumerate(zip(sessions, so_far, strict=True)):
            slate = own.model.catalogue.scores(state_after(own, session, items))[0].topk(3).indices
            odds = user.model.catalogue.scores(state_after(user, session, items))[0].double().exp()
            odds[list(set(items))] *= 0.3
            odds[slate] *= pull
            items.append(int((odds.cumsum(0) / odds.sum() <= draws[row, 0]).sum()))
            leaving = (state_after(user, session, items) @ torch.linspace(-1, 1, 8) - 2).sigmoid()
            assert event.slate[row].tolist() == slate.tolist()
            assert (event.item[row], event.clicked[row]) == (items[-1], items[-1] in slate)
            assert event.terminated[row] == (draws[row, 1] < leaving)
        ends += event.terminated.sum()
    assert ends > 0


def test_the_draws_are_uniform_and_independent():
    seeds = torch.arange(40_000)
    keys = [(0, 1), (0, 2), (1, 1)]
    draws = torch.cat([uniforms(seeds, seeds * 0 + n, seeds * 0 + t, 2) for n, t in keys], 1)
    assert draws.min() >= 0 and draws.max() < 1
    assert (draws.sort(0).values - torch.linspace(0, 1, len(seeds))[:, None]).abs().max() < 0.015
    together = torch.cat([draws[1:], draws[:-1]], 1).T.corrcoef()
    assert (together - torch.eye(12)).abs().max() < 0.025


def test_the_recommender_never_sees_the_users_model():
    seen = [Simulation.started(world_of(user_seed=n)[0], SimSettings(), 8, 0) for n in (1, 2)]
    assert seen[0].observe().equal(seen[1].observe())
    assert not seen[0].position.tastes.equal(seen[1].position.tastes)


def test_any_slate_of_candidates_can_be_asked_for():
    world = world_of()[0]
    rows = Simulation.started(world, SimSettings(slate_size=2), 4, 0)
    actions = -torch.ones(4, 32)
    actions[:, [31, 17]] = 1
    assert rows.slate(actions).equal(rows.shortlist.items[:, [17, 31]])
    rows = Simulation.started(world, SimSettings("item", slate_size=3), 4, 0)
    assert rows.slate(torch.full((4,), 9)).equal(rows.shortlist.items[:, [9, 0, 1]])


def test_no_session_outlasts_the_longest():
    never = Ends(torch.zeros(8), torch.full((7,), -50.0))
    assert never.chances(torch.zeros(3, 8), torch.tensor([5, 6, 9])).round().tolist() == [0, 1, 1]


@pytest.mark.parametrize("items", [5, 40, 700])
def test_the_likeliest_are_those_of_topk(items):
    chances = torch.randn(9, items, generator=torch.Generator().manual_seed(0)).softmax(1)
    found, expected = likeliest(chances, min(32, items)), chances.topk(min(32, items))
    assert found[0].tolist() == expected.indices.tolist() and found[1].equal(expected.values)


def test_an_imagined_session_has_the_signals_of_a_logged_one(boost_run):
    log = boost_run.log
    # Time stands still in a simulated session, so it does in these.
    log = replace(log, event_times=log.times[log.session_offsets[log.session_of_event]])
    trace, sessions = Trace(boost_run.load_model("environment", "cpu"), log), log.sessions("test")
    real = Moments.before(log, log.targets(sessions))
    latest = np.full((len(real.seen), 256), -1, np.int32)
    for row, session, seen in zip(latest, real.sessions, real.seen, strict=True):
        row[:seen] = log.session_items(session)[:seen][::-1]
    signals, states = Signals(trace.model, log), trace.target_states(sessions)
    imagined = signals.read(Imagined(log, real.sessions, real.seen, latest), states)
    assert len(latest) > 200
    torch.testing.assert_close(imagined, signals.read(real, states))


def test_two_threads_read_the_signals_that_one_does(boost_run):
    trace, sessions = (
        Trace(boost_run.load_model("environment", "cpu"), boost_run.log),
        boost_run.log.sessions("train"),
    )
    moments, states = (
        Moments.before(trace.log, trace.log.targets(sessions)),
        trace.target_states(sessions),
    )
    tables = []
    for count in (1, 2):
        with using_threads(count):
            tables.append(Signals(trace.model, trace.log).read(moments, states))
            assert torch.get_num_threads() == count
    assert len(states) > 1000
    torch.testing.assert_close(*tables, atol=0, rtol=0)


def made_up(ending, repeats=True, seed=0):
    """Sessions of random items, which end with the chance `ending(item)`."""
    rng = np.random.default_rng(seed)

    def session():
        items = (rng.integers(40, size=40) if repeats else rng.permutation(40)).tolist()
        return items[: next((n for n in range(2, 40) if rng.random() < ending(items[n - 1])), 40)]

    log = log_of([[session() for _ in range(8)] for _ in range(250)], 40)
    return Trace(random_model(log), log)


def test_the_state_counts_for_the_end_only_where_it_tells():
    ends, losses = fit_ends(made_up(lambda item: 0.15))
    assert not ends.weights.any() and losses["fitted"] == losses["step_alone"]
    assert ends.step_odds[2:12].sigmoid().tolist() == pytest.approx([0.15] * 10, abs=0.05)
    ends, losses = fit_ends(made_up(lambda item: 0.9 if item < 4 else 0.05))
    assert ends.weights.any() and losses["fitted"] < 0.97 * losses["step_alone"]


def test_the_repeat_factor_follows_the_log():
    by_chance, never = (made_up(lambda item: 0.15, repeats) for repeats in (True, False))
    for trace in (by_chance, never):
        trace.model.network.items.data[:] = 0
    assert fit_repeats(by_chance) == pytest.approx(1, abs=0.15)
    assert fit_repeats(never) < 0.01


def test_a_backbone_that_cannot_step_has_the_states_of_a_logged_session():
    log = random_trace(0, **SHAPE).log
    network = Transformer.build(35, ModelSettings(backbone="tests.backbones.Transformer"), 0).eval()
    trace = Trace(FrozenModel(network), log)
    sessions = np.flatnonzero(log.session_lengths >= 5)
    follower, starts = Follower(trace, sessions), log.session_offsets[sessions]
    visits = Visits.opened(torch.arange(len(sessions)), torch.from_numpy(log.items[starts]))
    states, logged = follower.opened(visits), trace.states(sessions)
    for step in range(5):
        if step:
            visits = visits.then(torch.from_numpy(log.items[starts + step]))
            states = follower.after(visits, states)
        expected = logged[offsets(log.session_lengths[sessions])[:-1] + step]
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)
